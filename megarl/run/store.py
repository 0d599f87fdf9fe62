"""Saving and restoring a run, and writing its result. Each rank handles only its own slices."""

import shutil
import time
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

import torch

from megarl.checkpoint import manifest
from megarl.checkpoint.manifest import Manifest, Progress
from megarl.errors import RunError, writing
from megarl.families.catalog import catalog, is_handed_on, shapes
from megarl.roles import POLICY, Role
from megarl.run.preparation import Prepared
from megarl.runtime import world
from megarl.training.trainer import Trainer
from megarl.weights import dist_files
from megarl.weights.adapters import peft_name
from megarl.weights.assets import adapter_config, write_assets
from megarl.weights.export import finish_adapter
from megarl.weights.hf_files import SafetensorsWriter
from megarl.weights.layouts import Box, whole
from megarl.weights.shared_files import slabs_to_write
from megarl.weights.sources import Slab, Stored, fill, handed_on

CARRIED = "carried.json"


def _under(prefix: str, slabs: Iterable[Slab]) -> Iterable[Slab]:
    return ((box._replace(key=prefix + box.key), values) for box, values in slabs)


def _my_share(tensors: dict[str, Stored]) -> list[Box]:
    return [whole(key, tensors[key].shape) for key in sorted(tensors)[world.rank() :: world.size()]]


