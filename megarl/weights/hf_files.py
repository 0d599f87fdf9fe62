"""Hugging Face weight files: reading boxes from them, and writing boxes into them from many ranks."""

import json
import os
import pickle
import struct
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from megarl.errors import UsageError, first_line
from megarl.families.architecture import Architecture
from megarl.weights import stacked_experts
from megarl.weights.layouts import Box, matrix, whole
from megarl.weights.sources import Slab, Stored
from megarl.weights.stacked_experts import Place, Stacking

DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16, "F64": torch.float64}
DTYPES |= {"F8_E4M3": torch.float8_e4m3fn, "I64": torch.int64}
SHARD_BYTES = 5 * 10**9


def weight_files(folder: Path, stem: str = "model") -> list[Path]:
    pickled = "pytorch_model.bin" if stem == "model" else f"{stem}.bin"
    for single in (f"{stem}.safetensors", pickled):
        if (folder / single).exists():
            return [folder / single]
        if (index := folder / f"{single}.index.json").exists():
            files = [folder / name for name in sorted(set(json.loads(index.read_text())["weight_map"].values()))]
            if missing := [file.name for file in files if not file.exists()]:
                raise UsageError(f"{folder} lacks {', '.join(missing)}, which its index lists. Download it again.")
            return files
    raise UsageError(f"{folder} has no {stem}.safetensors or {pickled}, and no index of shards.")


def tensor_names(folder: Path) -> list[str]:
    return [name for file in weight_files(folder) for name in _contents(file)]


class HfFiles:
    """A tensor is mapped anew for each read, so that its pages leave this process's memory again."""

    def __init__(self, folder: Path, arch: Architecture, stem: str = "model") -> None:
        self.tensors: dict[str, Stored] = {}
        self.places: dict[str, tuple[Path, str, Place | None]] = {}  # file, stored name, and place in a stack
        self.stacking: Stacking = {}
        self.contents = {file: _contents(file) for file in weight_files(folder, stem)}
        for file, contents in self.contents.items():
            for name, (stored, _) in contents.items():
                self._add(file, name, stored, arch)

    def _add(self, file: Path, name: str, stored: Stored, arch: Architecture) -> None:
        key = arch.names.stored(name)
        if not stacked_experts.is_stack(arch, key, len(stored.shape)):
            self.tensors[key] = stored
            self.places[key] = (file, name, None)
            return
        transposed = stacked_experts.is_transposed(arch, key, stored.shape)
        self.stacking[key.rpartition(".")[2]] = transposed
        for own, (shape, place) in stacked_experts.unstacked(arch, key, stored.shape, transposed).items():
            self.tensors[own] = Stored(shape, stored.dtype)
            self.places[own] = (file, name, place)

    def rename(self, key: str, wanted: str) -> None:
        if key in self.tensors:
            self.tensors[wanted] = self.tensors.pop(key)
            self.places[wanted] = self.places.pop(key)

    def read(self, box: Box) -> torch.Tensor:
        file, name, place = self.places[box.key]
        stored, offset = self.contents[file][name]
        if file.suffix == ".bin":
            tensor = _unpickle(file)[name].contiguous()
        else:  # not through safe_open, which would parse the header again: a file of experts lists thousands of tensors
            mapped = torch.from_numpy(np.memmap(file, np.uint8, "c", offset, stored.bytes))
            tensor = mapped.view(stored.dtype).view(stored.shape)
        values = matrix(tensor)[(place.stored(box) if place else box).within(whole(name, stored.shape))]
        return values.T if place and place.transposed else values


def _contents(file: Path) -> dict[str, tuple[Stored, int]]:
    """Each tensor, and for safetensors the offset of its bytes."""
    try:
        if file.suffix == ".bin":
            return {name: (Stored(tuple(tensor.shape), tensor.dtype), 0) for name, tensor in _unpickle(file).items()}
        with safe_open(file, "pt") as checked, file.open("rb") as opened:
            names = checked.offset_keys()
            (length,) = struct.unpack("<Q", opened.read(8))
            header = json.loads(opened.read(length))
        return {
            name: (
                Stored(tuple(header[name]["shape"]), DTYPES.get(header[name]["dtype"], torch.int8)),
                8 + length + header[name]["data_offsets"][0],
            )
            for name in names
        }
    except pickle.UnpicklingError:
        raise UsageError(f"{file} is damaged, or holds code beside its tensors. It was not run.") from None
    except (SafetensorError, RuntimeError, OSError, EOFError) as error:
        raise UsageError(f"{file} is damaged ({first_line(error)}). Download or copy it again.") from None


