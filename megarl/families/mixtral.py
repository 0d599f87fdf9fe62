"""Mixtral: Mistral with experts."""

from megarl.families.family import Family
from megarl.families.feed_forwards import Experts
from megarl.families.tensor_names import TensorNames


class Mixtral(Family):
    model_type = "mixtral"
    class_prefix = "Mixtral"

    def names(self) -> TensorNames:
        return TensorNames(module_parts=((".mlp.", ".block_sparse_moe."),))

    def feed_forward(self, layer: int) -> Experts:
        return Experts(
            layer=layer,
            hidden=self.config.hidden_size,
            width=self.config.intermediate_size,
            count=self.config.num_local_experts,
            per_token=self.config.num_experts_per_tok,
            module="block_sparse_moe",
            projections=("w1", "w3", "w2"),
        )
