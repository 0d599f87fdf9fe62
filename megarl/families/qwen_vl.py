"""Qwen2.5-VL and Qwen3-VL, and the tower of Qwen3.5: images of any shape, whose rope has a row and a column."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch

from megarl.families.qwen2 import Qwen2
from megarl.families.qwen3 import Qwen3
from megarl.families.tensor_names import TensorNames
from megarl.families.vision import Vision


class Patches(Vision):
    modules = ("visual",)
    language_module = "language_model"
    engine_body = "language_model.model."
    engine_head = "language_model.lm_head.weight"

    @property
    def merge(self) -> int:
        return self.config.vision_config.spatial_merge_size

    @property
    def patches_a_token(self) -> int:
        return self.merge**2

    @property
    def depth(self) -> int:
        return self.config.vision_config.depth

    def processing(self, image_processor: Any, max_pixels: int) -> dict[str, Any]:
        """Returns the processor's options for --max-pixels. The two edges are areas, despite their names."""
        size = image_processor.size
        return {"size": {name: min(size[name], max_pixels) for name in ("shortest_edge", "longest_edge")}}

    def tiny(self, text: dict[str, Any], tokenizer: Any, template: str) -> tuple[Any, Any]:
        import transformers

        tokens = {
            "vision_start": "vision_start",
            "image": "image_pad",
            "vision_end": "vision_end",
            "video": "video_pad",
        }
        marks = [f"<|{token}|>" for token in tokens.values()]
        tokenizer.add_tokens(marks, special_tokens=True)
        ids = {f"{name}_token_id": tokenizer.convert_tokens_to_ids(f"<|{token}|>") for name, token in tokens.items()}
        tower = {"depth": 2, "num_heads": 2, "out_hidden_size": text["hidden_size"], "num_position_embeddings": 16}
        tower |= {"window_size": 8, "fullatt_block_indexes": [1]} if self.has_windows else {}
        tower["deepstack_visual_indexes"] = [0] if self.later_layers else []
        sizes: dict[str, Any] = {"size": {"shortest_edge": 16, "longest_edge": 320}, "patch_size": 2}
        video = transformers.Qwen2VLVideoProcessor if self.has_windows else transformers.Qwen3VLVideoProcessor
        kind = transformers.Qwen2_5_VLProcessor if self.has_windows else transformers.Qwen3VLProcessor
        template = template.replace("IMAGE", "".join(marks[:3]))
        processor = kind(transformers.Qwen2VLImageProcessor(**sizes), tokenizer, video(**sizes), chat_template=template)
        return self._tiny_config(text, tower, ids), processor

    @property
    def has_windows(self) -> bool:
        """Whether the tower attends within windows, as Qwen2.5-VL's does."""
        return hasattr(self.config.vision_config, "window_size")

    def grid(self, inputs: Any) -> tuple[int, int]:
        _, rows, cols = inputs["image_grid_thw"][0].tolist()
        return rows // self.merge, cols // self.merge

    def features(self, model: Any, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        output = model.get_image_features(inputs["pixel_values"], inputs["image_grid_thw"])
        later = output.deepstack_features if self.later_layers else []
        return torch.cat([output.pooler_output[0], *(level[0] for level in later)], 1)

    def model_inputs(self, ids: torch.Tensor, pixels: Any) -> dict[str, torch.Tensor]:
        return super().model_inputs(ids, pixels) | {"mm_token_type_ids": (ids == self.token).int()}

    def engine_fields(self, features: torch.Tensor, grid: tuple[int, int] | None) -> dict[str, torch.Tensor]:
        assert grid
        return {"image_embeds": features, "image_grid_thw": torch.tensor([1, *(side * self.merge for side in grid)])}


class DeepPatches(Patches):
    engine_scratch = "deepstack_input_embeds"

    @property
    def later_layers(self) -> int:
        return len(self.config.vision_config.deepstack_visual_indexes)

    @contextmanager
    def building_engine(self) -> Iterator[None]:
        """Without a tower of its own, vLLM would take it that there are no later features either."""
        module: Any = import_module(f"vllm.model_executor.models.{self.config.model_type}")
        real = module.StageMissingLayer
        module.StageMissingLayer = type("Never", (), {})
        try:
            yield
        finally:
            module.StageMissingLayer = real


def image_rope(config: Any, default_sections: list[int], interleaved: bool) -> dict[str, Any]:
    sections = config.rope_parameters.get("mrope_section", default_sections)
    return {"mrope_section": sections, "mrope_interleaved": interleaved}


def interleaved_axes(sections: list[int], count: int) -> tuple[int, ...]:
    """Time, row and column take turns over the frequencies, until the last two have had their share."""
    return tuple(at % 3 if at < 3 * sections[at % 3] else 0 for at in range(count))


class Qwen25Vl(Qwen2):
    model_type = "qwen2_5_vl"
    text_type = "qwen2"
    vision = Patches
    reads_head_size = False

    def names(self) -> TensorNames:
        return TensorNames(
            modules=(("model.visual.", "visual."), ("model.language_model.", "model.")), untrained=r"visual\."
        )

    def image_rope(self) -> dict[str, Any]:
        return image_rope(self.config, [16, 24, 24], interleaved=False)

    def rope_axes(self, count: int) -> tuple[int, ...]:
        sections = self.image_rope()["mrope_section"]
        return tuple(axis % 3 for axis, size in enumerate(sections) for _ in range(size))


class Qwen3Vl(Qwen3):
    model_type = "qwen3_vl"
    text_type = "qwen3"
    vision = DeepPatches

    def names(self) -> TensorNames:
        return TensorNames("model.language_model.", untrained=r"model\.visual\.")

    def image_rope(self) -> dict[str, Any]:
        return image_rope(self.config, [24, 20, 20], interleaved=True)

    def rope_axes(self, count: int) -> tuple[int, ...]:
        return interleaved_axes(self.image_rope()["mrope_section"], count)
