"""DeepSeek-V3, R1, Moonlight and Kimi-K2: biased experts and latent attention."""

from dataclasses import replace
from typing import ClassVar

from megarl.families.architecture import Architecture
from megarl.families.attention import LatentAttention
from megarl.families.deepseek_style_moe import BiasedExperts
from megarl.families.rope import Rope


class DeepseekV3(BiasedExperts):
    model_type = "deepseek_v3"
    class_prefix = "DeepseekV3"
    other_types: ClassVar[tuple[str, ...]] = ("kimi_k2",)

    def architecture(self) -> Architecture:
        return replace(super().architecture(), engine_config=(("scoring_func", "sigmoid"), ("topk_method", "noaux_tc")))

    def mixer(self, layer: int) -> LatentAttention:
        from transformers.modeling_rope_utils import yarn_apply_mscale

        config = self.config
        return LatentAttention(
            layer=layer,
            hidden=config.hidden_size,
            heads=config.num_attention_heads,
            query_rank=config.q_lora_rank,
            latent=config.kv_lora_rank,
            plain_size=config.qk_nope_head_dim,
            value_size=config.v_head_dim,
            rope=Rope.of(config, config.qk_rope_head_dim),
            scale=yarn_apply_mscale(
                config.rope_parameters, (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5
            ),
            latent_eps=1e-6,  # whatever rms_norm_eps is, in Transformers as in DeepSeek's own code
        )

    def refusals(self) -> list[str]:
        """Adds the fields that vLLM would compute differently from Transformers."""
        config = self.config
        rope = self.config.rope_parameters
        found = super().refusals() + self.only(
            rope_interleave=True, num_key_value_heads=config.num_attention_heads, head_dim=config.qk_rope_head_dim
        )
        if rope["rope_type"] in ("linear", "llama3"):
            found.append(
                f"rope type {rope['rope_type']} is not supported with latent attention, only default and yarn."
            )
        scales = rope.get("mscale", 1), rope.get("mscale_all_dim", 0)
        if rope.get("attention_factor") or not (all(scales) or scales == (1, 0)):
            found.append("YaRN needs both mscale and mscale_all_dim or neither, and no attention_factor.")
        return found
