"""How vLLM is told to hold a model's projections in FP8. Importing this registers the method with vLLM."""

import re
from typing import Any

import torch
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w8a8_fp8 as fp8_experts,
)

from megarl.families.architecture import Architecture
from megarl.weights.layouts import engine_weights

METHOD = "megarl_fp8"


@register_quantization_config(METHOD)
class Fp8Projections(CompressedTensorsConfig):
    """The compressed-tensors format, with no parameters for the cache's scales.

    Sleep would discard those. Without them, vLLM keeps the scales in buffers and sets them to 1 after every sync.
    """

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        method = None if isinstance(layer, Attention | MLAAttention) else super().get_quant_method(layer, prefix)
        if isinstance(method, fp8_experts.CompressedTensorsW8A8Fp8MoEMethod) and method.moe.has_bias:
            return BiasedExperts(method.weight_quant, method.input_quant, method.moe)
        return method


class BiasedExperts(fp8_experts.CompressedTensorsW8A8Fp8MoEMethod):
    """FP8 experts with biases, which vLLM's Triton kernel adds and its method for this format does not create."""

    def create_weights(self, layer: Any, *args: Any, **options: Any) -> None:
        super().create_weights(layer, *args, **options)
        for name in ("w13", "w2"):
            biases = torch.zeros(getattr(layer, f"{name}_weight").shape[:2], dtype=layer.orig_dtype)
            layer.register_parameter(f"{name}_bias", torch.nn.Parameter(biases, requires_grad=False))

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        config = super().get_fused_moe_quant_config(layer)
        config._w1.bias = layer.w13_bias
        config._w2.bias = layer.w2_bias
        return config


def quantization_config(arch: Architecture) -> dict[str, Any]:
    """Returns the config of a checkpoint with a scale for each row, whose inputs get a scale for each token."""
    matrices = (weight for weight in engine_weights(arch) if weight.cols and not weight.in_tower)  # vLLM has no tower
    kept = {weight.engine_name.split(".")[-2] for weight in matrices if not weight.takes_fp8}
    fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
    return {
        "quant_method": METHOD,
        "format": "float-quantized",
        "config_groups": {
            "projections": {
                "targets": ["Linear"],
                "weights": fp8 | {"strategy": "channel", "dynamic": False},
                "input_activations": fp8 | {"strategy": "token", "dynamic": True},
            }
        },
        "ignore": [rf"re:(.*\.)?{re.escape(module)}$" for module in sorted(kept)],
    }
