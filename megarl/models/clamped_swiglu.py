"""Clamped SwiGLU, times each row's routing weight. Backward keeps only its inputs."""

from typing import Any

import torch
from torch import Tensor

from megarl.families.feed_forwards import CLAMP_LIMIT, CLAMPED_GAIN
from megarl.runtime.fusing import Fused


class ClampedSwiglu(torch.autograd.Function):
    """The columns of `inputs` are a gate and its up projection by turns. `weights` is [rows, 1]."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, weights)
        return clamped_swiglu(inputs, weights)

    @staticmethod
    def backward(ctx: Any, d_outputs: Tensor) -> Any:
        return clamped_swiglu_back(d_outputs, *ctx.saved_tensors)


def _clamped(inputs: Tensor) -> tuple[Tensor, Tensor]:
    return inputs[:, 0::2].clamp(max=CLAMP_LIMIT), inputs[:, 1::2].clamp(-CLAMP_LIMIT, CLAMP_LIMIT)


@Fused
def clamped_swiglu(inputs: Tensor, weights: Tensor) -> Tensor:
    gate, up = _clamped(inputs)
    return gate.mul_(torch.sigmoid_(CLAMPED_GAIN * gate)).mul_(up.add_(1)).mul_(weights)


@Fused
def clamped_swiglu_back(d_outputs: Tensor, inputs: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    gate, up = _clamped(inputs)
    opened = torch.sigmoid_(CLAMPED_GAIN * gate)
    d_up = (gate * opened).mul_(d_outputs)
    d_weights = (d_up * up.add_(1)).sum(1, keepdim=True, dtype=weights.dtype)
    slope = gate.mul_(1 - opened).mul_(CLAMPED_GAIN).add_(1).mul_(opened)
    d_gate = slope.mul_(up).mul_(d_outputs).mul_(inputs[:, 0::2] <= CLAMP_LIMIT)
    d_up.mul_(inputs[:, 1::2].abs() <= CLAMP_LIMIT)
    return torch.stack([d_gate, d_up], -1).flatten(1).mul_(weights), d_weights
