"""FP8 experts in torch, rounded as vLLM's Triton and CUTLASS kernels round them."""

from functools import partial
from typing import Any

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
        kernels.sum_experts(first, second, **arguments)

    def _project(self, weights: Tensor, row_scales: Tensor, expert: int, inputs: Tensor) -> Tensor:
        rounded, token_scales = self.round_tokens(inputs)
        product = F.linear(rounded.float(), weights[expert].float())
        return (product * token_scales * row_scales[expert].T).to(inputs.dtype)
