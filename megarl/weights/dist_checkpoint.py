"""Megatron distributed checkpoints. Tensors keep their Hugging Face names and shapes under a prefix,
so the keys depend neither on the layout nor on which kernels are installed."""

import io
import os
import pickle
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorStorageMetadata
from torch.distributed.checkpoint.storage import WriteResult

from megarl.checkpoint.checksums import checksum, running_checksum
from megarl.errors import Damaged, RunError, first_line, writing
from megarl.runtime.ranks import RankGroup
from megarl.weights.dist_checkpoint_metadata import read_index
from megarl.weights.layouts import Box, matrix, whole
from megarl.weights.sources import Slab, Stored


class _ChecksummedFile:
    """Takes the checksum of what passes through. Unlike a buffer in memory, it leaves the GIL free as it writes."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.digest = running_checksum()
        self.error: OSError | None = None  # kept, because torch.save would raise another in its place

    def write(self, data: Any) -> None:
        try:
            self.digest.update(data)
            self.file.write(data)
        except OSError as error:
            self.error = error

    def flush(self) -> None:
        pass


def _with_own_storage(tensor: torch.Tensor) -> torch.Tensor:
    """The host tensor with a storage of just its elements, since torch.save writes all of a view's.

    A contiguous tensor is not copied.
    """
    return torch.from_dlpack(tensor.contiguous())


class _StreamingWriter(dcp.FileSystemWriter):
    """Torch's own writer keeps a host copy of every tensor until the file is closed."""

    def __init__(
        self, folder: Path, fetch: Callable[[str], torch.Tensor] | None, dtypes: dict[str, torch.dtype]
    ) -> None:
        super().__init__(folder)
        self.folder = folder
        self.fetch = fetch
        self.dtypes = dtypes

    def prepare_local_plan(self, plan: Any) -> Any:
        for item in plan.items:
            if item.index.fqn in self.dtypes:
                item.tensor_data.properties.dtype = self.dtypes[item.index.fqn]
        return super().prepare_local_plan(plan)

    def write_data(self, plan: Any, planner: Any) -> Any:
        name = f"{plan.storage_data.prefix}0.distcp"
        results = []
        with (self.folder / name).open("wb") as file:
            for item in plan.items:
                data = planner.resolve_data(item)
                offset = file.tell()
                stream: Any = _ChecksummedFile(file)
                if isinstance(data, torch.Tensor):
                    tensor = self.fetch(item.index.fqn) if self.fetch else data
                    dtype = self.dtypes.get(item.index.fqn, tensor.dtype)
                    torch.save(_with_own_storage(tensor.to("cpu", dtype)), stream)
                else:
                    stream.write(data.getvalue())
                if stream.error:
                    raise stream.error
                place: Any = _StorageInfo(name, offset, file.tell() - offset)
                place.checksum = stream.digest.hexdigest()  # the index keeps it, and torch's own reader ignores it
                results.append(WriteResult(item.index, place.length, place))
            file.flush()
            os.fsync(file.fileno())
        done: torch.futures.Future[list[WriteResult]] = torch.futures.Future()
        done.set_result(results)
        return done


def save(
    folder: Path,
    slabs: list[Slab],
    shapes: dict[str, tuple[int, ...]],
    ranks: RankGroup,
    fetch: Callable[[str], torch.Tensor] | None = None,
    dtypes: dict[str, torch.dtype] | None = None,
) -> None:
    """Collective; the ranks' slabs must tile the tensors. Those named in `dtypes` are converted as they are written.

    With `fetch`, whole tensors are got as they are written. The files are those of Megatron's own `save`, which is not
    called: it ends with a barrier on the world's group, which a thread beside the main one must leave alone.
    """
    from megatron.core.dist_checkpointing import core, mapping
    from megatron.core.dist_checkpointing.strategies import torch as strategies

    state: dict[str, Any] = {"common_state": mapping.ShardedObject("common_state", {}, (1,), (0,), ranks.rank)}
    for index, (box, values) in enumerate(slabs):
        shape = shapes[box.key]
        data, offset = _shaped(box, values, shape)
        state[str(index)] = mapping.ShardedTensor(box.key, data, data.dtype, data.shape, shape, offset, None)
    by_key = strategies._replace_state_dict_keys_with_sharded_keys(state, keep_only_main_replica=True)[0]
    try:  # torch's planner checks that the slabs tile each tensor
        dcp.save(
            strategies.mcore_to_pyt_state_dict(by_key),
            storage_writer=_StreamingWriter(folder, fetch, dtypes or {}),
            planner=strategies.MCoreSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False),
            process_group=ranks.io_group,
        )
    except dcp.CheckpointException as error:
        rank, (cause, _) = next(iter(error.failures.items()))
        if isinstance(cause, Damaged):  # from `fetch`
            raise cause from None
        raise RunError(f"Rank {rank} could not write to {folder}: {first_line(cause)}.") from error

    def write_config() -> None:
        strategy = strategies.TorchDistSaveShardedStrategy()
        with writing(folder):
            core.save_config(core.CheckpointingConfig(strategy.backend, strategy.version), str(folder))

    ranks.run_on_first(write_config)


def _shaped(box: Box, values: torch.Tensor, shape: tuple[int, ...]) -> tuple[torch.Tensor, tuple[int, ...]]:
    """A box in its tensor's own dimensions, and its offset. Of a tensor with more than two, it is the whole."""
    if len(shape) in (1, 2):
        return values if len(shape) > 1 else values[:, 0], (box.row, box.col)[: len(shape)]
    return values.reshape(shape), (0,) * len(shape)


class DistCheckpoint:
    """The tensors under one prefix, such as `policy/`, as a source."""

    def __init__(self, folder: Path, prefix: str) -> None:
        self.folder = folder
        self.prefix = prefix
        self.metadata: Any = read_index(folder)
        self.tensors = {
            key.removeprefix(prefix): Stored(tuple(entry.size), entry.properties.dtype)
            for key, entry in self.metadata.state_dict_metadata.items()
            if key.startswith(prefix) and isinstance(entry, TensorStorageMetadata)
        }

    def read(self, box: Box) -> torch.Tensor:
        key = self.prefix + box.key
        values = torch.empty(box.rows, box.cols, dtype=self.tensors[box.key].dtype)
        for chunk in self.metadata.state_dict_metadata[key].chunks:
            row, col = (*chunk.offsets, 0, 0)[:2]
            held = whole(box.key, chunk.sizes)._replace(row=row, col=col)
            if overlap := held.overlap(box):
                stored = self._load(self.metadata.storage_data[MetadataIndex(key, chunk.offsets)])
                values[overlap.within(box)] = matrix(stored)[overlap.within(held)]
        return values

    def _load(self, place: Any) -> torch.Tensor:
        path = self.folder / place.relative_path
        with path.open("rb") as file:
            file.seek(place.offset)
            data = file.read(place.length)
        if not _is_intact(data, getattr(place, "checksum", None)):
            raise Damaged(path)
        try:
            return torch.load(io.BytesIO(data), weights_only=True)
        except pickle.UnpicklingError:
            raise Damaged(path, "holds code beside its tensors, which was not run") from None


def _is_intact(data: bytes, recorded: str | None) -> bool:
    """Whether a tensor matches its checksum. That is optional, so without one its zip archive's CRC is checked."""
    if recorded:
        return checksum(data) == recorded
    try:
        return zipfile.ZipFile(io.BytesIO(data)).testzip() is None
    except (zipfile.BadZipFile, ValueError, NotImplementedError, EOFError):
        return False
