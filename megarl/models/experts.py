"""A block of experts in Megatron."""

from typing import Any

import torch
from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
from megatron.core.transformer import ModuleSpec, TransformerLayerSubmodules
from megatron.core.transformer.transformer_layer import MoETransformerLayer

from megarl.families.feed_forwards import Experts
from megarl.models.parts import Linears, Norm, ResidualAdd, new_parameter, sum_over_tp
from megarl.models.router import Router
from megarl.runtime import device, extensions

SYMBOL, SLOT = "E", "moe_layer"


def options(block: Experts) -> dict[str, Any]:
    return {
        "num_moe_experts": block.count,
        "moe_ffn_hidden_size": block.width,
        "moe_router_topk": block.per_token,
        "moe_router_pre_softmax": not (block.renormalize or block.sigmoid),
        "moe_router_score_function": "sigmoid" if block.sigmoid else "softmax",
        "moe_router_topk_scaling_factor": None if block.routed_scale == 1 else block.routed_scale,
        "moe_shared_expert_intermediate_size": block.shared_width or None,
        "moe_shared_expert_gate": block.shared_gate,
        "moe_router_dtype": "fp32",
        "moe_token_dispatcher_type": "alltoall",
        "moe_grouped_gemm": extensions.active(extensions.TRANSFORMER_ENGINE),
    }


def spec(block: Experts, linears: Linears) -> ModuleSpec:
    """The router reads the norm's output too, so the norm is never fused."""
    grouped = extensions.active(extensions.TRANSFORMER_ENGINE)
    experts = get_moe_module_spec(grouped, block.count, moe_grouped_gemm=grouped)
    experts.keywords["submodules"].router = Router
    return ModuleSpec(MoETransformerLayer, submodules=TransformerLayerSubmodules(pre_mlp_layernorm=Norm, mlp=experts))


def finish(layer: Any, block: Experts) -> None:
    layer.mlp_bda = ResidualAdd(layer.config, block)
    router = layer.mlp.router  # built on the host
    router.weight = sum_over_tp(new_parameter(layer.config.params_dtype, *router.weight.shape))
    router.block = block
    if block.sigmoid:  # not Megatron's own, which it would move after every update
        del router.expert_bias
        router.register_buffer("expert_bias", torch.zeros(block.count, device=device.current()))
    if block.shared_gate:
        layer.mlp.shared_experts.gate_weight = sum_over_tp(new_parameter(layer.config.params_dtype, 1, block.hidden))
