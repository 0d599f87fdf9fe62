"""FP8 products in torch, rounded as vLLM's Triton and CUTLASS kernels round them."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    GroupShape,
    kFp8DynamicTokenSym,
    kFp8StaticChannelSym,
)

from megarl.runtime.cpu import kernels


def scaled_mm(
    _kernel: Any,
    A: Tensor,
    B: Tensor,
    out_dtype: torch.dtype,
    As: Tensor,
    Bs: Tensor,
    bias: Tensor | None,
    output_shape: list[int],
) -> Tensor:
    """vLLM's `apply_scaled_mm`. Torch's own is several times slower on a CPU."""
    tokens = math.prod(output_shape[:-1])  # the rest is padding
    product = _product(A[:tokens], As[:tokens], B.T, Bs)
    return (product if bias is None else product + bias).to(out_dtype).view(output_shape)


def _product(inputs: Tensor, token_scales: Tensor, weight: Tensor, row_scales: Tensor) -> Tensor:
    return F.linear(_widened(inputs), _widened(weight)).mul_(token_scales * 2.0**16).mul_(row_scales.T)


def _widened(values: Tensor) -> Tensor:
    """Returns finite FP8 values / 256 in float32, by moving their bits into float16's. Torch converts one at a time."""
    bits = values.view(torch.int8).to(torch.int16).bitwise_left_shift_(7).bitwise_and_(~0x4000)
    return bits.view(torch.float16).float()


class Fp8Experts(CPUUnquantizedExperts):
    """vLLM's own CPU kernels for FP8 experts are compiled, and take only scales for blocks."""

    def __init__(self, moe_config: Any, quant_config: Any) -> None:
        super().__init__(moe_config, quant_config)
        self.round_tokens = QuantFP8(static=False, group_shape=GroupShape.PER_TOKEN)

    @staticmethod
    def _supports_quant_scheme(weight_key: Any, activation_key: Any) -> bool:
        return (weight_key, activation_key) == (kFp8StaticChannelSym, kFp8DynamicTokenSym)

    def apply(self, w1: Tensor, w2: Tensor, **arguments: Any) -> None:
        first = partial(self._project, w1, self.w1_scale)
        second = partial(self._project, w2, self.w2_scale)
        kernels.sum_experts(self, first, second, **arguments)

    def _project(self, weights: Tensor, row_scales: Tensor, expert: int, inputs: Tensor) -> Tensor:
        rounded, token_scales = self.round_tokens(inputs)
        return _product(rounded, token_scales, weights[expert], row_scales[expert]).to(inputs.dtype)
