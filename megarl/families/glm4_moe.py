"""GLM-4.5: biased experts, and rope on part of each head."""

from dataclasses import replace

from megarl.families.attention import Attention
from megarl.families.deepseek_style_moe import BiasedExperts


class Glm4Moe(BiasedExperts):
    model_type = "glm4_moe"
    class_prefix = "Glm4Moe"
    partial_rope = True

    def attention(self, layer: int) -> Attention:
        plain = super().attention(layer)
        return replace(plain, qkv_bias=self.config.attention_bias, qk_norm=self.config.use_qk_norm, window=None)
