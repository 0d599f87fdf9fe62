"""Stream the trainer's shards into the engine's parameters, in place."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from megarl.config.process_grid import ProcessGrid
from megarl.errors import RunError
from megarl.families.architecture import Architecture
from megarl.families.model_weights import constants
from megarl.runtime import device
from megarl.runtime.ranks import RankGroup
from megarl.weights.layouts import Box, Layout, Piece, engine_layout, matrix
from megarl.weights.sources import Source, read_whole
from megarl.weights.sync_plan import Buckets, Transfer, make_plan

Reader = Callable[[Piece, Box], torch.Tensor]


class Bridge:
    """It uses the world's communicator, which `world.start` has opened on every rank.

    Megatron's pipeline also sends in the world group, but never during a sync, and torch gives sends that are not
    batched a communicator for each pair (`pointToPoint` in ProcessGroupNCCL.cpp).
    """

    def __init__(
        self,
        arch: Architecture,
        grid: ProcessGrid,
        rank: int,
        dtype: torch.dtype,
        bucket_bytes: int,
        source: Source | None = None,
    ) -> None:
        """`source` has the weights that never change, which every rank keeps whole."""
        self.dtype = dtype
        self.constants = _constants(arch, source) if source else {}
        self.plan = make_plan(arch, grid, rank, bucket_bytes // dtype.itemsize)
        self.bytes_received = self.plan.elements_received * dtype.itemsize
        self.rounds = max(map(len, [*self.plan.sends.values(), *self.plan.receives.values()]), default=0)
        # Two of each, so that one round is packed and unpacked while another is on the wire.
        self.outboxes = [self._buffer(self.plan.sends) for _ in range(2)]
        self.inboxes = [self._buffer(self.plan.receives) for _ in range(2)]

    @torch.no_grad()
    def sync(self, read: Reader, parameters: dict[str, torch.Tensor]) -> None:
        targets = _targets(self.plan.target, self.dtype, parameters, self.constants)
        in_flight = self._start(0, read)
        for transfer in self.plan.local:
            targets[transfer.target.parameter][transfer.target.slices(transfer.box)] = read(
                transfer.source, transfer.box
            )
        for index in range(self.rounds):
            arriving = in_flight
            in_flight = self._start(index + 1, read)
            for request in arriving:
                request.wait()
            for _, message, bucket in self._messages(self.plan.receives, self.inboxes, index):
                for transfer, block in _blocks(message, bucket):
                    targets[transfer.target.parameter][transfer.target.slices(transfer.box)] = block

    def _start(self, index: int, read: Reader) -> list[Any]:
        operations = []
        for peer, message, _ in self._messages(self.plan.receives, self.inboxes, index):
            operations.append(dist.P2POp(dist.irecv, message, peer))
        for peer, message, bucket in self._messages(self.plan.sends, self.outboxes, index):
            for transfer, block in _blocks(message, bucket):
                block.copy_(read(transfer.source, transfer.box))
            operations.append(dist.P2POp(dist.isend, message, peer))
        return dist.batch_isend_irecv(operations) if operations else []

    @staticmethod
    def _messages(
        peers: dict[int, Buckets], buffers: list[torch.Tensor], index: int
    ) -> Iterator[tuple[int, torch.Tensor, list[Transfer]]]:
        at = 0
        for peer, buckets in peers.items():
            if index < len(buckets):
                size = _size(buckets[index])
                yield peer, buffers[index % 2][at : at + size], buckets[index]
                at += size

    def _buffer(self, peers: dict[int, Buckets]) -> torch.Tensor:
        size = sum(max(map(_size, buckets)) for buckets in peers.values())
        return torch.empty(size, dtype=self.dtype, device=device.current())


@dataclass(frozen=True)
class FileWeights:
    """An engine's weights where there is no trainer: each rank reads its own pieces from the model's files."""

    arch: Architecture
    tp: int
    dtype: torch.dtype
    source: Source
    ranks: RankGroup
    weights_version: int = 0

    @torch.no_grad()
    def write_into(self, parameters: dict[str, torch.Tensor]) -> None:
        layout = engine_layout(self.arch, self.tp, self.ranks.rank % self.tp)
        targets = _targets(layout, self.dtype, parameters, _constants(self.arch, self.source))
        for piece in layout.pieces:
            targets[piece.parameter][piece.slices()].copy_(self.source.read(piece.box).to(self.dtype))
        self.ranks.barrier()  # disks differ in speed, and the next collective has the shorter timeout


def _constants(arch: Architecture, source: Source) -> dict[str, torch.Tensor]:
    values = {weight.engine_name: read_whole(source, key) for key, weight in constants(arch).items()}
    return {name: tensor.to(device.current(), torch.float32, copy=True) for name, tensor in values.items()}


def _targets(
    layout: Layout, dtype: torch.dtype, parameters: dict[str, torch.Tensor], fixed: dict[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """The engine's parameters as matrices, with all written that no piece covers.

    A parameter that the layout misses, or that a kernel has reshaped, would be silently stale.
    """
    exact = (dtype, torch.float32)  # vLLM keeps a few small weights in float32
    planned = layout.shapes
    plain = {name: matrix(p.data) for name, p in parameters.items() if p.is_contiguous() and p.dtype in exact}
    found = {name: tuple(plain[name].shape) if name in plain else None for name in parameters.keys() - fixed.keys()}
    if wrong := sorted(name for name in found.keys() | planned if found.get(name) != planned.get(name, ())):
        raise RunError(
            f"vLLM lays out {len(wrong)} parameters differently from the weight plan, such as {wrong[0]} "
            f"(engine: {found.get(wrong[0])}, plan: {planned.get(wrong[0])}). "
            "Check --engine-options, and that `megarl doctor` shows the pinned vLLM."
        )
    for name, values in fixed.items():
        parameters[name].copy_(values)
    covered = {piece.parameter: piece.first_row + piece.box.rows for piece in layout.pieces}
    for name in planned:
        if covered.get(name, 0) < len(plain[name]):  # vocabulary padding holds whatever was in memory
            plain[name][covered.get(name, 0) :] = 0
    return plain


def _size(bucket: list[Transfer]) -> int:
    return sum(transfer.box.size for transfer in bucket)


def _blocks(message: torch.Tensor, bucket: list[Transfer]) -> Iterator[tuple[Transfer, torch.Tensor]]:
    for transfer, flat in zip(bucket, message.split([transfer.box.size for transfer in bucket]), strict=True):
        yield transfer, flat.view(transfer.box.rows, transfer.box.cols)
