"""A model's processor and its tower: from an image to its tokens, and to the features that stand for them."""

import copy
from functools import lru_cache
from typing import Any

import torch

from megarl.errors import UsageError, first_line
from megarl.families.vision import Vision
from megarl.images import ImageInput
from megarl.runtime import device


class ImageProcessor:
    """One processing for every model of a job, the engine's included."""

    def __init__(self, vision: Vision, processor: Any, max_pixels: int) -> None:
        self.vision = vision
        self.processor = processor
        self.token = vision.placeholder
        self.margin = vision.margin
        self.options = vision.processing(processor.image_processor, max_pixels) if max_pixels else {}
        self.tokens = lru_cache(4096)(self._tokens)

    def for_tower(self, vision: Vision) -> "ImageProcessor":
        """Returns this processor for another model's tower."""
        other = copy.copy(self)
        other.vision = vision
        return other

    @property
    def recipe(self) -> str:
        """All that decides an image's tokens."""
        return repr((self.processor.image_processor.to_json_string(), self.options, self.vision.tokenization[1:]))

    def _tokens(self, width: int, height: int) -> tuple[tuple[int, ...], tuple[int, int] | None]:
        """What stands in place of the placeholder for an image of this size, and its grid."""
        from PIL import Image

        try:
            inputs = self._processed(Image.new("RGB", (width, height)))
        except Exception as error:  # a processor can raise anything
            raise UsageError(
                f"has an image of {width} x {height} pixels that the processor refuses: {first_line(error)}"
            ) from None
        ids = inputs["input_ids"][0].tolist()
        margin = len(self.processor.tokenizer.encode(self.margin, add_special_tokens=False))  # the template adds it
        return tuple(ids[margin : len(ids) - margin]), self.vision.grid(inputs)

    def features(self, tower: Any, image: ImageInput) -> torch.Tensor:
        inputs = {name: device.upload(values) for name, values in self._processed(image.read()).items()}
        return self.vision.features(tower, inputs)

    def model_inputs(self, ids: list[int], images: tuple[ImageInput, ...]) -> dict[str, torch.Tensor]:
        """Returns the arguments of Transformers' whole model for one sequence."""
        pixels = self.processor.image_processor([[one.read() for one in images]], return_tensors="pt", **self.options)
        return self.vision.model_inputs(torch.tensor([ids]), pixels)

    def _processed(self, image: Any) -> Any:
        options = {"add_special_tokens": False, "return_tensors": "pt"} | self.options
        return self.processor(text=[self.processor.image_token], images=[[image]], **options)
