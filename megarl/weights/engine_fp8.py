"""FP8 in the engine: which parameters are rounded, how, and what they take.

Each row of a projection has one float32 scale, found over the whole row of the Hugging Face tensor. So a value and its
scale are the same however the trainer or the engine cuts the tensor.
"""

from functools import cache

import torch

from megarl.families.architecture import Architecture
from megarl.families.model_weights import engine_float32_names, model_weights
from megarl.weights.layouts import Layout
from megarl.weights.sources import Stored

FP8 = torch.float8_e4m3fn
SCALE = "_scale"  # follows the name of the parameter whose rows it multiplies
_LARGEST = torch.finfo(FP8).max
_LEAST_SCALE = 2.0**-60  # for a row of zeros


@cache
def fp8_parameters(arch: Architecture) -> frozenset[str]:
    """Returns vLLM's names of the parameters that the engine holds in FP8."""
    return frozenset(weight.engine_name for weight in model_weights(arch) if arch.engine_fp8 and weight.takes_fp8) - {
        ""
    }


def engine_parameters(arch: Architecture, layout: Layout, dtype: torch.dtype) -> dict[str, Stored]:
    """Returns every parameter that a sync writes on the rank with this engine layout, as a matrix, scales included."""
    in_fp8 = fp8_parameters(arch)
    dtypes = dict.fromkeys(in_fp8, FP8) | dict.fromkeys(engine_float32_names(arch), torch.float32)
    specs = {name: Stored(shape, dtypes.get(name, dtype)) for name, shape in layout.shapes.items()}
    return specs | {
        name + SCALE: Stored((rows, 1), torch.float32) for name, (rows, _) in layout.shapes.items() if name in in_fp8
    }


def engine_bytes(arch: Architecture, layout: Layout, dtype: torch.dtype) -> int:
    """Returns the bytes of those parameters."""
    return sum(spec.bytes for spec in engine_parameters(arch, layout, dtype).values())


def row_scales(values: torch.Tensor) -> torch.Tensor:
    """Returns a column of scales that take each row's largest magnitude to FP8's largest value.

    A whole row's scale is the largest of its parts' scales.
    """
    largest = torch.linalg.vector_norm(values, torch.inf, dim=1, keepdim=True)
    return (largest.float() / _LARGEST).clamp_(min=_LEAST_SCALE)


def write_rounded(values: torch.Tensor, scales: torch.Tensor, to_values: torch.Tensor, to_scales: torch.Tensor) -> None:
    """Writes the FP8 values that are nearest to `values / scales`, divided in float32, and the scales."""
    to_values.copy_(values / scales)
    to_scales.copy_(scales)
