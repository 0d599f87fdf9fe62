"""Saving and restoring a run, and writing its result. Each rank handles only its own slices."""

import copy
import shutil
import time
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path

import torch

from megarl.checkpoint import manifest
from megarl.checkpoint.manifest import Manifest, Progress
from megarl.checkpoint.run_folder import INTERIM
from megarl.errors import RunError, writing
from megarl.families.model_weights import is_passthrough, model_weights, shapes
from megarl.roles import POLICY, Role
from megarl.runtime import world
from megarl.runtime.offload import Allocation
from megarl.startup.preparation import Prepared
from megarl.training.trainer import Trainer
from megarl.weights import dist_checkpoint
from megarl.weights.adapters import peft_name
from megarl.weights.assets import adapter_config, write_assets
from megarl.weights.export import finish_adapter
from megarl.weights.hf_files import SafetensorsWriter
from megarl.weights.layouts import Box, whole
from megarl.weights.multi_node_write import slabs_to_write
from megarl.weights.sources import Slab, Stored, fill, passthrough

CARRIED = "carried.json"


def _under(prefix: str, slabs: Iterable[Slab]) -> Iterable[Slab]:
    return ((box._replace(key=prefix + box.key), values) for box, values in slabs)


def _my_share(tensors: dict[str, Stored]) -> list[Box]:
    return [whole(key, tensors[key].shape) for key in sorted(tensors)[world.rank() :: world.size()]]


def _host_copy(flat: torch.Tensor, allocation: Allocation) -> torch.Tensor:
    """The same elements in the allocation's host copy, if `flat` is a view into it; otherwise `flat`."""
    for tensor, host in zip(allocation.tensors, allocation.copies, strict=True):
        if tensor.untyped_storage() is flat.untyped_storage():
            start = flat.storage_offset() - tensor.storage_offset()
            return host.view(-1)[start : start + flat.numel()]
    return flat


class Store:
    def __init__(self, prepared: Prepared, trainer: Trainer) -> None:
        self.config, self.folder, self.trainer = prepared.config, prepared.folder, trainer
        self.files, self.template = prepared.inputs.models.files, prepared.inputs.template.custom
        self.end_tokens, self.sources = prepared.inputs.end_tokens, prepared.sources
        self.fingerprints, self.checkpoint_bytes = prepared.fingerprints, prepared.estimate.checkpoint_bytes

    def save(self, progress: Progress, carried: str = "", interim: bool = False) -> None:
        """Collective. Write aside, agree, publish, and only then prune.

        It reads only what stands still between updates and moves nothing, so it can run beside a rollout.
        """
        target, started = self.folder.checkpoint(progress.step), time.monotonic()
        self._begin(target, self.checkpoint_bytes)
        slabs: list[Slab] = []
        all_shapes: dict[str, tuple[int, ...]] = {}
        dtypes: dict[str, torch.dtype] = {}
        for role, learner in self.trainer.learners.items():
            model, trained = (
                learner.model,
                shapes([weight for weight in model_weights(learner.model.arch) if weight.trained]),
            )
            # Ranks cut the optimizer's state anywhere, which only a matrix can describe.
            trained = {key: whole(key, shape)[3:] if shape[2:] else shape for key, shape in trained.items()}
            slabs += _under(f"{role}/", self._master_weights(role))
            dtypes |= {f"{role}/{key}": model.dtype for key in trained}
            for state in learner.state_names:
                slabs += _under(f"{role}.{state}/", learner.slabs(state, owned_only=True))
            prefixes = [f"{role}/", *(f"{role}.{state}/" for state in learner.state_names)]
            all_shapes |= {prefix + key: shape for prefix in prefixes for key, shape in trained.items()}
            if not model.arch.lora:  # so that the checkpoint is a whole model
                untrained = passthrough(model.arch, self.sources[role])
                slabs += _under(f"{role}/", ((box, self.sources[role].read(box)) for box in _my_share(untrained)))
                all_shapes |= {f"{role}/{key}": stored.shape for key, stored in untrained.items()}
        try:
            dist_checkpoint.save(manifest.aside(target), slabs, all_shapes, dtypes=dtypes)
            progress.save_seconds = time.monotonic() - started
            world.on_first(lambda: self._publish(target, progress, carried, interim))
        except RunError as error:
            world.on_first(lambda: shutil.rmtree(manifest.aside(target), ignore_errors=True))
            raise RunError(f"{error} Earlier checkpoints are untouched; fix this and run the same command.") from error

    def _master_weights(self, role: Role) -> Iterable[Slab]:
        """Rounded to the model's type, these are its weights. Unlike the weights, they are never offloaded.

        The exception is Megatron's optimizer in float32, whose masters are views of the weights. Then the host's copy
        is read, which is up to date from a step's weight sync until the next update.
        """
        learner = self.trainer.learners[role]
        if offloaded := self.trainer.offload.parked.get(role):
            learner = copy.copy(learner)
            learner.shards = [
                replace(shard, state={"master": _host_copy(shard.state["master"], offloaded)})
                for shard in learner.shards
            ]
        return learner.slabs("master", owned_only=True)

    def _publish(self, target: Path, progress: Progress, carried: str, interim: bool) -> None:
        aside, adapters = manifest.aside(target), {}
        try:
            if carried:
                (aside / CARRIED).write_text(carried)
            for role, learner in self.trainer.learners.items():
                self._write_assets(role, aside / role.name)
                if learner.model.arch.lora:
                    adapters[role.name] = adapter_config(self.files[role], learner.model.arch)
            Manifest(manifest.FORMAT, asdict(progress), self.config.plain(), self.fingerprints, adapters).write(aside)
            if interim:
                (aside / INTERIM).touch()
            manifest.publish(target)
        except OSError as error:
            raise RunError(f"Could not write {target}: {error.strerror}.") from error
        if not any(learner.skipped for learner in self.trainer.learners.values()):  # else this one is suspect
            self.folder.prune(self.config.keep_checkpoints, progress.best.get("step"))

    def restore_optimizers(self, checkpoint: Path, progress: Progress) -> None:
        """The weights were loaded from the same checkpoint when the models were built."""
        if self.config.kl_target:
            self.trainer.kl_coef = progress.kl_coef or self.trainer.kl_coef
        for role, learner in self.trainer.learners.items():
            learner.updates = progress.updates[role.name]
            for state in learner.state_names:
                fill(
                    learner.slabs(state),
                    dist_checkpoint.DistCheckpoint(checkpoint, f"{role}.{state}/"),
                )

    def export(self) -> list[Path]:
        """Collective. The policy as hf/, and with LoRA as adapter/."""
        arch = self.trainer.policy.model.arch
        self.trainer.offload.bring_weights(POLICY)
        names = ["adapter"] if arch.lora else []
        if not arch.lora or self.config.lora_export == "merged":
            names.append("hf")
        for name in names:
            with writing(self.folder.path / name):
                self._export(self.folder.path / name, adapter=name == "adapter")
        return [self.folder.path / name for name in names]

    def _export(self, target: Path, adapter: bool) -> None:
        model, source = self.trainer.policy.model, self.sources[POLICY]
        wanted = shapes([w for w in model_weights(model.arch) if (w.trained if adapter else not w.is_adapter)])
        wanted = {key: shape for key, shape in wanted.items() if not is_passthrough(model.arch, key)}
        names = {key: peft_name(model.arch, key) if adapter else key for key in wanted}
        untrained = {} if adapter else passthrough(model.arch, source)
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
        world.on_first(writing(target)(lambda: manifest.begin(target)))
