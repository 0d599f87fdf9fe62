"""The points at which the doctor and the benchmarks look into a running job."""

from megarl.training.trainer import Trainer
from megarl.trajectories import ScoredTrajectory


class Callbacks:
    """Each is called on every rank, and does nothing unless overridden."""

    def before_update(self, samples: list[ScoredTrajectory], step: int) -> None:
        """A step's samples are about to be trained on."""

    def before_batch(self, numbers: list[int], step: int) -> None:
        """The examples with these numbers are about to be trained on, by a method with no generator."""

    def before_optim_step(self, trainer: Trainer) -> None:
        """The trainer's weights and its finished gradient are on the device."""

    def after_optim_step(self, trainer: Trainer) -> None:
        """The step has begun. After `trainer.finish_optim_step()` the new weights are on the device."""

    def after_weight_update(self) -> None:
        """The engine is awake and empty, with the policy's weights."""

    def before_export(self) -> None:
        """The last step has been saved."""
