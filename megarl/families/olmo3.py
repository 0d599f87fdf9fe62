"""Olmo 3: a norm after each block and none before it, norms over all heads, and windows and rope by layer."""

from dataclasses import replace

from megarl.families.attention import Attention
from megarl.families.family import Family
from megarl.families.feed_forwards import Mlp


class Olmo3(Family):
    model_type = "olmo3"
    class_prefix = "Olmo3"
    layer_types = ("sliding_attention", "full_attention")

    def rope_type(self, layer: int) -> str:
        return self.config.layer_types[layer]

    def attention(self, layer: int) -> Attention:
        plain = super().attention(layer)
        return replace(
            plain,
            all_heads_norm="whole",
            engine_repeats_kv_heads=False,
            input_norm="",
            output_norm="post_attention_layernorm",
        )

    def feed_forward(self, layer: int) -> Mlp:
        return Mlp(
            layer=layer,
            hidden=self.config.hidden_size,
            width=self.config.intermediate_size,
            input_norm="",
            output_norm="post_feedforward_layernorm",
        )
