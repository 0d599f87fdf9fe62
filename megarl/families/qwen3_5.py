"""Qwen3.5 and its successors, dense and with experts: Gated DeltaNet layers between layers of gated attention."""

from dataclasses import replace
from typing import Any, ClassVar

from megarl.families.architecture import Architecture
from megarl.families.attention import DeltaNet
from megarl.families.blocks import Block
from megarl.families.family import Family
from megarl.families.feed_forwards import Experts
from megarl.families.qwen_vl import Patches, image_rope, interleaved_axes
from megarl.families.tensor_names import TensorNames
from megarl.families.vision import Vision


class Qwen35(Family):
    model_type = "qwen3_5_text"
    class_prefix = "Qwen3_5"
    other_types: ClassVar[tuple[str, ...]] = ("qwen3_5",)
    layer_types = ("linear_attention", "full_attention")
    partial_rope = True
    reads_norm_topk_prob: ClassVar = False  # or Transformers always renormalises
    vision: ClassVar[type[Vision] | None] = Patches

    def architecture(self) -> Architecture:
        state = ("mamba_ssm_dtype", "float32")  # as in the trainer. Without this field vLLM would round it every token
        return replace(super().architecture(), offset_norms=True, engine_config=(state,))

    def names(self) -> TensorNames:
        untrained = r"mtp\.|model\.visual\."
        if self.has_tower:
            return TensorNames("model.language_model.", untrained=untrained, keeps_stacks=True)
        return TensorNames(saved_as=(("model.language_model.", "model."),), untrained=untrained, keeps_stacks=True)

    def image_rope(self) -> dict[str, Any]:
        return image_rope(self.config, [11, 11, 10], interleaved=True)

    def rope_axes(self, count: int) -> tuple[int, ...]:
        return interleaved_axes(self.image_rope()["mrope_section"], count)

    def mixer(self, layer: int) -> Block:
        config = self.config
        if config.layer_types[layer] == "full_attention":
            return replace(self.attention(layer), qk_norm=True, gated=True)
        return DeltaNet(
            layer=layer,
            hidden=config.hidden_size,
            key_heads=config.linear_num_key_heads,
            value_heads=config.linear_num_value_heads,
            key_size=config.linear_key_head_dim,
            value_size=config.linear_value_head_dim,
            taps=config.linear_conv_kernel_dim,
        )

    def refusals(self) -> list[str]:
        """Adds the fields that vLLM follows and Transformers ignores."""
        config = self.config
        found = super().refusals() + self.only(
            attn_output_gate=True, qkv_bias=False, layer_scale=False, linear_allow_neg_eigval=False
        )
        if not self.reads_norm_topk_prob:
            found += self.only(norm_topk_prob=True)
        if self.get("output_gate_type") != "swish":
            found += self.only(output_gate_type="silu")
        if "full_attention" not in config.layer_types:
            found.append("layer_types needs at least one full_attention layer.")
        if config.linear_num_value_heads % config.linear_num_key_heads:
            found.append("linear_num_key_heads must divide linear_num_value_heads.")
        return found


class Qwen35Moe(Qwen35):
    model_type = "qwen3_5_moe_text"
    class_prefix = "Qwen3_5Moe"
    other_types: ClassVar[tuple[str, ...]] = ("qwen3_5_moe",)

    def feed_forward(self, layer: int) -> Experts:
        config = self.config
        return Experts(
            layer=layer,
            hidden=config.hidden_size,
            width=config.moe_intermediate_size,
            count=config.num_experts,
            per_token=config.num_experts_per_tok,
            shared_width=config.shared_expert_intermediate_size,
            shared_module="shared_expert",
            shared_gate=True,
        )
