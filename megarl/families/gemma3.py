"""Gemma 3: windows and rope by layer, a norm before and after each block, scaled embeddings, and square images."""

from dataclasses import replace
from typing import Any

import torch

from megarl.families.architecture import Architecture
from megarl.families.attention import Attention
from megarl.families.family import Family
from megarl.families.feed_forwards import Mlp
from megarl.families.tensor_names import Spelling, TensorNames
from megarl.families.vision import Vision


class Squares(Vision):
    """Every image is scaled to one square, and has as many tokens as any other."""

    modules = ("vision_tower", "multi_modal_projector")
    language_module = "language_model"
    engine_body = "language_model.model."
    engine_head = "language_model.lm_head.weight"
    is_bidirectional = True
    margin = "\n\n"

    @property
    def placeholder(self) -> int:
        return self.config.boi_token_id

    @property
    def patches_a_token(self) -> int:
        tower = self.config.vision_config
        return (tower.image_size // tower.patch_size) ** 2 // self.config.mm_tokens_per_image

    @property
    def depth(self) -> int:
        return self.config.vision_config.num_hidden_layers

    def processing(self, image_processor: Any, max_pixels: int) -> dict[str, Any]:
        """Returns no options, since the tower takes one size only."""
        return {}

    def tiny(self, text: dict[str, Any], tokenizer: Any, template: str) -> tuple[Any, Any]:
        import transformers

        marks = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
        tokenizer.add_tokens(list(marks.values()), special_tokens=True)
        tokenizer.add_tokens(["\n" * count for count in (2, 3, 4)])  # which vLLM looks up
        tokenizer._set_model_specific_special_tokens(marks)
        ids = {f"{name}_index": tokenizer.convert_tokens_to_ids(mark) for name, mark in marks.items()}
        tower = {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 8}
        pixels = transformers.Gemma3ImageProcessor(size={"height": 8, "width": 8})
        processor = transformers.Gemma3Processor(pixels, tokenizer, template.replace("IMAGE", marks["boi_token"]), 4)
        return self._tiny_config(text, tower, ids | {"mm_tokens_per_image": 4}), processor

    def features(self, model: Any, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        return model.get_image_features(inputs["pixel_values"]).pooler_output[0]

    def model_inputs(self, ids: torch.Tensor, pixels: Any) -> dict[str, torch.Tensor]:
        return {"input_ids": ids, "pixel_values": pixels["pixel_values"], "token_type_ids": (ids == self.token).int()}

    def adapt_engine(self, model: Any) -> None:
        """Lets vLLM's class take features, and keeps a window's limit inside an image, as Transformers does."""
        model.embed_multimodal = lambda image_embeds, **_: list(image_embeds)
        for module in model.modules():
            if module is model or hasattr(module, "mm_prefix_clamp_sliding_window"):
                module.mm_prefix_clamp_sliding_window = True


class Gemma3(Family):
    model_type = "gemma3_text"
    class_prefix = "Gemma3"
    other_types = ("gemma3",)
    activation = ("hidden_activation", "gelu_pytorch_tanh")
    layer_types = ("sliding_attention", "full_attention")
    vision = Squares

    def architecture(self) -> Architecture:
        scale = self.config.hidden_size**0.5
        return replace(super().architecture(), offset_norms=True, embedding_scale=scale, rounds_embedding_scale=True)

    def names(self) -> TensorNames:
        """Returns the release's names. Transformers leaves out `vision_model` for a model that it did not load."""
        if not self.has_tower:
            return TensorNames()
        short = Spelling(r"(model\.)?vision_tower\.embeddings\.", self._names_with_tower("vision_tower."))
        tower = "vision_tower.vision_model."
        return replace(self._names_with_tower(tower), saved_as=((f"model.{tower}", tower),), other_spelling=short)

    def _names_with_tower(self, tower: str) -> TensorNames:
        modules = (
            ("model.language_model.", "language_model.model."),
            ("lm_head.", "language_model.lm_head."),
            ("model.vision_tower.", tower),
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
