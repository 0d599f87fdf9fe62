"""An MLP block in Megatron."""

from functools import partial
from typing import Any

import torch.nn.functional as F
from megatron.core.activations import squared_relu
from megatron.core.ssm.mlp_layer import MLPLayer
from megatron.core.transformer import ModuleSpec, TransformerLayerSubmodules
from megatron.core.transformer.mlp import MLP, MLPSubmodules

from megarl.families.feed_forwards import FeedForward, Mlp
from megarl.models.parts import Linears, ResidualAdd

SYMBOL = "-"
SLOT = "mlp_layer"


def options(block: Mlp) -> dict[str, Any]:
    return {"ffn_hidden_size": block.width} | activation_options(block)


def activation_options(block: FeedForward) -> dict[str, Any]:
    """Returns the fields of Megatron's config that choose its MLP's activation. Its fused GELU is the tanh form."""
    function = {"gelu_tanh": F.gelu, "squared_relu": squared_relu}.get(block.activation, F.silu)
    return {"activation_func": function, "gated_linear_unit": block.is_gated, "bias_activation_fusion": block.is_gated}


def spec(block: Mlp, linears: Linears) -> ModuleSpec:
    linears = linears if block.input_norm else linears.without_norm()
    first = partial(linears.column, **linears.mlp_options)
    last = partial(linears.row, **linears.mlp_options)
    mlp = partial(MLP.as_mlp_submodule, submodules=MLPSubmodules(linear_fc1=first, linear_fc2=last))
    return ModuleSpec(MLPLayer, submodules=TransformerLayerSubmodules(pre_mlp_layernorm=linears.norm, mlp=mlp))


def finish(layer: Any, block: Mlp) -> None:
    layer.mlp_bda = ResidualAdd(layer.config, block)
