"""Gemma 3's language model: windows and rope by layer, a norm before and after each block, and scaled embeddings."""

from dataclasses import replace

from megarl.families.architecture import Architecture
from megarl.families.attention import Attention
from megarl.families.family import Family
from megarl.families.feed_forwards import Mlp
from megarl.families.tensor_names import TensorNames


class Gemma3(Family):
    model_type = "gemma3_text"
    class_prefix = "Gemma3"
    other_types = ("gemma3",)
    activation = ("hidden_activation", "gelu_pytorch_tanh")
    layer_types = ("sliding_attention", "full_attention")

    def architecture(self) -> Architecture:
        scale = self.config.hidden_size**0.5
        return replace(super().architecture(), offset_norms=True, embedding_scale=scale, rounds_embedding_scale=True)

    def names(self) -> TensorNames:
        if not self.has_tower:
            return TensorNames()
        modules = (
            ("model.language_model.", "language_model.model."),
            ("lm_head.", "language_model.lm_head."),
            ("model.vision_tower.", "vision_tower."),
            ("model.multi_modal_projector.", "multi_modal_projector."),
        )
        untrained = r"vision_tower\.|multi_modal_projector\."
        return TensorNames("language_model.model.", "language_model.lm_head.weight", modules, untrained=untrained)

    def rope_type(self, layer: int) -> str:
        return self.config.layer_types[layer]

    def attention(self, layer: int) -> Attention:
        scale = self.config.query_pre_attn_scalar**-0.5
        return replace(super().attention(layer), qk_norm=True, scale=scale, output_norm="post_attention_layernorm")

    def feed_forward(self, layer: int) -> Mlp:
        return Mlp(
            layer=layer,
            hidden=self.config.hidden_size,
            width=self.config.intermediate_size,
            activation="gelu_tanh",
            input_norm="pre_feedforward_layernorm",
            output_norm="post_feedforward_layernorm",
        )

    def refusals(self) -> list[str]:
        fixed = self.only(final_logit_softcapping=None, attn_logit_softcapping=None, use_bidirectional_attention=False)
        return super().refusals() + fixed