def _unpickle(file: Path) -> dict[str, torch.Tensor]:
    return torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))


class SafetensorsWriter:
    """Every tensor's place in the files follows from the shapes, so a node's ranks write their own boxes there."""

    def __init__(
        self,
        folder: Path,
        tensors: dict[str, Stored],
        stem: str = "model",
        limit: int = SHARD_BYTES,
        stacked: Mapping[str, Place] = {},
    ) -> None:
        """The `stacked` tensors are written into their stacks."""
        self.folder = folder
        self.tensors = tensors
        self.stacked = {key: place for key, place in stacked.items() if key in tensors}
        self.stored = {key: stored for key, stored in tensors.items() if key not in stacked}
        self.stored |= {place.name: Stored(place.shape, tensors[key].dtype) for key, place in self.stacked.items()}
        self.stem = stem
        shards: list[dict[str, Any]] = [{}]
        names = {dtype: name for name, dtype in DTYPES.items()}
        used = 0
        for key, stored in sorted(self.stored.items(), key=lambda item: -item[1].dtype.itemsize):  # for alignment
            if used and used + stored.bytes > limit:
                shards.append({})
                used = 0
            offsets = [used, used + stored.bytes]
            shards[-1][key] = {"dtype": names[stored.dtype], "shape": stored.shape, "data_offsets": offsets}
            used += stored.bytes
        self.headers: dict[str, bytes] = {}
        self.places: dict[str, tuple[str, int]] = {}
        for number, shard in enumerate(shards, 1):
            file = f"{stem}-{number:05d}-of-{len(shards):05d}.safetensors" if shards[1:] else f"{stem}.safetensors"
            text = json.dumps({"__metadata__": {"format": "pt"}} | shard).encode()
            text += b" " * (-len(text) % 8)
            self.headers[file] = struct.pack("<Q", len(text)) + text
            self.places |= {key: (file, 8 + len(text) + entry["data_offsets"][0]) for key, entry in shard.items()}
        self.places |= {key: self.places[place.name] for key, place in self.stacked.items()}

    def create(self) -> None:
        """Creates the files. Call it once, before any rank writes."""
        for file, header in self.headers.items():
            (self.folder / file).write_bytes(header)
        if len(self.headers) > 1:
            index = {
                "metadata": {"total_size": sum(stored.bytes for stored in self.tensors.values())},
                "weight_map": {key: self.places[key][0] for key in self.stored},
            }
            (self.folder / f"{self.stem}.safetensors.index.json").write_text(json.dumps(index, indent=2))

    def write(self, slabs: Iterable[Slab]) -> int:
        """Returns the bytes written, which over all ranks must add up to the tensors' size."""
        files: dict[str, int] = {}
        written = 0
        try:
            for box, values in map(self._as_stored, slabs):
                stored = self.stored[box.key]
                file, start = self.places[box.key]
                if file not in files:
                    files[file] = os.open(self.folder / file, os.O_WRONLY)
                width = whole(box.key, stored.shape).cols
                size = stored.dtype.itemsize
                # Always a copy: once numpy has seen a storage, the offload manager can no longer free it.
                data = torch.empty(values.shape, dtype=stored.dtype).copy_(values.detach()).view(torch.uint8).numpy()
                for row, run in enumerate(data.reshape(1 if box.cols == width else box.rows, -1), box.row):
                    rest = memoryview(run)
                    at = start + (row * width + box.col) * size
                    while rest:
                        done = os.pwrite(files[file], rest, at)
                        rest = rest[done:]
                        at = at + done
                written += data.size
            for descriptor in files.values():
                os.fsync(descriptor)
        finally:
            for descriptor in files.values():
                os.close(descriptor)
        return written

    def _as_stored(self, slab: Slab) -> Slab:
        box, values = slab
        if not (place := self.stacked.get(box.key)):
            return slab
        return place.stored(box), values.T if place.transposed else values
