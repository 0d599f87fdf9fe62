"""Micro-batches as tensors, and the exchange that brings each rank the responses that it trains on."""

from collections.abc import Callable
from itertools import accumulate

import torch
import torch.distributed as dist

from megarl.models import context
from megarl.models.packed_attention import Segments
from megarl.models.sharded import ShardedModel
from megarl.runtime import device, world
from megarl.samples import EVERY_RANK, Sample, Tokens
from megarl.training import image_inputs, routes
from megarl.training.packing import Bundle, pack

PADDING_RUN = 128


class MicroBatch:
    """Each prompt once, followed by its responses. A response's last token is predicted but never fed in.

    `columns` holds a host tensor [response tokens] for each quantity, on the last stage only.
    """

    def __init__(self, bundles: list[Bundle]) -> None:
        self.bundles = bundles
        self.samples = [sample for bundle in bundles for sample in bundle.samples]
        self.lengths = [sample.length for sample in self.samples]
        self.columns: dict[str, torch.Tensor] = {}
        self.query_lengths: list[int] = []
        self.key_lengths: list[int] = []
        self.prompts: list[int | None] = []  # for each segment, the one that it continues
        self._scored_runs: list[tuple[int, int]] = []
        ids, positions, key_rows, nothing, at = [], [], [], torch.zeros(0, dtype=torch.long), 0

        def add(tokens: torch.Tensor, before: torch.Tensor, continues: int | None = None) -> torch.Tensor:
            nonlocal at
            rows, at = torch.arange(at, at + len(tokens)), at + len(tokens)
            if len(tokens):
                ids.append(tokens)
                positions.append(torch.arange(len(before), len(before) + len(tokens)))
                key_rows.extend([before, rows])
                self.prompts.append(continues)
                self.query_lengths.append(len(tokens))
                self.key_lengths.append(len(before) + len(tokens))
            return rows

        for bundle in bundles:
            prompt = add(torch.tensor(bundle.samples[0].prompt.ids), nothing)
            prompts_last, segment = (at - 1, at), len(self.prompts) - 1
            for sample in bundle.samples:
                self._scored_runs += [prompts_last, (at, at + sample.length - 1)]
                add(sample.tokens.ids[:-1], prompt, segment)
        if not bundles:  # a rank with nothing to do still takes part in every collective
            add(torch.zeros(1, dtype=torch.long), nothing)
        self.ids, self.positions, self.key_rows = torch.cat(ids), torch.cat(positions), torch.cat(key_rows)
        # The row that predicts each response token.
        self.scored_rows = torch.cat([nothing, *(torch.arange(*run) for run in self._scored_runs)])
        self.targets = torch.cat([nothing, *(sample.tokens.ids for sample in self.samples)])

    def set_column(self, name: str, of_sample: Callable[[Sample], torch.Tensor | float]) -> None:
        parts = [torch.as_tensor(of_sample(s), dtype=torch.float32).expand(s.length) for s in self.samples]
        self.columns[name] = torch.cat([torch.zeros(0), *parts])

    def scored_in(self, run: slice) -> torch.Tensor:
        """Which response tokens are predicted from these rows."""
        places, at = [torch.zeros(0, dtype=torch.long)], 0
        for first, stop in self._scored_runs:
            low, high = max(first, run.start), min(stop, run.stop)
            if low < high:
                places.append(torch.arange(at + low - first, at + high - first))
            at += stop - first
        return torch.cat(places)

    def on_device(self) -> dict[str, torch.Tensor]:
        floats = {name: column for name, column in self.columns.items() if column.is_floating_point()}
        others = {name: device.upload(self.columns[name]) for name in self.columns.keys() - floats.keys()}
        return dict(zip(floats, device.upload(torch.stack(list(floats.values()))), strict=True)) | others

    def by_sample(self, name: str) -> dict[Sample, torch.Tensor]:
        return dict(zip(self.samples, self.columns[name].split(self.lengths) if self.samples else (), strict=True))

    def segments(self, model: ShardedModel, padded: int) -> Segments:
        """Padding attends to itself in short runs. That costs less than cutting it off in every layer."""

        def starts(lengths: list[int]) -> torch.Tensor:
            return device.upload(torch.tensor([0, *accumulate(lengths)], dtype=torch.int32))

        padding, mine = torch.arange(len(self.ids), padded), context.own_run(padded)
        runs = [len(run) for run in padding.split(PADDING_RUN) if len(run)]
        query_lengths, key_lengths = self.query_lengths + runs, self.key_lengths + runs
        positions = image_inputs.positions(self.bundles) if model.arch.vision else None
        positions = self.positions if positions is None else positions
        positions = torch.cat([positions, positions.new_zeros(len(padding), *positions.shape[1:])])
        return Segments(
            qkv_format="thd",
            cu_seqlens_q=starts(query_lengths),
            cu_seqlens_kv=starts(key_lengths),
            max_seqlen_q=max(query_lengths),
            max_seqlen_kv=max(key_lengths),
            query_lengths=query_lengths,
            key_lengths=key_lengths,
            prompts=self.prompts + [None] * len(runs),
            key_rows=device.upload(torch.cat([self.key_rows, padding])),
            rotations=model.rotations(device.upload(positions[mine])),
        )


def distribute(
    parts: list[list[Sample]], model: ShardedModel, budget: int, with_images: bool = False, with_routes: bool = False
) -> list[list[MicroBatch]]:
    """Collective. For each part, this rank's micro-batches."""
    grid = model.grid
    packed = [pack(part, budget, grid, model.arch) for part in parts]
    shares = [
        [sample for part in packed for contents in part[dp_rank] for bundle in contents for sample in bundle.samples]
        for dp_rank in range(grid.dp)
    ]
    if any(sample.owner != EVERY_RANK for share in shares for sample in share):
        needed = [shares[grid.dp_rank(rank)] for rank in range(grid.size)]
        _deliver(needed)
        if with_images and model.arch.vision:
            image_inputs.deliver(needed, model)
        if with_routes:
            routes.deliver(needed, model)
    return [[MicroBatch(contents) for contents in part[grid.dp_rank(model.rank)]] for part in packed]


def _deliver(needed: list[list[Sample]]) -> None:
    """Each owner sends each rank what it needs and nothing else."""
    me, ranks = world.rank(), range(world.size())
    outgoing = [[sample for sample in needed[rank] if sample.owner == me] for rank in ranks]
    incoming = sorted(needed[me], key=lambda sample: sample.owner)
    counts = [0 for _ in ranks]
    for sample in incoming:
        counts[sample.owner] += sample.length
    nothing = Tokens.given([]).to_rows()
    rows = torch.cat([nothing, *(sample.tokens.to_rows() for samples in outgoing for sample in samples)])
    received = nothing.new_empty(sum(counts), nothing.shape[1])
    sent = [sum(sample.length for sample in samples) for samples in outgoing]
    dist.all_to_all_single(received, rows, counts, sent, group=world.host_group())
    for sample, its_rows in zip(incoming, received.split([sample.length for sample in incoming]), strict=False):
        sample.held = Tokens.from_rows(its_rows)
