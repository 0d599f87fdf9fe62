"""Who sends which box to whom in a weight sync. Plain data, computed once, with no weights needed."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from megarl.config.process_grid import ProcessGrid
from megarl.families.architecture import Architecture
from megarl.families.model_weights import model_weights
from megarl.families.weight_spec import Weight
from megarl.weights import layouts
from megarl.weights.layouts import Box, Layout, Piece


class Transfer(NamedTuple):
    box: Box
    source: Piece  # in the sender's trainer layout
    target: Piece  # in the receiver's engine layout


Buckets = list[list[Transfer]]


@dataclass
class Plan:
    """One rank's part. In round i it exchanges bucket i with each peer that has one."""

    target: Layout
    local: list[Transfer]
    sends: dict[int, Buckets]
    receives: dict[int, Buckets]

    @property
    def elements_received(self) -> int:
        return sum(t.box.size for buckets in self.receives.values() for bucket in buckets for t in bucket)


def make_plan(arch: Architecture, grid: ProcessGrid, rank: int, bucket_elements: int) -> Plan:
    """Returns a rank's transfers. Only its own replica takes part, so data parallelism adds no cost."""
    replica = _Replica(arch, grid, rank)
    weights = replica.placed_weights()
    pairs: dict[tuple[int, int], list[Transfer]] = defaultdict(list)
    for placed in weights:
        is_held = any(rank in source.ranks for source in placed.sources)
        receivers = [peer for peer in placed.receivers if is_held or peer == rank]
        for sender, receiver, transfer in replica.transfers(placed, receivers):
            if rank in (sender, receiver):
                pairs[sender, receiver].append(transfer)
    local = pairs.pop((rank, rank), [])
    sent, received = replica.traffic(weights)

    def buckets(sender: int, receiver: int) -> Buckets:
        # Both ends share their bucket among their peers, by weight, so the busiest link sets the round count.
        transfers = pairs[sender, receiver]
        share = sum(transfer.box.size for transfer in transfers) / max(sent[sender], received[receiver])
        return list(_buckets(transfers, int(bucket_elements * share)))

    return Plan(
        layouts.engine_layout(arch, grid.rollout_tp, rank, grid.rollout_dp),
        local,
        {receiver: buckets(sender, receiver) for sender, receiver in sorted(pairs) if sender == rank},
        {sender: buckets(sender, receiver) for sender, receiver in sorted(pairs) if receiver == rank},
    )


class _Source(NamedTuple):
    weight: Weight
    ranks: range  # whose trainers each hold a shard of it
    first_row: int  # in their parameter


class _Placed(NamedTuple):
    """Where one weight lies on both sides. Every shard of a weight has as many rows, so all begin in the same one."""

    weight: Weight
    sources: tuple[_Source, ...]  # two for an embedding that the last stage holds too
    receivers: tuple[int, ...]
    first_row: int  # in the engine's parameter

    @property
    def kind(self) -> Hashable:
        """Equal for weights that make the same ranks exchange equally many elements, such as a rank's experts."""
        weight = self.weight
        shape = (tuple(rows for _, rows in weight.parts), weight.cols, weight.cut)
        holders = tuple(source.ranks for source in self.sources)
        return shape, weight.kv_heads, weight.gated, weight.sections, weight.expert is None, holders, self.receivers


