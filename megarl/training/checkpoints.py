"""Write and read trained models with their optimizers' state. Each rank handles only its own slices."""

import json
import math
import shutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from megarl.checkpoint import checksums, manifest
from megarl.checkpoint.manifest import Manifest
from megarl.checkpoint.run_folder import INTERIM
from megarl.errors import RunError, UsageError, writing
from megarl.families.model_weights import model_weights, shapes
from megarl.roles import Role
from megarl.runtime.offload import Allocation
from megarl.runtime.ranks import RankGroup
from megarl.training.optimizer import ShardedOptimizer
from megarl.training.origin import ModelOrigin, own_share
from megarl.weights import dist_checkpoint
from megarl.weights.assets import adapter_config, record_stacking
from megarl.weights.layouts import whole
from megarl.weights.sources import Slab, fill, passthrough


@dataclass(frozen=True)
class TrainedModel:
    role: Role
    optimizer: ShardedOptimizer
    origin: ModelOrigin
    offloaded: Allocation | None  # its weights, if they wait on the host between its turns


def write_checkpoint(
    target: Path,
    models: list[TrainedModel],
    describe: Callable[[], Manifest],
    ranks: RankGroup,
    files: Mapping[str, str] = {},
    markers: tuple[str, ...] = (),
) -> None:
    """Collective. Writes aside and then renames. `describe` is called once the tensors are written.

    The manifest lists the further `files`, and not the `markers`, which are empty and may be deleted later.
    This reads only what stands still between updates and moves nothing, so it can run beside a rollout.
    """
    slabs: list[Slab] = []
    all_shapes: dict[str, tuple[int, ...]] = {}
    dtypes: dict[str, torch.dtype] = {}
    for one in models:
        model = one.optimizer.model
        trained = _trained_shapes(one.optimizer)
        slabs += _under(f"{one.role}/", _master_weights(one))
        all_shapes |= {f"{one.role}/{key}": shape for key, shape in trained.items()}
        dtypes |= {f"{one.role}/{key}": model.dtype_of(key) for key in trained}
        for state in one.optimizer.state_names:
            slabs += _under(f"{one.role}.{state}/", one.optimizer.slabs(state, owned_only=True))
            all_shapes |= {f"{one.role}.{state}/{key}": shape for key, shape in trained.items()}
        if not model.arch.lora:  # so that the checkpoint is a whole model
            untrained = passthrough(model.arch, one.origin.weights)
            slabs += _under(
                f"{one.role}/", ((box, one.origin.weights.read(box)) for box in own_share(untrained, ranks))
            )
            all_shapes |= {f"{one.role}/{key}": stored.shape for key, stored in untrained.items()}
            dtypes |= {f"{one.role}/{key}": stored.dtype for key, stored in untrained.items()}
    size = sum(math.prod(shape) * dtypes.get(key, torch.float32).itemsize for key, shape in all_shapes.items())
    begin_writing(target, size, ranks)
    try:
        dist_checkpoint.save(manifest.aside(target), slabs, all_shapes, ranks, dtypes=dtypes)
        described = describe()
        ranks.run_on_first(lambda: _publish(target, models, described, files, markers))
    except RunError as error:
        ranks.run_on_first(lambda: shutil.rmtree(manifest.aside(target), ignore_errors=True))
        raise RunError(f"{error} Earlier checkpoints are untouched; fix this and run the same command.") from error


def begin_writing(target: Path, size: int, ranks: RankGroup) -> None:
    """Collective. Makes the folder that will become `target`, if its disk has room for `size` bytes."""

    @writing(target)
    def begin() -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        if (free := shutil.disk_usage(target.parent).free) < size:
            raise RunError(
                f"{target} needs {size / 1e9:.3g} GB and its disk has {free / 1e9:.3g} GB free. "
                "Earlier checkpoints are untouched; make room and run the same command."
            )
        manifest.begin(target)

    ranks.run_on_first(begin)
    unseen = f"Not every node sees {target.parent}. Put it on a shared file system."
    ranks.raise_problems([] if target.parent.is_dir() else [unseen])


