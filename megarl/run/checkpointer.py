"""A run folder's checkpoints and its final export."""

import time
from dataclasses import asdict, dataclass
from pathlib import Path

from megarl.checkpoint import manifest
from megarl.checkpoint.manifest import Manifest, Progress
from megarl.checkpoint.run_folder import INTERIM, RunFolder
from megarl.runtime.ranks import RankGroup
from megarl.training import checkpoints
from megarl.training.trainer import Trainer


@dataclass(frozen=True)
class Checkpointer:
    folder: RunFolder
    trainers: list[Trainer]  # those that train, the policy first
    keep_checkpoints: int

    @property
    def update_counts(self) -> dict[str, int]:
        return {trainer.role.name: trainer.optimizer.updates for trainer in self.trainers}

    def save(self, progress: Progress, files: dict[str, str], interim: bool, ranks: RankGroup) -> None:
        """Collective. Writes a checkpoint with these further `files`, and only then prunes older ones."""
        started = time.monotonic()
        origin = self.trainers[0].origin

        def describe() -> Manifest:
            progress.save_seconds = time.monotonic() - started
            return Manifest(manifest.FORMAT, asdict(progress), origin.settings, origin.fingerprints)

        models = [trainer.trained_model for trainer in self.trainers]
        markers = (INTERIM,) if interim else ()
        checkpoints.write_checkpoint(self.folder.checkpoint(progress.step), models, describe, ranks, files, markers)
        if not any(trainer.optimizer.skipped for trainer in self.trainers):  # else this checkpoint is suspect
            ranks.run_on_first(lambda: self.folder.prune(self.keep_checkpoints, progress.best.get("step")))

    def restore_optimizers(self, checkpoint: Path, progress: Progress) -> None:
        """The weights were loaded from the same checkpoint when the models were built."""
        for trainer in self.trainers:
            checkpoints.read_optimizer_state(
                checkpoint, trainer.role, trainer.optimizer, progress.updates[trainer.role.name]
            )

    def export(self, merge_lora: bool) -> list[Path]:
        """Collective. Writes the policy as hf/, and with LoRA as adapter/. Returns the folders."""
        policy = self.trainers[0]
        names = ["hf"]
        if policy.model.arch.lora:
            names = ["adapter", "hf"] if merge_lora else ["adapter"]
        for name in names:
            policy.write_export(self.folder.path / name, adapter=name == "adapter")
        return [self.folder.path / name for name in names]
