"""Who sends which box to whom in a weight sync. Plain data, computed once, with no weights needed."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from megarl.config.process_grid import ProcessGrid
from megarl.families.architecture import Architecture
from megarl.weights.layouts import Box, Layout, Piece, engine_layout, trainer_layout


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
    replica = grid.replica(rank)
    owners_by_box: dict[str, dict[Box, dict[int, Piece]]] = defaultdict(lambda: defaultdict(dict))
    for peer in replica:
        for piece in trainer_layout(arch, grid, peer).pieces:
            owners_by_box[piece.box.key][piece.box][peer] = piece

    @cache
    def target(tp_rank: int) -> Layout:
        return engine_layout(arch, grid.rollout_tp, tp_rank)

    pairs: dict[tuple[int, int], list[Transfer]] = defaultdict(list)
    for receiver in replica:
        for piece in target(receiver % grid.rollout_tp).pieces:
            covered = 0
            for box, owners in owners_by_box[piece.box.key].items():  # two ranks' boxes are equal or disjoint
                if overlap := box.overlap(piece.box):
                    sender = _nearest(grid, owners, receiver)
                    pairs[sender, receiver].append(Transfer(overlap, owners[sender], piece))
                    covered += overlap.size
            if covered != piece.box.size:
                raise RuntimeError(f"no rank holds all of {piece.box}, which the engine on rank {receiver} needs")

    local = pairs.pop((rank, rank), [])
    remote = [pair for pair in pairs if pair[0] != pair[1]]

    def buckets(sender: int, receiver: int) -> Buckets:
        # Both ends share their bucket among their peers, by weight, so the busiest link sets the round count.
        share = sizes[sender, receiver] / max(sent[sender], received[receiver])
        return list(_buckets(pairs[sender, receiver], int(bucket_elements * share)))

    sizes = {pair: sum(transfer.box.size for transfer in pairs[pair]) for pair in remote}
    sent = {peer: sum(size for pair, size in sizes.items() if pair[0] == peer) for peer in replica}
    received = {peer: sum(size for pair, size in sizes.items() if pair[1] == peer) for peer in replica}
    return Plan(
        target(rank % grid.rollout_tp),
        local,
        {receiver: buckets(sender, receiver) for sender, receiver in sorted(remote) if sender == rank},
        {sender: buckets(sender, receiver) for sender, receiver in sorted(remote) if receiver == rank},
    )


def _nearest(grid: ProcessGrid, owners: dict[int, Piece], receiver: int) -> int:
    """The receiver itself if it can, then a rank in its position on another stage, which spreads the load."""
    if len(owners) == 1:
        return next(iter(owners))
    place = grid.stage_size
    return min(owners, key=lambda peer: (abs(peer % place - receiver % place), abs(peer - receiver)))


def _buckets(transfers: list[Transfer], limit: int) -> Iterator[list[Transfer]]:
    """Cut between rows. A bucket always takes one row, even if that is above the limit."""
    bucket: list[Transfer] = []
    room = limit
    for transfer in transfers:
        rest = transfer.box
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
