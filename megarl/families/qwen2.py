"""Qwen2 and Qwen2.5: a bias on queries, keys and values."""

from dataclasses import replace

from megarl.families.attention import Attention
from megarl.families.family import Family


class Qwen2(Family):
    model_type = "qwen2"
    class_prefix = "Qwen2"

    def attention(self, layer: int) -> Attention:
        return replace(super().attention(layer), qkv_bias=True)
