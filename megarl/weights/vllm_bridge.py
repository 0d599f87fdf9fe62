"""Stream the trainer's shards into the engine's parameters, in place."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from megarl.config.process_grid import ProcessGrid
from megarl.errors import RunError
from megarl.families.architecture import Architecture
from megarl.families.model_weights import constants, engine_float32_names, engine_negative_exp_names
from megarl.runtime import device
from megarl.runtime.ranks import RankGroup
from megarl.weights import engine_fp8
from megarl.weights.engine_fp8 import FP8, SCALE, engine_parameters, fp8_parameters
from megarl.weights.layouts import Box, Layout, Piece, engine_layout, held_by, matrix, trainer_layout, whole
from megarl.weights.sources import Source, Stored, read_whole
from megarl.weights.sync_plan import Buckets, Transfer, make_plan

Reader = Callable[[Piece, Box], torch.Tensor]
Tensors = dict[str, torch.Tensor]
_ALIGNMENT = 16  # bytes, of each block in a message


class Bridge:
    """It uses the world's communicator, which `world.start` has opened on every rank.

    Megatron's pipeline also sends in the world group, but never during a sync, and torch gives sends that are not
    batched a communicator for each pair (`pointToPoint` in ProcessGroupNCCL.cpp).

    A weight that the engine holds in FP8 is rounded by its sender, and travels with the scales of its rows.
    """

    def __init__(
        self,
        arch: Architecture,
        grid: ProcessGrid,
        rank: int,
        dtype: torch.dtype,
        bucket_bytes: int,
        source: Source | None = None,
        tp_group: dist.ProcessGroup | None = None,
    ) -> None:
        """`source` has the weights that never change, which every rank keeps whole. FP8 needs the `tp_group`."""
        self.arch = arch
        self.dtype = dtype
        self.constants = _constants(arch, source) if source else {}
        self.bucket_elements = bucket_bytes // dtype.itemsize
        self.plan = make_plan(arch, grid, rank, self.bucket_elements)
        self.specs = engine_parameters(arch, self.plan.target, dtype)
        self.in_fp8 = fp8_parameters(arch)
        self.in_float32 = engine_float32_names(arch)
        self.scaled = _scaled_parameters(arch, grid, rank)
        self.tp_group = tp_group
        assert tp_group or not any(is_cut for _, is_cut in self.scaled)
        received = (transfer for buckets in self.plan.receives.values() for bucket in buckets for transfer in bucket)
        self.bytes_received = sum(spec.bytes for transfer in received for spec in self._block_specs(transfer))
        self.rounds = max(map(len, [*self.plan.sends.values(), *self.plan.receives.values()]), default=0)
        # Two of each, so that one round is packed and unpacked while another is on the wire.
        self.outboxes = [self._buffer(self.plan.sends) for _ in range(2)]
        self.inboxes = [self._buffer(self.plan.receives) for _ in range(2)]

    @torch.no_grad()
    def sync(self, read: Reader, parameters: Tensors) -> None:
        targets = _targets(self.plan.target, self.specs, parameters, self.constants)
        scales = self._row_scales(read)
        in_flight = self._start(0, read, scales)
        for transfer in self.plan.local:
            is_rounded = transfer.target.parameter in self.in_fp8  # which takes a float32 copy
            for box in _row_runs(transfer.box, self.bucket_elements) if is_rounded else [transfer.box]:
                _pack(transfer.source, box, read, scales, _places(targets, transfer.target, box))
        for index in range(self.rounds):
            arriving = in_flight
            in_flight = self._start(index + 1, read, scales)
            for request in arriving:
                request.wait()
            for _, message, bucket in self._messages(self.plan.receives, self.inboxes, index):
                for transfer, blocks in self._blocks(message, bucket):
                    for place, block in zip(_places(targets, transfer.target, transfer.box), blocks, strict=True):
                        place.copy_(block)
        _derive(self.arch, targets)

    def _row_scales(self, read: Reader) -> Tensors:
        """Returns the scales of the rows of each of the trainer's parameters that the engine holds in FP8."""
        scales = {}
        for piece, is_cut in self.scaled:
            runs = _row_runs(piece.box, self.bucket_elements)
            scales[piece.parameter] = torch.cat([engine_fp8.row_scales(read(piece, box)) for box in runs])
            if is_cut:
                dist.all_reduce(scales[piece.parameter], dist.ReduceOp.MAX, self.tp_group)
        return scales

    def _start(self, index: int, read: Reader, scales: Tensors) -> list[Any]:
        operations = []
        for peer, message, _ in self._messages(self.plan.receives, self.inboxes, index):
            operations.append(dist.P2POp(dist.irecv, message, peer))
        for peer, message, bucket in self._messages(self.plan.sends, self.outboxes, index):
            for transfer, blocks in self._blocks(message, bucket):
                _pack(transfer.source, transfer.box, read, scales, blocks)
            operations.append(dist.P2POp(dist.isend, message, peer))
        return dist.batch_isend_irecv(operations) if operations else []

    def _messages(
        self, peers: dict[int, Buckets], buffers: list[torch.Tensor], index: int
    ) -> Iterator[tuple[int, torch.Tensor, list[Transfer]]]:
        at = 0
        for peer, buckets in peers.items():
            if index < len(buckets):
                size = self._message_bytes(buckets[index])
                yield peer, buffers[index % 2][at : at + size], buckets[index]
                at += size

    def _block_specs(self, transfer: Transfer) -> list[Stored]:
        """Returns what a transfer puts in a message: its values and, in FP8, their scales."""
        box = transfer.box
        if transfer.target.parameter in self.in_fp8:
            return [Stored((box.rows, box.cols), FP8), Stored((box.rows, 1), torch.float32)]
        return [
            Stored((box.rows, box.cols), torch.float32 if transfer.target.parameter in self.in_float32 else self.dtype)
        ]

    def _blocks(self, message: torch.Tensor, bucket: list[Transfer]) -> Iterator[tuple[Transfer, list[torch.Tensor]]]:
        at = 0
        for transfer in bucket:
            blocks = []
            for spec in self._block_specs(transfer):
                blocks.append(message[at : at + spec.bytes].view(spec.dtype).view(spec.shape))
                at += _aligned(spec.bytes)
            yield transfer, blocks

    def _message_bytes(self, bucket: list[Transfer]) -> int:
        return sum(_aligned(spec.bytes) for transfer in bucket for spec in self._block_specs(transfer))

    def _buffer(self, peers: dict[int, Buckets]) -> torch.Tensor:
        size = sum(max(map(self._message_bytes, buckets)) for buckets in peers.values())
        return torch.empty(size, dtype=torch.uint8, device=device.current())


