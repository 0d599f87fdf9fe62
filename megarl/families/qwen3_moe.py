"""Qwen3 with experts."""

from megarl.families.family import Family
from megarl.families.feed_forwards import Experts
from megarl.families.qwen3 import Qwen3


class Qwen3Moe(Qwen3):
    model_type = "qwen3_moe"
    class_prefix = "Qwen3Moe"

    @property
    def renormalizes(self) -> bool:
        return self.config.norm_topk_prob

    def feed_forward(self, layer: int) -> Experts:
        return Experts(
            layer=layer,
            hidden=self.config.hidden_size,
            width=self.config.moe_intermediate_size,
            count=self.config.num_experts,
            per_token=self.config.num_experts_per_tok,
            renormalize=self.renormalizes,
        )

    def refusals(self) -> list[str]:
        return super().refusals() + dense_layer_refusals(self)


def dense_layer_refusals(family: Family) -> list[str]:
    if family.get("mlp_only_layers") or family.get("decoder_sparse_step") not in (None, 1):
        return ["dense layers among expert layers (mlp_only_layers, decoder_sparse_step) are not supported."]
    return []
