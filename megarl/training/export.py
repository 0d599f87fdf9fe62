"""Write a trained model as a Hugging Face folder or a PEFT adapter, from all ranks at once."""

import tempfile
from pathlib import Path

import torch

from megarl.checkpoint import manifest
from megarl.errors import UsageError, writing
from megarl.families.architecture import Architecture
from megarl.families.model_weights import is_passthrough, model_weights, shapes
from megarl.models.model_shard import ShardedModel
from megarl.runtime.ranks import RankGroup
from megarl.training.checkpoints import begin_writing
from megarl.training.origin import ModelOrigin, own_share
from megarl.weights import adapters
from megarl.weights.assets import adapter_config
from megarl.weights.export import finish_adapter, write_adapter
from megarl.weights.hf_files import HfFiles, SafetensorsWriter
from megarl.weights.layouts import Box
from megarl.weights.multi_node_write import slabs_to_write
from megarl.weights.peft_format import AsPeftStores
from megarl.weights.sources import Stored, passthrough

_UNSTACKED = "unstacked_adapter"


def write_export(target: Path, model: ShardedModel, origin: ModelOrigin, adapter: bool, ranks: RankGroup) -> None:
    """Collective. Replaces `target`. The model's weights must be on the device."""
    wanted = shapes(
        [weight for weight in model_weights(model.arch) if (weight.trained if adapter else not weight.is_adapter)]
    )
    wanted = {key: shape for key, shape in wanted.items() if not is_passthrough(model.arch, key)}
    untrained = {} if adapter else passthrough(model.arch, origin.weights)
    tensors = {key: Stored(shape, model.dtype_of(key)) for key, shape in wanted.items()} | untrained
    stem = _UNSTACKED if adapter else "model"
    writer = SafetensorsWriter(manifest.aside(target), tensors, stem, stacked=origin.files.stacked_places)
    size = sum(stored.bytes for stored in tensors.values())
    pieces = {piece.box: piece for piece in model.owned_pieces() if piece.box.key in wanted}

    def read(box: Box) -> torch.Tensor:
        return model.read(pieces[box], pieces[box].box) if box in pieces else origin.weights.read(box)

    @writing(target)
    def publish() -> None:
        origin.write_assets(model.arch, writer.folder)
        if adapter:
            _make_adapter(writer.folder, target, model.arch, origin)
        manifest.publish(target)

    begin_writing(target, 2 * size if adapter else size, ranks)
    ranks.run_on_first(writing(target)(writer.create))
    with writing(target):
        written = writer.write(slabs_to_write(writer, [*pieces, *own_share(untrained, ranks)], read, ranks))
    if (total := sum(ranks.all_gather(written))) != size:
        raise RuntimeError(f"the ranks wrote {total} of {target}'s {size} bytes")
    ranks.run_on_first(publish)


def _make_adapter(folder: Path, target: Path, arch: Architecture, origin: ModelOrigin) -> None:
    """Replaces the tensors that the ranks wrote by PEFT's, in which the experts of all ranks are interleaved."""
    config = adapter_config(origin.files, arch)
    trained = HfFiles(folder, arch, _UNSTACKED)
    write_adapter(AsPeftStores(trained, trained.tensors, arch, config), folder)
    for file in folder.glob(f"{_UNSTACKED}*"):
        file.unlink()
    finish_adapter(config, origin.files, folder, target)


def check_may_replace(target: Path, model: ShardedModel, origin: ModelOrigin) -> None:
    """Raises `UsageError` if an export to `target` would delete anything but an earlier export."""
    if not target.exists():
        return
    origin.check_is_outside(target)
    with tempfile.TemporaryDirectory() as scratch:
        origin.write_assets(model.arch, Path(scratch))
        expected = {path.name for path in Path(scratch).iterdir()}
    if (target / adapters.CONFIG).exists():
        expected |= {adapters.CONFIG, "base"}
    found = sorted(path.name for path in target.iterdir()) if target.is_dir() else [target.name]
    if others := [name for name in found if name not in expected and ".safetensors" not in name]:
        raise UsageError(f"{target} holds {others[0]}, which an export would delete. Export to a new folder.")