class _Replica:
    """The ranks that hold one whole model, and what their engines need of it."""

    def __init__(self, arch: Architecture, grid: ProcessGrid, rank: int) -> None:
        self.arch = arch
        self.grid = grid
        self.ranks = grid.replica(rank)
        self.nearest = cache(self._nearest)

    def placed_weights(self) -> list[_Placed]:
        arch = self.arch
        grid = self.grid
        sources = self._sources()
        receivers_by_owner: dict[int | None, tuple[int, ...]] = {None: tuple(self.ranks)}
        for owner in range(grid.engine_size):
            receivers_by_owner[owner] = tuple(rank for rank in self.ranks if rank % grid.engine_size == owner)
        placed = []
        rows = Counter[tuple[str, int | None]]()
        for weight in layouts.engine_weights(arch):
            owner = layouts.engine_expert_owner(arch, weight, grid.rollout_tp, grid.rollout_dp)
            first_row = rows[weight.engine_name, owner]
            placed.append(_Placed(weight, sources[weight.parts], receivers_by_owner[owner], first_row))
            rows[weight.engine_name, owner] += layouts.engine_shard(
                arch, weight, grid.rollout_tp, 0, grid.rollout_dp
            ).rows
        return placed

    def _sources(self) -> dict[Hashable, tuple[_Source, ...]]:
        """Returns where the trainers keep each weight, by its parts."""
        arch = self.arch
        grid = self.grid
        stage_of = {layer: stage for stage in range(grid.pp) for layer in grid.layers_on(stage, arch.layers)}
        sources: dict[Hashable, tuple[_Source, ...]] = defaultdict(tuple)
        rows = Counter[tuple[str, int | None]]()
        for weight in model_weights(arch):
            if weight.is_tied_copy and grid.pp == 1:
                continue
            first = self.ranks[0] + stage_of[weight.layer] * grid.stage_size
            ranks = range(first, first + grid.ep * grid.tp)
            owner = layouts.expert_owner(arch, weight, grid.ep)
            if owner is not None:
                ranks = ranks[owner * grid.tp : (owner + 1) * grid.tp]
            sources[weight.parts] += (_Source(weight, ranks, rows[weight.name, owner]),)
            rows[weight.name, owner] += layouts.trainer_shard(arch, weight, grid.tp, 0).rows
        return sources

    def transfers(self, placed: _Placed, receivers: Iterable[int]) -> Iterator[tuple[int, int, Transfer]]:
        """Yields the sender, the receiver and the transfer of all that these receivers need of one weight."""
        grid = self.grid
        by_tp_rank = defaultdict(list)
        for receiver in receivers:
            by_tp_rank[receiver % grid.rollout_tp].append(receiver)
        holders = self._holders(placed) if by_tp_rank else {}
        for tp_rank, alike in by_tp_rank.items():
            shard = layouts.engine_shard(self.arch, placed.weight, grid.rollout_tp, tp_rank, grid.rollout_dp)
            for target in shard.pieces(placed.weight.engine_name, placed.first_row):
                covered = 0
                for box, (ranks, pieces) in holders[target.box.key].items():  # two ranks' boxes are equal or disjoint
                    if overlap := box.overlap(target.box):
                        covered += overlap.size
                        for receiver in alike:
                            sender = self.nearest(ranks, receiver)
                            yield sender, receiver, Transfer(overlap, pieces[sender], target)
                if covered != target.box.size:
                    raise RuntimeError(f"no rank holds all of {target.box}, which the engine on rank {alike[0]} needs")

    def _holders(self, placed: _Placed) -> dict[str, dict[Box, tuple[tuple[int, ...], dict[int, Piece]]]]:
        """Returns the boxes that the trainers hold of a weight's tensors, each with its ranks and their pieces."""
        tp = self.grid.tp
        by_box: dict[Box, dict[int, Piece]] = defaultdict(dict)
        for weight, ranks, first_row in placed.sources:
            for tp_rank in range(tp):
                for piece in layouts.trainer_shard(self.arch, weight, tp, tp_rank).pieces(weight.name, first_row):
                    by_box[piece.box].update(dict.fromkeys(ranks[tp_rank::tp], piece))
        by_key: dict[str, dict[Box, tuple[tuple[int, ...], dict[int, Piece]]]] = defaultdict(dict)
        for box, pieces in by_box.items():
            by_key[box.key][box] = (tuple(pieces), pieces)
        return by_key

    def _nearest(self, holders: tuple[int, ...], receiver: int) -> int:
        """Returns the receiver itself if it can, then a rank in its position on another stage, to spread the load."""
        place = self.grid.stage_size
        return min(holders, key=lambda peer: (abs(peer % place - receiver % place), abs(peer - receiver), peer))

    def traffic(self, weights: list[_Placed]) -> tuple[Counter[int], Counter[int]]:
        """Returns how many elements each rank sends to others, and receives. One weight stands for all of its kind."""
        by_kind = defaultdict(list)
        for placed in weights:
            by_kind[placed.kind].append(placed)
        sent = Counter[int]()
        received = Counter[int]()
        for alike in by_kind.values():
            for sender, receiver, transfer in self.transfers(alike[0], alike[0].receivers):
                if sender != receiver:
                    sent[sender] += len(alike) * transfer.box.size
                    received[receiver] += len(alike) * transfer.box.size
        return sent, received


def _buckets(transfers: list[Transfer], limit: int) -> Iterator[list[Transfer]]:
    """Cut between rows. A bucket always takes one row, even if that is above the limit."""
    bucket: list[Transfer] = []
    room = limit
    for transfer in transfers:
        rest = transfer.box
        if rest.size <= room:
            bucket.append(transfer)
            room -= rest.size
            continue
        while rest.rows:
            if bucket and room < rest.cols:
                yield bucket
                bucket = []
                room = limit
            rows = min(rest.rows, max(1, room // rest.cols))
            bucket.append(transfer._replace(box=rest._replace(rows=rows)))
            rest, room = rest._replace(row=rest.row + rows, rows=rest.rows - rows), room - rows * rest.cols
    if bucket:
        yield bucket
