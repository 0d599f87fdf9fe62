"""Any owner of weights as a list of pieces: which box of which Hugging Face tensor lies where.

Every tensor is seen as a matrix. A vector is one column, and stacked experts lie one below the other.
"""

import math
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import torch

from megarl.config.process_grid import ProcessGrid
from megarl.families.architecture import Architecture
from megarl.families.model_weights import model_weights
from megarl.families.weight_spec import Weight


class Box(NamedTuple):
    key: str
    row: int
    col: int
    rows: int
    cols: int

    @property
    def size(self) -> int:
        return self.rows * self.cols

    def overlap(self, other: "Box") -> "Box | None":
        row = max(self.row, other.row)
        col = max(self.col, other.col)
        rows = min(self.row + self.rows, other.row + other.rows) - row
        cols = min(self.col + self.cols, other.col + other.cols) - col
        return Box(self.key, row, col, rows, cols) if rows > 0 and cols > 0 else None

    def within(self, outer: "Box", first_row: int = 0) -> tuple[slice, slice]:
        """This box's index in a matrix that holds `outer` from `first_row` down."""
        row = first_row + self.row - outer.row
        col = self.col - outer.col
        return slice(row, row + self.rows), slice(col, col + self.cols)


class Piece(NamedTuple):
    box: Box
    parameter: str
    first_row: int  # in the parameter, whose whole width the box spans

    def slices(self, box: Box | None = None) -> tuple[slice, slice]:
        return (box or self.box).within(self.box, self.first_row)


class Shard(NamedTuple):
    """A rank's part of one weight."""

    spans: list[tuple[str, int, int]]  # key, first row and rows, one below the other. Padding has no key
    col: int
    cols: int

    @property
    def rows(self) -> int:
        return sum(rows for _, _, rows in self.spans)

    def pieces(self, parameter: str, first_row: int) -> list[Piece]:
        pieces = []
        for key, row, rows in self.spans:
            if key and rows:
                pieces.append(Piece(Box(key, row, self.col, rows, self.cols), parameter, first_row))
            first_row += rows
        return pieces


@dataclass
class Layout:
    pieces: list[Piece] = field(default_factory=list)
    shapes: dict[str, tuple[int, int]] = field(default_factory=dict)  # with padding, which no piece covers

    @property
    def elements(self) -> int:
        return sum(rows * cols for rows, cols in self.shapes.values())

    def append(self, parameter: str, shard: Shard) -> None:
        """Puts a shard below what the parameter already holds."""
        rows = self.shapes.get(parameter, (0, 0))[0]
        self.pieces += shard.pieces(parameter, rows)
        self.shapes[parameter] = (rows + shard.rows, shard.cols)


