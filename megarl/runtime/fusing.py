"""Elementwise work that a GPU should do in one pass over memory."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import torch

from megarl.runtime import device

# Dynamo compiles a function once for each kind of call: with and without gradients, on frozen and trained weights, on
# views, on a single row. One job has more kinds than the default limit of 8, past which the function runs unfused.
RECOMPILE_LIMIT = 64


def raised_recompile_limit() -> AbstractContextManager[Any]:
    """Returns a context that raises Dynamo's recompile limit, for a pass over a model.

    It covers `Fused` functions and Megatron's `jit_fuser` ones. Backward's threads inherit it
    (torch/autograd/graph.py). Set once, it could be lowered by an import, as by
    vllm/v1/attention/backends/flex_attention.py.
    """
    return torch._dynamo.config.patch(recompile_limit=RECOMPILE_LIMIT)


class Fused:
    """A function that torch.compile fuses on a GPU, once for all lengths. Elsewhere it runs as it is written."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    @cached_property
    def compiled(self) -> Callable[..., Any]:
        return torch.compile(self.function, dynamic=True)

    def __call__(self, *args: Any) -> Any:
        return (self.compiled if device.is_gpu() else self.function)(*args)
