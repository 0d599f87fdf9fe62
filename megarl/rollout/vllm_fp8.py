"""How vLLM is told to hold a model's projections in FP8. Importing this registers the method with vLLM."""

import re
from typing import Any

import torch
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig

from megarl.families.architecture import Architecture
from megarl.weights.layouts import engine_weights

METHOD = "megarl_fp8"


@register_quantization_config(METHOD)
class Fp8Projections(CompressedTensorsConfig):
    """The compressed-tensors format, with no parameters for the cache's scales.

    Sleep would discard those. Without them, vLLM keeps the scales in buffers and sets them to 1 after every sync.
    """

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        return None if isinstance(layer, Attention | MLAAttention) else super().get_quant_method(layer, prefix)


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
