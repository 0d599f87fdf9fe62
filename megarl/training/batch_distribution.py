"""Pack sequences that are spread over the ranks, and bring each rank those that it trains on."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import cache

import numpy as np
import torch

from megarl.datum import Datum
from megarl.models.model_shard import ShardedModel
from megarl.runtime.ranks import RankGroup
from megarl.training.micro_batch import MicroBatch
from megarl.training.packing import pack
from megarl.training.routing_replay import expert_layers
from megarl.training.train_sequence import SequenceSize, TrainSequence


def distribute(
    data: Mapping[int, Datum],
    groups: Mapping[int, Hashable],
    model: ShardedModel,
    budget: int,
    ranks: RankGroup,
    *,
    replays_routing: bool,
    replicated: bool,
    whole_groups: bool,
    targets_only: bool,
) -> list[MicroBatch]:
    """Collective. Returns this rank's micro-batches. `Trainer.pack` explains the arguments."""
    grid = model.grid
    held: dict[int, TrainSequence] = {}
    sizes: list[SequenceSize] = []
    prompts: dict[bytes, np.ndarray] = {}  # so that a group's prompt is kept and sent once
    for index, datum in data.items():
        sequence = TrainSequence.of(index, datum)
        digest = sequence.prompt_digest(replays_routing)
        held[index] = replace(sequence, prompt=prompts.setdefault(digest, sequence.prompt))
        sizes.append(SequenceSize(index, groups.get(index), digest, len(sequence.prompt), sequence.length))
    if not replicated:
        by_index = {size.index: size for theirs in ranks.all_gather(sizes, after_io=False) for size in theirs}
        sizes = [by_index[index] for index in sorted(by_index)]
    packed = pack(sizes, budget, grid, model.arch, whole_groups)

    @cache
    def wanted_by(dp_rank: int, stage: int) -> list[TrainSequence]:
        layers = expert_layers(model, stage)
        indices = [size.index for batch in packed[dp_rank] for shared in batch for size in shared.sequences]
        return [held[index].for_stage(layers, is_first=stage == 0) for index in indices if index in held]

    if replicated:
        received = [wanted_by(grid.dp_rank(ranks.rank), grid.stage(ranks.rank))]
    else:
        received = ranks.all_to_all([wanted_by(grid.dp_rank(rank), grid.stage(rank)) for rank in range(ranks.size)])
    mine = {sequence.index: sequence for theirs in received for sequence in theirs}
    return [
        MicroBatch([[mine[size.index] for size in shared.sequences] for shared in batch], targets_only)
        for batch in packed[grid.dp_rank(ranks.rank)]
    ]


def redistribute(
    outputs: Mapping[int, torch.Tensor], batches: list[MicroBatch], model: ShardedModel, ranks: RankGroup
) -> dict[int, torch.Tensor]:
    """Collective. Moves a pass's outputs to the last stage's ranks that hold their sequences in other `batches`."""
    wanted = tuple(sequence.index for batch in batches for sequence in batch.sequences if model.is_last_stage)

    @cache
    def part(indices: tuple[int, ...]) -> dict[int, np.ndarray]:
        return {index: outputs[index].numpy() for index in indices if model.reports and index in outputs}

    received = ranks.all_to_all([part(indices) for indices in ranks.all_gather(wanted, after_io=False)])
    return {index: torch.from_numpy(values) for theirs in received for index, values in theirs.items()}
