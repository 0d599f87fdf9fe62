"""The doctor's checks of supervised training, DPO and reward models: their losses, and a reward model's head."""

from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from megarl.commands.doctor import hf_offline_losses
from megarl.commands.doctor.hf_reference import HfModel, Tensors
from megarl.commands.doctor.training_checks import TrainingProbes
from megarl.data.example_store import Examples
from megarl.families.weight_spec import SCORE
from megarl.reporting import records
from megarl.roles import Role
from megarl.startup.preparation import Prepared


class OfflineProbes(TrainingProbes):
    def __init__(self, prepared: Prepared[Examples], *arguments: Any) -> None:
        super().__init__(prepared, *arguments)
        self.examples = prepared.train_data
        self.numbers: list[int] = []
        self.losses: dict[int, float] = {}  # the plain model's, by step

    def before_batch(self, numbers: list[int], step: int) -> None:
        self.step = step
        self.numbers = numbers

    def _backward(self, role: Role, model: HfModel) -> None:
        batch = [self.examples[number] for number in self.numbers]
        self.losses[self.step] = hf_offline_losses.backward(self.config, model, self.reference, batch)

    def check_run_folder(self, folder: Path) -> None:
        """Checks the logged losses too."""
        logged = {row["step"]: row["loss"] for row in records.read(folder / "metrics.jsonl")}
        for step, wanted in self.losses.items():
            if not self._note("loss", abs(logged[step] / wanted - 1)):
                self.findings.problems.append(
                    f"In {self.config.dtype}, at step {step}: The loss is {logged[step]:.5g}, "
                    f"and plain Transformers' is {wanted:.5g}."
                )
        super().check_run_folder(folder)

    def _exported(self, folder: Path) -> Tensors:
        """A reward model's head is read from its file, since Transformers has no such class for some families."""
        stored = (item for path in folder.glob("*.safetensors") for item in load_file(path).items())
        return super()._exported(folder) | {key: weight.float() for key, weight in stored if key == SCORE}
