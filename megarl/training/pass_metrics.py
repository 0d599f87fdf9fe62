"""How many tokens went through a model, and how much of its passes was padding or waiting."""

import statistics

import torch

from megarl.models.model_shard import ShardedModel
from megarl.runtime.ranks import RankGroup
from megarl.training.micro_batch import MicroBatch


def pass_metrics(model: ShardedModel, passes: list[list[MicroBatch]], ranks: RankGroup) -> dict[str, float]:
    """Collective. `passes` holds this rank's micro-batches of each update."""

    def over_ranks(count: float) -> float:
        return ranks.all_reduce(torch.tensor(count if model.reports else 0, dtype=torch.float64)).item()

    lengths = [[batch.padded_tokens(model) for batch in batches] for batches in passes]
    tokens = over_ranks(sum(len(batch.ids) for batches in passes for batch in batches if batch.sequences))
    padded = over_ranks(sum(map(sum, lengths)))
    return {
        "tokens/trained": int(tokens),
        "pipeline/padding_share": 1 - tokens / max(1, padded),
        "pipeline/idle_share": over_ranks(statistics.fmean(idle_share(model, one) for one in lengths)) / model.grid.dp,
    }


def idle_share(model: ShardedModel, lengths: list[int]) -> float:
    """Returns the share of a pass that a stage waits for others, computed for stages and tokens of equal cost.

    The pipeline fills and drains at the pace of its longest micro-batch.
    """
    waiting = (model.grid.pp - 1) * max(lengths)
    return waiting / (sum(lengths) * model.grid.virtual_stages + waiting)
