"""A block of experts in Megatron."""

from typing import Any

from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
from megatron.core.transformer import ModuleSpec, TransformerLayerSubmodules
from megatron.core.transformer.transformer_layer import MoETransformerLayer

from megarl.families.blocks import Experts
from megarl.models.parts import Linears, Norm, ResidualAdd, new_parameter, sum_over_tp
from megarl.runtime import extensions

SYMBOL, SLOT = "E", "moe_layer"


def options(block: Experts) -> dict[str, Any]:
    return {
        "num_moe_experts": block.count,
        "moe_ffn_hidden_size": block.width,
        "moe_router_topk": block.per_token,
        "moe_router_pre_softmax": not block.renormalize,
        "moe_router_dtype": "fp32",
        "moe_token_dispatcher_type": "alltoall",
        "moe_grouped_gemm": extensions.active(extensions.TRANSFORMER_ENGINE),
    }


def spec(block: Experts, linears: Linears) -> ModuleSpec:
    """The router reads the norm's output too, so the norm is never fused."""
    grouped = extensions.active(extensions.TRANSFORMER_ENGINE)
    experts = get_moe_module_spec(grouped, block.count, moe_grouped_gemm=grouped)
    return ModuleSpec(MoETransformerLayer, submodules=TransformerLayerSubmodules(pre_mlp_layernorm=Norm, mlp=experts))


def finish(layer: Any, block: Experts) -> None:
    layer.mlp_bda = ResidualAdd(block.output_scale)
    router = layer.mlp.router  # built on the host
    router.weight = sum_over_tp(new_parameter(layer.config.params_dtype, *router.weight.shape))
