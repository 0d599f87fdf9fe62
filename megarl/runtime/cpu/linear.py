"""The engine's linear layers, for the few rows of a decoding step."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

FEW_ROWS = range(2, 25)
LANES = 8  # of AVX2 in float32
LEAST_ELEMENTS = 1 << 18  # of a weight; with fewer, calling oneDNN costs more than it saves


def linear(layer: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Returns `F.linear`'s result, in the place of vLLM's `cpu_unquantized_gemm`.

    A matrix library repacks its second operand at each call, which for a few rows costs as much as the product. So the
    two change places, and the weight is read where it lies. That takes 0.7 to 0.9 of the time.
    """
    rows = inputs.reshape(-1, inputs.shape[-1])
    is_worth_it = len(rows) in FEW_ROWS and weight.numel() >= LEAST_ELEMENTS and weight.dtype == torch.float32
    if not (is_worth_it and torch.backends.mkldnn.is_available()):
        return layer.cpu_linear(inputs, weight, bias)
    padded = F.pad(rows, (0, 0, 0, -len(rows) % LANES))
    product = torch.ops.mkldnn._linear_pointwise(weight, padded, None, "none", [], "")[:, : len(rows)].T.contiguous()
    return (product if bias is None else product.add_(bias)).view(*inputs.shape[:-1], -1)
