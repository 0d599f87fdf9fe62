"""Who sends which box to whom in a weight sync. Plain data, computed once, with no weights needed."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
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
Ranks = tuple[int, ...]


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
    pairs: dict[tuple[int, int], list[Transfer]] = defaultdict(list)
    for placed in replica.weights:
        if any(rank in source.ranks for source in placed.sources):
            groups = replica.receivers[placed.engine_owner]
        elif placed.engine_owner in (None, rank % grid.engine_size):
            groups = [(rank,)]
        else:
            continue
        for sender, receivers, transfer in replica.transfers(placed, groups):
            for receiver in receivers if sender == rank else {rank}.intersection(receivers):
                pairs[sender, receiver].append(transfer)
    local = pairs.pop((rank, rank), [])
    sent, received = replica.traffic()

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
    """Where one weight lies on both sides. Its shards have equally many rows, so all begin in the same one."""

    weight: Weight
    sources: tuple[_Source, ...]  # two for an embedding that the last stage holds too
    engine_owner: int | None
    first_row: int  # in the engine's parameter

    @property
    def kind(self) -> Hashable:
        """Equal for weights that make the same ranks exchange equally many elements, such as a rank's experts."""
        heights = tuple(rows for _, rows in self.weight.parts)
        unnamed = vars(self.weight) | {"name": "", "engine_name": "", "layer": 0, "expert": None, "parts": heights}
        return *unnamed.values(), tuple(source.ranks for source in self.sources), self.engine_owner


class _Replica:
    """The ranks that hold one whole model, and what their engines need of it."""

    def __init__(self, arch: Architecture, grid: ProcessGrid, rank: int) -> None:
        self.arch = arch
        self.grid = grid
        self.ranks = grid.replica(rank)
        self.weights = list(self._placed_weights())
        # By a weight's owner in the engine: the ranks that need it, in groups that need the same shard.
        self.receivers: dict[int | None, list[Ranks]] = defaultdict(list)
        self.receivers[None] = list(_grouped(self.ranks, lambda peer: peer % grid.rollout_tp).values())
        for owner, group in _grouped(self.ranks, lambda peer: peer % grid.engine_size).items():
            self.receivers[owner] = [group]
        self.by_sender = cache(self._by_sender)

    def transfers(self, placed: _Placed, groups: list[Ranks]) -> Iterator[tuple[int, Ranks, Transfer]]:
        """Yields the transfers that bring a weight to these groups, each with its sender and its receivers."""
        tp = self.grid.rollout_tp
        held = self._held(placed)
        for group in groups:
            shard = layouts.engine_shard(self.arch, placed.weight, tp, group[0] % tp, self.grid.rollout_dp)
            for target in shard.pieces(placed.weight.engine_name, placed.first_row):
                missing = target.box.size
                for box, pieces in held[target.box.key].items():  # two ranks' boxes are equal or disjoint
                    if overlap := box.overlap(target.box):
                        missing -= overlap.size
                        for sender, receivers in self.by_sender(tuple(pieces), group).items():
                            yield sender, receivers, Transfer(overlap, pieces[sender], target)
                if missing:
                    raise RuntimeError(f"no rank holds all of {target.box}, which the engine on rank {group[0]} needs")

    def traffic(self) -> tuple[Counter[int], Counter[int]]:
        """Returns how many elements each rank sends to others, and receives. One weight stands for all of its kind."""
        sent = Counter[int]()
        received = Counter[int]()
        by_receivers = Counter[Ranks]()
        for alike in _grouped(self.weights, lambda placed: placed.kind).values():
            for sender, receivers, transfer in self.transfers(alike[0], self.receivers[alike[0].engine_owner]):
                size = len(alike) * transfer.box.size
                kept = size if sender in receivers else 0
                sent[sender] += size * len(receivers) - kept
                received[sender] -= kept
                by_receivers[receivers] += size
        for receivers, size in by_receivers.items():
            received.update(dict.fromkeys(receivers, size))
        return sent, received

    def _placed_weights(self) -> Iterator[_Placed]:
        tp = self.grid.rollout_tp
        dp = self.grid.rollout_dp
        sources = _grouped(self._sources(), lambda source: source.weight.parts)
        rows = Counter[tuple[str, int | None]]()
        for weight in layouts.engine_weights(self.arch):
            owner = layouts.engine_expert_owner(self.arch, weight, tp, dp)
            yield _Placed(weight, sources[weight.parts], owner, rows[weight.engine_name, owner])
            rows[weight.engine_name, owner] += layouts.engine_shard(self.arch, weight, tp, 0, dp).rows

    def _sources(self) -> Iterator[_Source]:
        grid = self.grid
        stage_of = {layer: stage for stage in range(grid.pp) for layer in grid.layers_on(stage, self.arch.layers)}
        rows = Counter[tuple[str, int | None]]()
        for weight in model_weights(self.arch):
            first = self.ranks[0] + stage_of[weight.layer] * grid.stage_size
            ranks = range(first, first + grid.ep * grid.tp)
            owner = layouts.expert_owner(self.arch, weight, grid.ep)
            if owner is not None:
                ranks = ranks[owner * grid.tp : (owner + 1) * grid.tp]
            if grid.pp > 1 or not weight.is_tied_copy:
                yield _Source(weight, ranks, rows[weight.name, owner])
            rows[weight.name, owner] += layouts.trainer_shard(self.arch, weight, grid.tp, 0).rows

    def _held(self, placed: _Placed) -> dict[str, dict[Box, dict[int, Piece]]]:
        """Returns the trainers' pieces of a weight, by tensor, box and rank."""
        tp = self.grid.tp
        held: dict[str, dict[Box, dict[int, Piece]]] = defaultdict(dict)
        for weight, ranks, first_row in placed.sources:
            for tp_rank in range(tp):
                for piece in layouts.trainer_shard(self.arch, weight, tp, tp_rank).pieces(weight.name, first_row):
                    held[piece.box.key].setdefault(piece.box, {}).update(dict.fromkeys(ranks[tp_rank::tp], piece))
        return held

    def _by_sender(self, holders: Ranks, receivers: Ranks) -> dict[int, Ranks]:
        if len(holders) == 1:
            return {holders[0]: receivers}
        return _grouped(receivers, lambda receiver: _nearest(self.grid, holders, receiver))


def _nearest(grid: ProcessGrid, holders: Ranks, receiver: int) -> int:
    """The receiver itself if it can, then a rank in its position on another stage, which spreads the load."""
    place = grid.stage_size
    return min(holders, key=lambda peer: (abs(peer % place - receiver % place), abs(peer - receiver), peer))


def _grouped[T, K](items: Iterable[T], key: Callable[[T], K]) -> dict[K, tuple[T, ...]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return {name: tuple(group) for name, group in groups.items()}


def _buckets(transfers: list[Transfer], limit: int) -> Iterator[list[Transfer]]:
    """Cut between rows. A bucket always takes one row, even if that is above the limit."""
    bucket: list[Transfer] = []
    room = limit
    for transfer in transfers:
        rest, source, target = transfer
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
            bucket.append(Transfer(Box(rest.key, rest.row, rest.col, rows, rest.cols), source, target))
            rest = Box(rest.key, rest.row + rows, rest.col, rest.rows - rows, rest.cols)
            room -= rows * rest.cols
    if bucket:
        yield bucket