def check_may_replace(target: Path, origin: ModelOrigin) -> None:
    """Raises `UsageError` if a checkpoint at `target` would delete anything but an earlier checkpoint."""
    origin.check_is_outside(target)
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return
    if not manifest.is_checkpoint(target):
        raise UsageError(f"{target} holds files that are no checkpoint, and would lose them. Choose a new folder.")
    own = {*json.loads((target / manifest.NAME).read_text())["files"], manifest.NAME, checksums.NAME, INTERIM}
    found = (str(path.relative_to(target)) for path in sorted(target.rglob("*")) if not path.is_dir())
    if other := next((name for name in found if name not in own), None):
        raise UsageError(
            f"{target} also holds {other}, which a new checkpoint would delete. Move that, or choose another."
        )


def read_optimizer_state(checkpoint: Path, role: Role, optimizer: ShardedOptimizer, updates: int) -> None:
    optimizer.updates = updates
    for state in optimizer.state_names:
        fill(optimizer.slabs(state), dist_checkpoint.DistCheckpoint(checkpoint, f"{role}.{state}/"))


def check_suits(checkpoint: Path, one: TrainedModel) -> int:
    """Raises `UsageError` unless the checkpoint holds this model's whole state. Returns its number of updates."""
    if not manifest.is_checkpoint(checkpoint):
        raise UsageError(
            f"{checkpoint} is no checkpoint. Give a folder from save_state, or a run's checkpoints/step_N."
        )
    stored = Manifest.read(checkpoint)
    if one.role.name not in stored.progress.get("updates", {}):
        raise UsageError(f"{checkpoint} is a converted model with no optimizer state. Give it to setup as `model`.")
    model = one.optimizer.model
    found = {
        key: t.shape for key, t in dist_checkpoint.DistCheckpoint(checkpoint, f"{one.role}.exp_avg/").tensors.items()
    }
    same = found == _trained_shapes(one.optimizer) and stored.settings["dtype"] == one.origin.dtype
    if same and model.arch.lora:  # its base is not in the checkpoint
        same = stored.settings["lora_alpha"] == one.origin.settings["lora_alpha"]
        same &= all(stored.fingerprints.get(name, ours) == ours for name, ours in one.origin.fingerprints.items())
    if not same:
        modules = sorted({key.split(".")[-3] for key in found if ".lora_B." in key})
        adapted = f" Its lora_targets were {', '.join(modules)}." if modules else ""
        raise UsageError(
            f"{checkpoint} is of another model, dtype or LoRA setting. Give setup those that it had.{adapted}"
        )
    return stored.progress["updates"][one.role.name]


def _trained_shapes(optimizer: ShardedOptimizer) -> dict[str, tuple[int, ...]]:
    """Ranks cut the optimizer's state anywhere, which only a matrix can describe."""
    trained = shapes([weight for weight in model_weights(optimizer.model.arch) if weight.trained])
    return {key: whole(key, shape)[3:] if shape[2:] else shape for key, shape in trained.items()}


def _under(prefix: str, slabs: Iterable[Slab]) -> Iterable[Slab]:
    return ((box._replace(key=prefix + box.key), values) for box, values in slabs)


def _master_weights(one: TrainedModel) -> Iterable[Slab]:
    """Rounded to the model's type, these are its weights. Unlike the weights, they are never offloaded.

    The exception is Megatron's optimizer in float32, whose masters are views of the weights. If those are offloaded,
    the host's copy is read, which is up to date from a step's weight sync until the next update.
    """
    shards = one.optimizer.shards
    if offloaded := one.offloaded:
        shards = [replace(shard, state={"master": offloaded.host_copy(shard.state["master"])}) for shard in shards]
    return one.optimizer.slabs("master", owned_only=True, shards=shards)


def _publish(
    target: Path, models: list[TrainedModel], described: Manifest, files: Mapping[str, str], markers: tuple[str, ...]
) -> None:
    aside = manifest.aside(target)
    try:
        for name, text in files.items():
            (aside / name).write_text(text)
        for one in models:
            arch = one.optimizer.model.arch
            one.origin.write_assets(arch, aside / one.role.name)
            record_stacking(one.origin.files, aside / one.role.name)
            if arch.lora:
                described.adapters[one.role.name] = adapter_config(one.origin.files, arch)
        described.write(aside)
        for name in markers:
            (aside / name).touch()
        manifest.publish(target)
    except OSError as error:
        raise RunError(f"Could not write {target}: {error.strerror}.") from error
