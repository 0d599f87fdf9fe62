"""DeepSeek's MoE design, which other families share: dense layers first, a shared MLP, and biased routing."""

from typing import Any

from megarl.families.blocks import Block
from megarl.families.family import Family
from megarl.families.feed_forwards import Experts
from megarl.families.tensor_names import TensorNames, later_layers


class BiasedExperts(Family):
    engine_ties = False

    @property
    def dense_layers(self) -> int:
        return self.config.first_k_dense_replace

    def names(self) -> TensorNames:
        return TensorNames(untrained=later_layers(self.config.num_hidden_layers, self.get("num_mtp_layers")))

    def feed_forward(self, layer: int) -> Block:
        config = self.config
        if layer < self.dense_layers:
            return super().feed_forward(layer)
        return Experts(
            layer=layer,
            hidden=config.hidden_size,
            width=config.moe_intermediate_size,
            count=config.n_routed_experts,
            per_token=config.num_experts_per_tok,
            renormalize=bool(config.norm_topk_prob),
            sigmoid=True,
            groups=config.n_group,
            groups_per_token=config.topk_group,
            routed_scale=config.routed_scaling_factor,
            shared_width=config.moe_intermediate_size * config.n_shared_experts,
        )

    def refusals(self) -> list[str]:
        found = super().refusals() + self.only(scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1)
        if not self.config.n_shared_experts:
            found.append("n_shared_experts must be at least 1.")
        return found + expert_group_refusals(self.config)


def expert_group_refusals(config: Any) -> list[str]:
    groups = config.n_group or 0
    kept = config.topk_group or 0
    experts = config.n_routed_experts
    if not 0 < kept <= groups <= experts / 2 or experts % groups:
        return ["n_group must cut n_routed_experts into groups of 2 or more, of which topk_group are kept."]
    if kept * experts // groups < config.num_experts_per_tok:
        return ["the topk_group groups that are kept hold fewer experts than num_experts_per_tok."]
    return []
