"""The reinforcement-learning loop. Every rank runs it."""

from collections.abc import Callable
from dataclasses import dataclass

from megarl.checkpoint.manifest import Progress
from megarl.reporting.reporter import Reporter
from megarl.rl.buffer import RolloutBuffer
from megarl.rl.update import Updater
from megarl.rollout.generator import Generator
from megarl.run.bookkeeping import Bookkeeper
from megarl.run.callbacks import Callbacks
from megarl.runtime.phase_timers import Phases
from megarl.trajectories import ScoredTrajectory


@dataclass(frozen=True)
class TrainingLoop:
    generator: Generator
    buffer: RolloutBuffer
    updater: Updater
    reporter: Reporter
    bookkeeper: Bookkeeper
    progress: Progress
    phases: Phases
    step_costs: Callable[[list[ScoredTrajectory], dict[str, float]], dict[str, float]]  # time and memory
    callbacks: Callbacks

    def run(self) -> None:
        """Trains until the run is finished, or until it is time to save before the deadline."""
        self._update_weights(version=self.progress.step)
        self.buffer.restore()
        for step in self.bookkeeper.steps():
            with self.phases.timed("step"):
                samples, metrics = self.buffer.take()  # generates and scores; carries the rest if allowed
                self.bookkeeper.before_updates()
                result = self.updater.update(samples, step)  # forward passes, advantages, optimizer steps
                self._update_weights(version=step)
            self.progress.kl_coef = self.updater.kl_coef
            metrics |= result.metrics
            metrics |= self.step_costs(samples, metrics)
            self.reporter.log_samples(step, result.samples, result.advantages, metrics["groups/tied"])
            self.bookkeeper.finish_step(metrics)  # evaluates, reports and saves when due

    def _update_weights(self, version: int) -> None:
        self.generator.update_weights(self.updater.policy, version)
        self.callbacks.after_weight_update()
