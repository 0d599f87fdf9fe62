"""The block that gates a layer's own input in, in Megatron."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer import ModuleSpec

from megarl.families.layer_inputs import LayerInput, input_name
from megarl.models.packed_attention import Segments
from megarl.models.parts import Linears, ModelConfig, ResidualAdd, WholeLinear, mixer_spec

SYMBOL = "*"
SLOT = "attention_layer"


def options(block: LayerInput) -> dict[str, Any]:
    return {}


def spec(block: LayerInput, linears: Linears) -> ModuleSpec:
    return mixer_spec(Mixer, block, has_norm=False)


def finish(layer: Any, block: LayerInput) -> None:
    layer.self_attn_bda = ResidualAdd(layer.config, block)


class Mixer(torch.nn.Module):
    def __init__(self, config: ModelConfig, block: LayerInput, **_: Any) -> None:
        super().__init__()
        self.input_name = input_name(block.layer)
        self.gate = WholeLinear(config, block.hidden, block.width)
        self.output = WholeLinear(config, block.width, block.hidden)

    def forward(self, hidden: torch.Tensor, packed_seq_params: Segments, **_: Any) -> Any:
        """Returns the block's output for `hidden`, which is [this rank's tokens, 1, width]."""
        hidden, own = packed_seq_params.carried.read(hidden, self.input_name)
        return self.output(F.gelu(self.gate(hidden)[0], approximate="tanh") * own)