class Store:
    def __init__(self, prepared: Prepared, trainer: Trainer) -> None:
        self.config, self.folder, self.trainer = prepared.config, prepared.folder, trainer
        self.files, self.template = prepared.inputs.models.files, prepared.inputs.template.custom
        self.end_tokens, self.sources = prepared.inputs.end_tokens, prepared.sources
        self.fingerprints, self.checkpoint_bytes = prepared.fingerprints, prepared.estimate.checkpoint_bytes

    def save(self, progress: Progress, carried: str = "") -> None:
        """Collective. Write aside, agree, publish, and only then prune."""
        config, target, started = self.config, self.folder.checkpoint(progress.step), time.monotonic()
        progress.kl_coef = self.trainer.kl_coef
        progress.updates = {role.name: learner.updates for role, learner in self.trainer.learners.items()}
        self._begin(target, self.checkpoint_bytes)
        self.trainer.residency.bring_weights(*self.trainer.learners)
        slabs: list[Slab] = []
        all_shapes: dict[str, tuple[int, ...]] = {}
        for role, learner in self.trainer.learners.items():
            model, trained = learner.model, shapes([weight for weight in catalog(learner.model.arch) if weight.trained])
            # Ranks cut the optimizer's state anywhere, which only a matrix can describe.
            trained = {key: whole(key, shape)[3:] if shape[2:] else shape for key, shape in trained.items()}
            pieces = [piece for piece in model.owned_pieces() if piece.box.key in trained]
            slabs += _under(f"{role}/", (model.slab(piece) for piece in pieces))
            for state in learner.state_names:
                slabs += _under(f"{role}.{state}/", learner.slabs(state, owned_only=True))
            prefixes = [f"{role}/", *(f"{role}.{state}/" for state in learner.state_names)]
            all_shapes |= {prefix + key: shape for prefix in prefixes for key, shape in trained.items()}
            if not model.arch.lora:  # so that the checkpoint is a whole model
                untrained = handed_on(model.arch, self.sources[role])
                slabs += _under(f"{role}/", ((box, self.sources[role].read(box)) for box in _my_share(untrained)))
                all_shapes |= {f"{role}/{key}": stored.shape for key, stored in untrained.items()}
        try:
            dist_files.save(manifest.aside(target), slabs, all_shapes)
        except RunError as error:
            if world.rank() == 0:
                shutil.rmtree(manifest.aside(target), ignore_errors=True)
            world.barrier()
            raise RunError(f"{error} Earlier checkpoints are untouched; fix this and run the same command.") from error
        progress.save_seconds = time.monotonic() - started

        def publish() -> None:
            if carried:
                (manifest.aside(target) / CARRIED).write_text(carried)
            adapters = {}
            for role, learner in self.trainer.learners.items():
                self._write_assets(role, manifest.aside(target) / role.name)
                if learner.model.arch.lora:
                    adapters[role.name] = adapter_config(self.files[role], learner.model.arch)
            stored = Manifest(manifest.FORMAT, asdict(progress), config.plain(), self.fingerprints, adapters)
            stored.write(manifest.aside(target))
            manifest.publish(target)
            if not any(learner.skipped for learner in self.trainer.learners.values()):  # else this one is suspect
                for step in self.folder.steps()[: -config.keep_checkpoints]:
                    if step != progress.best.get("step"):
                        manifest.discard(self.folder.checkpoint(step))

        with writing(target):
            world.on_first(publish)

    def restore_optimizers(self, checkpoint: Path, progress: Progress) -> None:
        """The weights were loaded from the same checkpoint when the models were built."""
        if self.config.kl_target:
            self.trainer.kl_coef = progress.kl_coef or self.trainer.kl_coef
        for role, learner in self.trainer.learners.items():
            learner.updates = progress.updates[role.name]
            for state in learner.state_names:
                fill(
                    learner.slabs(state),
                    dist_files.DistFiles(checkpoint, f"{role}.{state}/"),
                )

    def export(self) -> list[Path]:
        """Collective. The policy as hf/, and with LoRA as adapter/."""
        arch = self.trainer.policy.model.arch
        self.trainer.residency.bring_weights(POLICY)
        names = ["adapter"] if arch.lora else []
        if not arch.lora or self.config.lora_export == "merged":
            names.append("hf")
        for name in names:
            with writing(self.folder.path / name):
                self._export(self.folder.path / name, adapter=name == "adapter")
        return [self.folder.path / name for name in names]

    def _export(self, target: Path, adapter: bool) -> None:
        model, source = self.trainer.policy.model, self.sources[POLICY]
        wanted = shapes([w for w in catalog(model.arch) if (w.trained if adapter else not w.is_adapter)])
        wanted = {key: shape for key, shape in wanted.items() if not is_handed_on(model.arch, key)}
        names = {key: peft_name(model.arch, key) if adapter else key for key in wanted}
        untrained = {} if adapter else handed_on(model.arch, source)
        tensors = {names[key]: Stored(shape, model.dtype) for key, shape in wanted.items()} | untrained
        writer = SafetensorsWriter(manifest.aside(target), tensors, "adapter_model" if adapter else "model")
        size = sum(stored.bytes for stored in tensors.values())
        self._begin(target, size)
        world.on_first(writer.create)
        pieces = {p.box._replace(key=names[p.box.key]): p for p in model.owned_pieces() if p.box.key in wanted}

        def read(box: Box) -> torch.Tensor:
            return model.read(pieces[box], pieces[box].box) if box in pieces else source.read(box)

        slabs = slabs_to_write(writer, [*pieces, *_my_share(untrained)], read)
        written = sum(world.everyones(writer.write(slabs)))
        if written != size:
            raise RuntimeError(f"the ranks wrote {written} of {target}'s {size} bytes")

        def publish() -> None:
            self._write_assets(POLICY, writer.folder)
            if adapter:
                base = self.files[POLICY]
                finish_adapter(adapter_config(base, model.arch), base, writer.folder, target)
            manifest.publish(target)

        world.on_first(publish)

    def _write_assets(self, role: Role, destination: Path) -> None:
        arch = self.trainer.learners[role].model.arch
        dtype, max_pixels = self.config.dtype, self.config.max_pixels
        write_assets(self.files[role], arch, dtype, self.template, self.end_tokens, destination, max_pixels)

    def _begin(self, target: Path, size: int) -> None:
        free = world.on_first(lambda: shutil.disk_usage(self.folder.path).free)
        if free < size:
            raise RunError(
                f"{target} needs {size / 1e9:.3g} GB and its disk has {free / 1e9:.3g} GB free. "
                "Earlier checkpoints are untouched; make room and run the same command."
            )
        with writing(target):
            world.on_first(lambda: manifest.begin(target))
