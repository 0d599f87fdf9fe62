"""How evenly the routers spread the tokens, and how often they would choose otherwise than the engine."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from megarl.families.feed_forwards import Experts
from megarl.models.model_shard import ShardedModel
from megarl.runtime import device
from megarl.runtime.ranks import RankGroup


@contextmanager
def expert_load(model: ShardedModel, ranks: RankGroup) -> Iterator[dict[str, float]]:
    """Collective. On leaving, the yielded metrics are filled in."""
    metrics: dict[str, float] = {}
    counts = torch.zeros(len(model.arch.blocks), model.arch.experts, device=device.current())

    def count(router: Any, _: Any, output: tuple[torch.Tensor, torch.Tensor]) -> None:
        counts[router.layer_number - 1] += output[1].sum(0)

    hooks = [router.register_forward_hook(count) for router in model.routers()]
    tallies = torch.zeros(len(model.arch.blocks), 2, dtype=torch.long, device=device.current())
    for router in model.routers():
        router.tally = tallies[router.layer_number - 1]
    yield metrics
    for router in model.routers():
        router.tally = None
    for hook in hooks:
        hook.remove()
    if model.arch.experts:
        routed = [index for index, block in enumerate(model.arch.blocks) if isinstance(block, Experts)]
        load = ranks.all_reduce(counts.cpu())[routed]
        metrics["moe/max_load"] = (load.amax(1) / load.mean(1)).max().item()
        metrics["moe/idle_experts"] = (load == 0).float().mean().item()
        differing, compared = ranks.all_reduce(tallies.cpu())[routed].unbind(1)
        if compared.all():  # by layer, since one that is recomputed counts twice
            metrics["moe/routing_mismatch"] = (differing / compared).mean().item()