@dataclass(frozen=True)
class FileWeights:
    """An engine's weights where there is no trainer: each rank reads its own pieces from the model's files."""

    arch: Architecture
    tp: int
    dtype: torch.dtype
    source: Source
    ranks: RankGroup
    dp: int = 1
    weights_version: int = 0

    @torch.no_grad()
    def write_into(self, parameters: Tensors) -> None:
        layout = engine_layout(self.arch, self.tp, self.ranks.rank, self.dp)
        specs = engine_parameters(self.arch, layout, self.dtype)
        targets = _targets(layout, specs, parameters, _constants(self.arch, self.source))
        for piece in layout.pieces:
            if piece.parameter in fp8_parameters(self.arch):
                self._write_in_fp8(piece.box, _places(targets, piece, piece.box))
            else:
                values = self.source.read(piece.box).to(specs[piece.parameter].dtype)
                targets[piece.parameter][piece.slices()].copy_(values)
        _derive(self.arch, targets)
        self.ranks.barrier()  # disks differ in speed, and the next collective has the shorter timeout

    def _write_in_fp8(self, box: Box, places: list[torch.Tensor]) -> None:
        whole_rows = box._replace(col=0, cols=self.source.tensors[box.key].shape[-1])  # which the scales are of
        values = self.source.read(whole_rows).to(device.current(), self.dtype)
        engine_fp8.write_rounded(values[box.within(whole_rows)], engine_fp8.row_scales(values), *places)


