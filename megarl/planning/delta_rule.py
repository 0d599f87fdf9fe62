"""A trace cannot run flash-linear-attention's Triton kernels, so this allocates what they do."""

from typing import Any

import torch
from torch import Tensor


class _Kernel(torch.autograd.Function):
    """Allocates as the kernel does: it keeps its inputs, normalised, and a triangle for each chunk.

    Each chunk's state is made again in backward.
    """

    @staticmethod
    def forward(ctx: Any, runs: int, states: Tensor | None, *steps: Tensor) -> Any:
        query, key, value = steps[:3]
        ctx.chunks = len(value) // 64 + runs
        ctx.inputs = [None if x is None else (x.shape, x.dtype) for x in (states, *steps)]
        triangles = value.new_empty(*value.shape[:2], 64)
        ctx.save_for_backward(query.clone(), key.clone(), value.contiguous(), triangles, states)
        _passing = _temporaries(key, value, ctx.chunks)
        last = key.new_empty(
            runs if states is None else 0, value.shape[1], key.shape[2], value.shape[2], dtype=torch.float32
        )
        return value.new_empty(value.shape), last

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> Any:
        _query, key, value, *_rest = ctx.saved_tensors
        _passing = _temporaries(key, value, ctx.chunks), _temporaries(key, value, ctx.chunks)
        return None, *(found and value.new_empty(found[0], dtype=found[1]) for found in ctx.inputs)


def _temporaries(key: Tensor, value: Tensor, chunks: int) -> list[Tensor]:
    return [value.new_empty(chunks, value.shape[1], key.shape[2], value.shape[2]), value.new_empty(3, *value.shape)]


def stand_in_for_the_kernel() -> None:
    """Replaces the delta rule's kernel with `_Kernel` for the rest of the process."""
    from megarl.models import delta_rule

    delta_rule.kernel = lambda steps, runs, states: _Kernel.apply(len(runs.lengths), states, *steps)
