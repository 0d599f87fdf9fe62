"""Megatron's router, with the choice of experts made here: within groups, or as the engine made it."""

from typing import Any, NamedTuple

import torch
from megatron.core.transformer.moe.router import TopKRouter

from megarl.families.feed_forwards import Experts


class Routes(NamedTuple):
    """The engine's experts for a rank's tokens. They are passed with the micro-batch, as recompute needs."""

    by_layer: dict[int, torch.Tensor]  # [tokens, experts a token]; -1 where they are not known
    replay: bool


class Router(TopKRouter):
    block: Experts
    tally: torch.Tensor | None = None  # if set: tokens whose experts differ from the engine's, and tokens compared

    def gating(self, input: torch.Tensor) -> torch.Tensor:
        """Returns the logits. The weight may be float32, and Transformer Engine's product takes one type for both."""
        return super().gating(input.to(self.weight.dtype))

    def routing(
        self, logits: torch.Tensor, padding_mask: Any = None, input_ids: Any = None, packed_seq_params: Any = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        self.router_replay = _Choice(self, packed_seq_params.routes)
        try:
            weights, is_routed = super().routing(logits, padding_mask, input_ids, packed_seq_params)
        finally:
            self.router_replay = None  # type: ignore[assignment]
        if self.block.sigmoid and not self.block.renormalize:  # Megatron always does
            weights = weights * (logits.view_as(weights).sigmoid() * is_routed).sum(1, keepdim=True)
        return weights, is_routed


class _Choice(NamedTuple):
    """Stands in for Megatron's replay object, which its router asks for the top experts."""

    router: Router
    routes: Routes | None

    def get_replay_topk(self, scores: torch.Tensor, count: int, *_: Any) -> Any:
        block = self.router.block
        # Always sorted. Megatron sorts only in a pass with gradients, whose softmax would then round differently.
        values, experts = _within_best_groups(scores, block).topk(count)
        if self.routes is None:
            return values, experts
        engines = self.routes.by_layer[block.layer].long()
        known = engines[:, 0] >= 0
        if self.router.tally is not None:
            differs = (engines.sort(1).values != experts.sort(1).values).any(1)
            self.router.tally += torch.stack([(differs & known).sum(), known.sum()])
        if not self.routes.replay:
            return values, experts
        experts = torch.where(known[:, None], engines, experts)
        return scores.gather(1, experts), experts


def _within_best_groups(scores: torch.Tensor, block: Experts) -> torch.Tensor:
    """Masks the scores of experts outside each token's best groups.

    A group counts by its best two experts. Megatron's own rule agrees with that for some sizes only.
    """
    if block.groups_per_token == block.groups:
        return scores
    grouped = scores.unflatten(1, (block.groups, -1))
    worth = grouped.topk(2).values.sum(-1)
    dropped = torch.ones_like(worth, dtype=torch.bool).scatter_(1, worth.topk(block.groups_per_token).indices, False)
    return grouped.masked_fill(dropped[..., None], -torch.inf).flatten(1)
