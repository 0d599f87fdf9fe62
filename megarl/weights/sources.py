"""Where weights come from. A source hands out boxes of Hugging Face tensors, reading only what is asked for."""

import hashlib
import math
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple, Protocol

import torch

from megarl.families.architecture import Architecture
from megarl.families.lora_weights import adapter_pair
from megarl.families.model_weights import is_passthrough, model_weights, shapes
from megarl.families.weight_spec import SCORE, SCORE_BIAS
from megarl.weights.layouts import Box, matrix, whole


class Stored(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Source(Protocol):
    tensors: dict[str, Stored]

    def read(self, box: Box) -> torch.Tensor:
        """[box.rows, box.cols], on the host."""


# A box and the live memory that holds it.
Slab = tuple[Box, torch.Tensor]


@torch.no_grad()
def fill(slabs: Iterable[Slab], source: Source) -> None:
    for box, target in slabs:
        target.copy_(source.read(box))


def read_whole(source: Source, key: str) -> torch.Tensor:
    shape = source.tensors[key].shape
    return source.read(whole(key, shape)).reshape(shape)


def fingerprint_of(source: Source, keys: list[str] | None = None) -> str:
    """Hashes a corner of a few tensors. They may all be of one kind, which LoRA or a freeze leaves unchanged."""
    keys = sorted(keys or (key for key in source.tensors if ".self_attn." in key or ".norm." in key))
    return _hash_corners(source, keys[:: max(1, len(keys) // 16)])


def fingerprint_of_every_kind(source: Source, arch: Architecture) -> str:
    """Hashes a corner of each kind of tensor, in its first, middle and last place among the layers."""
    by_kind = defaultdict(list)
    for key in shapes(model_weights(arch.text_only())):
        if ".layers." in key:
            by_kind[re.sub(r"\.\d+\.", ".", key)].append(key)
    return _hash_corners(source, [keys[at] for keys in by_kind.values() for at in (0, len(keys) // 2, -1)])


def _hash_corners(source: Source, keys: list[str]) -> str:
    digest = hashlib.sha256()
    for key in keys:
        corner = whole(key, source.tensors[key].shape).overlap(Box(key, 0, 0, 64, 64))
        assert corner
        digest.update(source.read(corner).to(torch.float32).contiguous().numpy().tobytes())
    return digest.hexdigest()


def passthrough(arch: Architecture, source: Source) -> dict[str, Stored]:
    return {key: stored for key, stored in source.tensors.items() if is_passthrough(arch, key)}


def float32_keys(arch: Architecture, source: Source) -> set[str]:
    """Returns the tensors that stay in float32 whatever the run's type: those that may, and are stored so."""
    keys = shapes([weight for weight in model_weights(arch) if weight.keeps_float32])
    return {key for key in keys if source.tensors[key].dtype == torch.float32}


class Fresh:
    """A source plus what a first start adds: adapters and a value head, the same under every layout."""

    def __init__(
        self,
        base: Source,
        shapes: dict[str, tuple[int, ...]],
        seed: int = 0,
        label: int = -1,
        random_head: bool = False,
    ) -> None:
        self.random_head = random_head
        self.base = base
        self.seed = seed
        self.label = label
        self.tensors = {key: Stored(shape, torch.float32) for key, shape in shapes.items()}

    def read(self, box: Box) -> torch.Tensor:
        if box.key in self.base.tensors:
            if box.key in (SCORE, SCORE_BIAS):  # a classifier has a row for each label
                box = box._replace(row=self.label % self.base.tensors[box.key].shape[0])
            return self.base.read(box)
        shape = self.tensors[box.key].shape
        values = torch.zeros(shape)
        generator = torch.Generator().manual_seed(zlib.crc32(f"{self.seed} {box.key}".encode()))
        if ".lora_A." in box.key:  # PEFT's default; B starts at zero
            values.uniform_(-(shape[1] ** -0.5), shape[1] ** -0.5, generator=generator)
        elif box.key == SCORE and self.random_head:  # as in Stiennon et al. (2020). Zeros would pass no gradient down
            values.normal_(std=(shape[1] + 1) ** -0.5, generator=generator)
        return matrix(values)[box.within(whole(box.key, shape))]


class Merged:
    """A base model with what a LoRA run trained folded in."""

    def __init__(self, base: Source, trained: Source, scale: float, arch: Architecture) -> None:
        self.base = base
        self.trained = trained
        self.scale = scale
        self.dtype = next(iter(trained.tensors.values())).dtype
        in_float32 = float32_keys(arch, base)
        self.tensors = {
            key: stored if is_passthrough(arch, key) or key in in_float32 else stored._replace(dtype=self.dtype)
            for key, stored in base.tensors.items()
        }
        self.tensors |= {key: stored for key, stored in trained.tensors.items() if ".lora_" not in key}

    def read(self, box: Box) -> torch.Tensor:
        if box.key in self.trained.tensors:
            return self.trained.read(box)
        values = self.base.read(box).to(self.tensors[box.key].dtype)
        pair = adapter_pair(box.key, self.trained.tensors)
        return merge(values, *read_adapter(self.trained, *pair, box), self.scale) if pair else values


def read_adapter(source: Source, down: str, up: str, box: Box) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the rows of B and the columns of A that bear on a box of the base."""
    rank = source.tensors[down].shape[0]
    return source.read(Box(up, box.row, 0, box.rows, rank)), source.read(Box(down, 0, box.col, rank, box.cols))


def merge(base: torch.Tensor, up: torch.Tensor, down: torch.Tensor, scale: float) -> torch.Tensor:
    """Returns weight plus adapter, added in float64 so that the result does not depend on how they were cut."""
    return torch.addmm(base.double(), up.double(), down.double(), alpha=scale).to(base.dtype)
