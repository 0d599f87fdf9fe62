"""SmolVLM and Idefics3: a Llama that reads each image as square tiles."""

import math
from typing import Any

import torch

from megarl.families.llama import Llama
from megarl.families.tensor_names import TensorNames
from megarl.families.vision import Vision


class Tiles(Vision):
    modules = ("vision_model", "connector")
    language_module = "text_model"
    engine_body = "model.text_model."
    engine_head = "lm_head.weight"

    @property
    def patches_a_token(self) -> int:
        return self.config.scale_factor**2

    @property
    def depth(self) -> int:
        return self.config.vision_config.num_hidden_layers

    def processing(self, image_processor: Any, max_pixels: int) -> dict[str, Any]:
        """The processor scales every image, up or down, to whole tiles, of which there is at least one."""
        tile = image_processor.max_image_size["longest_edge"]
        edge = min(image_processor.size["longest_edge"], max(1, math.isqrt(max_pixels) // tile) * tile)
        return {"size": {"longest_edge": edge}}

    def tiny(self, text: dict[str, Any], tokenizer: Any, template: str) -> tuple[Any, Any]:
        import transformers

        marks = ["<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>"]
        marks += [f"<row_{row}_col_{col}>" for row in (1, 2) for col in (1, 2)]
        tokenizer.add_tokens(marks, special_tokens=True)
        tower = {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 8}
        ids = {"image_token_id": tokenizer.convert_tokens_to_ids("<image>"), "pad_token_id": 0}
        pixels = transformers.Idefics3ImageProcessor(size={"longest_edge": 16}, max_image_size={"longest_edge": 8})
        processor = transformers.Idefics3Processor(pixels, tokenizer, 4, template.replace("IMAGE", "<image>"))
        return self._tiny_config(text, tower, ids), processor

    def features(self, model: Any, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        return model.get_image_features(inputs["pixel_values"], inputs.get("pixel_attention_mask")).pooler_output[0]


class Idefics3(Llama):
    model_type = "idefics3"
    vision = Tiles

    def names(self) -> TensorNames:
        return TensorNames("model.text_model.", untrained=r"model\.(vision_model|connector)\.")

    def refusals(self) -> list[str]:
        return super().refusals() + self.only(model_type="llama")
