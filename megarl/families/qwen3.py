"""Qwen3: a norm on each head's queries and keys."""

from dataclasses import replace

from megarl.families.attention import Attention
from megarl.families.family import Family


class Qwen3(Family):
    model_type = "qwen3"
    class_prefix = "Qwen3"

    def attention(self, layer: int) -> Attention:
        return replace(super().attention(layer), qk_norm=True)