def _scaled_parameters(arch: Architecture, grid: ProcessGrid, rank: int) -> list[tuple[Piece, bool]]:
    """Returns each of a trainer's parameters that needs scales, as one piece, and whether TP cuts its rows apart."""
    cuts = {w.name: w.cut for w in held_by(arch, grid, rank) if w.engine_name in fp8_parameters(arch)}
    shapes = trainer_layout(arch, grid, rank).shapes if cuts else {}
    return [(Piece(whole(name, shapes[name]), name, 0), cut == "cols" and grid.tp > 1) for name, cut in cuts.items()]


def _row_runs(box: Box, limit: int) -> list[Box]:
    """Cuts a box between rows into runs of at most `limit` elements, or of one row."""
    rows = max(1, limit // box.cols)
    end = box.row + box.rows
    return [box._replace(row=row, rows=min(rows, end - row)) for row in range(box.row, end, rows)]


def _pack(source: Piece, box: Box, read: Reader, scales: Tensors, places: list[torch.Tensor]) -> None:
    """Writes a box of the trainer's as the engine holds it: its values and, in FP8, their scales."""
    if source.parameter in scales:
        rows, _ = source.slices(box)
        engine_fp8.write_rounded(read(source, box), scales[source.parameter][rows], *places)
    else:
        places[0].copy_(read(source, box))


def _places(targets: Tensors, target: Piece, box: Box) -> list[torch.Tensor]:
    """Returns where the engine keeps a box's values and, in FP8, their scales."""
    rows, cols = target.slices(box)
    values = targets[target.parameter][rows, cols]
    return [values, targets[target.parameter + SCALE][rows]] if values.dtype == FP8 else [values]


def _derive(arch: Architecture, targets: Tensors) -> None:
    """Turns the weights that were just written into what vLLM's loader would have made of them."""
    for name in engine_negative_exp_names(arch):
        targets[name].exp_().neg_()


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _constants(arch: Architecture, source: Source) -> Tensors:
    values = {weight.engine_name: read_whole(source, key) for key, weight in constants(arch).items()}
    return {name: tensor.to(device.current(), torch.float32, copy=True) for name, tensor in values.items()}


def _targets(layout: Layout, specs: dict[str, Stored], parameters: Tensors, fixed: Tensors) -> Tensors:
    """Returns the engine's parameters as matrices, with all written that no piece covers.

    A parameter that the layout misses, or that a kernel has reshaped, would be silently stale.
    """
    plain = {n: as_planned(p.data, specs.get(n)) for n, p in parameters.items() if p.is_contiguous() and n not in fixed}
    found = {name: Stored(tuple(p.shape), p.dtype) for name, p in plain.items()}
    names = (parameters.keys() - fixed.keys()) | specs.keys()
    if wrong := sorted(name for name in names if not _can_hold(found.get(name), specs.get(name))):
        raise RunError(
            f"vLLM lays out {len(wrong)} parameters differently from the weight plan, such as {wrong[0]} "
            f"(engine: {found.get(wrong[0])}, plan: {specs.get(wrong[0])}). "
            "Check --engine-options, and that `megarl doctor` shows the pinned vLLM."
        )
    for name, values in fixed.items():
        parameters[name].copy_(values)
    covered = {piece.parameter: piece.first_row + piece.box.rows for piece in layout.pieces}
    for name in layout.shapes:
        if covered.get(name, 0) < len(plain[name]):  # vocabulary padding holds whatever was in memory
            plain[name][covered.get(name, 0) :] = 0
    return plain


def as_planned(parameter: torch.Tensor, planned: Stored | None) -> torch.Tensor:
    """Returns an engine's parameter as a matrix. Stacked vectors, such as the experts' biases, are one column."""
    return parameter.view(-1, 1) if planned and planned.shape[1] == 1 else matrix(parameter)


def _can_hold(found: Stored | None, planned: Stored | None) -> bool:
    """Whether the engine's parameter is as planned. vLLM keeps a few small weights in float32."""
    if not found or not planned:
        return False
    return found == planned or (planned.dtype != FP8 and found == planned._replace(dtype=torch.float32))
