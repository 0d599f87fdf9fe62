"""Qwen2.5-VL and Qwen3-VL, and the tower of Qwen3.5: pictures of any shape, whose rope has a row and a column."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from megarl.families.names import Names
from megarl.families.qwen2 import Qwen2
from megarl.families.qwen3 import Qwen3
from megarl.families.vision import Vision


class Patches(Vision):
    modules, language_module = ("visual",), "language_model"
    engine_body, engine_head = "language_model.model.", "language_model.lm_head.weight"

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
        """These two are areas, despite their names."""
        size = image_processor.size
        return {"size": {name: min(size[name], max_pixels) for name in ("shortest_edge", "longest_edge")}}

    def grid(self, inputs: Any) -> tuple[int, int]:
        _, rows, cols = inputs["image_grid_thw"][0].tolist()
        return rows // self.merge, cols // self.merge

    def features(self, model: Any, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        output = model.get_image_features(inputs["pixel_values"], inputs["image_grid_thw"])
        later = output.deepstack_features if self.later_layers else []
        return torch.cat([output.pooler_output[0], *(level[0] for level in later)], 1)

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
        from vllm.model_executor.models import qwen3_vl

        real, qwen3_vl.StageMissingLayer = qwen3_vl.StageMissingLayer, type("Never", (), {})
        try:
            yield
        finally:
            qwen3_vl.StageMissingLayer = real


def interleaved_axes(sections: list[int], count: int) -> tuple[int, ...]:
    """Time, row and column take turns over the frequencies, until the last two have had their share."""
    return tuple(at % 3 if at < 3 * sections[at % 3] else 0 for at in range(count))


class Qwen25Vl(Qwen2):
    model_type, text_type, vision = "qwen2_5_vl", "qwen2", Patches

    def names(self) -> Names:
        return Names(modules=(("model.visual.", "visual."), ("model.language_model.", "model.")), untrained=r"visual\.")

    def rope_axes(self, count: int) -> tuple[int, ...]:
        sections = self.config.rope_parameters.get("mrope_section", [16, 24, 24])
        return tuple(axis % 3 for axis, size in enumerate(sections) for _ in range(size))


class Qwen3Vl(Qwen3):
    model_type, text_type, vision = "qwen3_vl", "qwen3", DeepPatches

    def names(self) -> Names:
        return Names("model.language_model.", untrained=r"model\.visual\.")

    def rope_axes(self, count: int) -> tuple[int, ...]:
        return interleaved_axes(self.config.rope_parameters.get("mrope_section", [24, 20, 20]), count)
