"""The arguments `images` and `image`, which reward functions in all three trainers' forms may name."""

from functools import cache
from typing import Any

from megarl import images
from megarl.reward_types import RewardInput
from megarl.signatures import Parameters


def image_arguments(parameters: Parameters, items: list[RewardInput]) -> dict[str, list[Any]]:
    """Decode the images for a function that names them: `images` is a list for each sample, and `image` its first."""
    names = {"images", "image"} & set(parameters.names)
    if not any(item.images for item in items):  # a column of that name may then be a prompt or an answer
        names -= {name for item in items for name in names if item.columns.get(name)}
    if not names:
        return {}
    decode = cache(images.decode)
    decoded = [[decode(source) for source in item.images] for item in items]
    return {name: decoded if name == "images" else [next(iter(own), None) for own in decoded] for name in names}
