"""Elementwise work that a GPU should do in one pass over memory."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch

from megarl.runtime import device


class Fused:
    """A function that torch.compile fuses on a GPU, once for all lengths. Elsewhere it runs as it is written."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    @cached_property
    def compiled(self) -> Callable[..., Any]:
        return torch.compile(self.function, dynamic=True)

    def __call__(self, *args: Any) -> Any:
        return (self.compiled if device.is_gpu() else self.function)(*args)