def matrix(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(-1, tensor.shape[-1] if tensor.dim() > 1 else 1)


def whole(key: str, shape: tuple[int, ...]) -> Box:
    return Box(key, 0, 0, math.prod(shape[:-1]), shape[-1]) if len(shape) > 1 else Box(key, 0, 0, math.prod(shape), 1)


def trainer_vocab(arch: Architecture, tp: int) -> int:
    return -(-arch.vocab // tp) * tp


def expert_owner(arch: Architecture, weight: Weight, ranks: int) -> int | None:
    """Returns which of the ranks that the experts are spread over holds this weight, or None if all do."""
    return None if weight.expert is None or ranks == 1 else weight.expert // (arch.experts // ranks)


def held_by(arch: Architecture, grid: ProcessGrid, rank: int) -> list[Weight]:
    layers = grid.layers_on(grid.stage(rank), arch.layers)
    return [
        weight
        for weight in model_weights(arch)
        if weight.layer in layers
        and expert_owner(arch, weight, grid.ep) in (None, grid.ep_rank(rank))
        and not (weight.is_tied_copy and grid.pp == 1)
    ]


def trainer_layout(arch: Architecture, grid: ProcessGrid, rank: int) -> Layout:
    layout = Layout()
    for weight in held_by(arch, grid, rank):
        layout.append(weight.name, trainer_shard(arch, weight, grid.tp, grid.tp_rank(rank)))
    return layout


def trainer_shard(arch: Architecture, weight: Weight, tp: int, tp_rank: int) -> Shard:
    if weight.cut == "qkv":
        return _shard(weight, _interleaved_qkv(weight, tp, tp_rank), tp, tp_rank)
    return _shard(weight, _spans(weight, trainer_vocab(arch, tp), tp, tp_rank), tp, tp_rank)


def engine_weights(arch: Architecture) -> list[Weight]:
    """Returns the weights that a sync writes."""
    return [weight for weight in model_weights(arch) if weight.engine_name and not weight.is_constant]


def engine_expert_owner(arch: Architecture, weight: Weight, tp: int, dp: int) -> int | None:
    """Returns the one rank of an engine that holds this weight, whole, or None if each holds a shard of it."""
    return expert_owner(arch, weight, tp * dp) if dp > 1 else None


def engine_layout(arch: Architecture, tp: int, rank: int, dp: int = 1) -> Layout:
    """Returns what a rank holds of an engine with --rollout-tp `tp` and --rollout-dp `dp`."""
    layout = Layout()
    for weight in engine_weights(arch):
        if engine_expert_owner(arch, weight, tp, dp) in (None, rank % (tp * dp)):
            layout.append(weight.engine_name, engine_shard(arch, weight, tp, rank % tp, dp))
    return layout


def engine_shard(arch: Architecture, weight: Weight, tp: int, tp_rank: int, dp: int) -> Shard:
    if engine_expert_owner(arch, weight, tp, dp) is not None:
        return Shard([(key, 0, rows) for key, rows in weight.parts], 0, weight.cols or 1)
    spans = _spans(weight, arch.engine_vocab, tp, tp_rank)
    if weight.engine_adds_once and tp_rank:
        spans = [("", first, rows) for _, first, rows in spans]
    if weight.engine_heads:
        shares = min(tp, weight.engine_heads)
        spans = [(key, tp_rank * shares // tp * (rows // shares), rows // shares) for key, rows in weight.parts]
    if tp > weight.kv_heads > 0:  # vLLM repeats a KV head on several ranks
        head = tp_rank // (tp // weight.kv_heads)
        head_size = weight.parts[1][1] // weight.kv_heads
        spans[1:] = [(key, head * head_size, head_size) for key, _ in weight.parts[1:]]
    if weight.keys_are_values:
        spans.append(spans[-1])
    return _shard(weight, spans, tp, tp_rank)


def _shard(weight: Weight, spans: list[tuple[str, int, int]], tp: int, tp_rank: int) -> Shard:
    if weight.cut == "cols":
        return Shard(spans, tp_rank * (weight.cols // tp), weight.cols // tp)
    return Shard(spans, 0, weight.cols or 1)


def _spans(weight: Weight, padded_vocab: int, tp: int, tp_rank: int) -> list[tuple[str, int, int]]:
    if weight.cut == "vocab":
        key, vocab = weight.parts[0]
        share = padded_vocab // tp
        real = min(share, max(0, vocab - tp_rank * share))
        return [(key, tp_rank * share, real), ("", 0, share - real)]
    if weight.cut in ("rows", "qkv"):
        runs = [(key, 0, rows) for key, rows in weight.parts]
        if weight.sections:
            starts = accumulate(weight.sections, initial=0)
            runs[:1] = [(runs[0][0], start, rows) for start, rows in zip(starts, weight.sections, strict=False)]
        return [(key, start + tp_rank * (rows // tp), rows // tp) for key, start, rows in runs]
    return [(key, 0, rows) for key, rows in weight.parts]


def _interleaved_qkv(weight: Weight, tp: int, tp_rank: int) -> list[tuple[str, int, int]]:
    """Megatron orders rows by KV head (its queries, gates, key and value) and cuts that evenly, even inside a head."""
    share = sum(rows for _, rows in weight.parts) // tp
    spans = []
    at = -tp_rank * share
    for head in range(weight.kv_heads):
        runs = [(key, head * total // weight.kv_heads, total // weight.kv_heads) for key, total in weight.parts]
        if weight.gated:
            key, first, rows = runs[0]
            size = runs[1][2]
            runs[:1] = [(key, row + gate, size) for gate in (0, size) for row in range(first, first + rows, 2 * size)]
        for key, first, rows in runs:
            start, stop = max(at, 0), min(at + rows, share)
            if start < stop:
                spans.append((key, first + start - at, stop - start))
            at += rows
    return spans
