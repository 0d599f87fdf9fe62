"""A trace cannot run flash-linear-attention's Triton kernels, so this allocates what they do.

Each makes a state for every chunk of tokens, and makes those again in backward.
"""

from typing import Any

import torch
from torch import Tensor


class _DeltaRule:
    @staticmethod
    def kept(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """Its inputs, normalised, and a triangle for each chunk."""
        return [query.clone(), key.clone(), value.contiguous(), value.new_empty(*value.shape[:2], 64)]

    @staticmethod
    def temporaries(key: Tensor, value: Tensor, chunks: int, backward: bool) -> list[Tensor]:
        shapes = [_states_shape(chunks, key, value), (3, *value.shape)]
        return [value.new_empty(shape) for shape in shapes * (1 + backward)]


class _Mamba2:
    @staticmethod
    def kept(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        return [x.contiguous() for x in (query, key, value)]

    @staticmethod
    def temporaries(key: Tensor, value: Tensor, chunks: int, backward: bool) -> list[Tensor]:
        """Backward has the states and their gradients in float32."""
        dtypes = [torch.float32] * 2 if backward else [value.dtype]
        return [value.new_empty(_states_shape(chunks, key, value), dtype=dtype) for dtype in dtypes]


class _Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kind: type[_DeltaRule | _Mamba2], runs: int, states: Tensor | None, *steps: Tensor) -> Any:
        query, key, value = steps[:3]
        ctx.kind = kind
        ctx.chunks = len(value) // 64 + runs
        ctx.inputs = [None if x is None else (x.shape, x.dtype) for x in (states, *steps)]
        ctx.save_for_backward(*kind.kept(query, key, value), states)
        _passing = kind.temporaries(key, value, ctx.chunks, backward=False)
        last = key.new_empty(_states_shape(runs if states is None else 0, key, value), dtype=torch.float32)
        return value.new_empty(value.shape), last

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> Any:
        _query, key, value, *_rest = ctx.saved_tensors
        _passing = ctx.kind.temporaries(key, value, ctx.chunks, backward=True)
        return None, None, *(found and value.new_empty(found[0], dtype=found[1]) for found in ctx.inputs)


def _states_shape(count: int, key: Tensor, value: Tensor) -> tuple[int, ...]:
    return count, value.shape[1], key.shape[2], value.shape[2]


def stand_in_for_the_kernels() -> None:
    """Replaces the recurrent blocks' kernels with `_Kernel` for the rest of the process."""
    from megarl.models import delta_rule, mamba_scan

    delta_rule.kernel = lambda steps, runs, states: _Kernel.apply(_DeltaRule, len(runs.lengths), states, *steps)
    mamba_scan.kernel = lambda steps, runs, states: _Kernel.apply(_Mamba2, len(runs.lengths), states, *steps)
