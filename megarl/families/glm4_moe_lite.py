"""GLM-4.7-Flash: DeepSeek-V3's blocks, with a list that says which layers have experts."""

from dataclasses import replace
from itertools import takewhile

from megarl.families.architecture import Architecture
from megarl.families.blocks import Block
from megarl.families.deepseek_v3 import DeepseekV3
from megarl.families.feed_forwards import Experts


class Glm4MoeLite(DeepseekV3):
    model_type = "glm4_moe_lite"
    class_prefix = "Glm4MoeLite"
    other_types = ()

    @property
    def dense_layers(self) -> int:
        return len(list(takewhile(lambda kind: kind != "sparse", self.config.mlp_layer_types)))

    def architecture(self) -> Architecture:
        return replace(super().architecture(), engine_config=(("first_k_dense_replace", self.dense_layers),))

    def feed_forward(self, layer: int) -> Block:
        block = super().feed_forward(layer)
        return replace(block, router_keeps_float32=True) if isinstance(block, Experts) else block

    def refusals(self) -> list[str]:
        """Adds the cases where Transformers, which reads the list, and vLLM, which reads a number, would differ."""
        found = super().refusals()
        if set(self.config.mlp_layer_types[self.dense_layers :]) != {"sparse"}:
            found.append("mlp_layer_types must have all dense layers first, and at least one sparse layer.")
        elif self.get("first_k_dense_replace") not in (None, self.dense_layers):
            found.append(f"first_k_dense_replace must be {self.dense_layers}, the dense layers of mlp_layer_types.")
        return found
