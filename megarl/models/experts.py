"""A block of experts in Megatron."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.fusions.fused_bias_geglu import bias_geglu_impl
from megatron.core.fusions.fused_bias_swiglu import weighted_bias_swiglu_impl
from megatron.core.fusions.fused_weighted_squared_relu import weighted_squared_relu_impl
from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
from megatron.core.transformer import ModuleSpec, TransformerConfig, TransformerLayerSubmodules
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.transformer_layer import MoETransformerLayer

from megarl.families.feed_forwards import Experts
from megarl.models.clamped_swiglu import ClampedSwiglu
from megarl.models.grouped_linear import GroupedLinear, expert_parameter
from megarl.models.mlp import activation_options
from megarl.models.parts import Linears, Norm, ResidualAdd, WholeLinear, new_parameter, sum_over_tp
from megarl.models.router import Router
from megarl.models.token_dispatcher import through_experts
from megarl.runtime import device

SYMBOL = "E"
SLOT = "moe_layer"
# From the first projection's output and each row's routing weight to the second's input.
ACTIVATIONS: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "silu": lambda inputs, weights: weighted_bias_swiglu_impl(inputs, None, weights),
    "gelu_tanh": lambda inputs, weights: (bias_geglu_impl(inputs, None) * weights).to(inputs.dtype),
    "clamped": ClampedSwiglu.apply,
    "squared_relu": weighted_squared_relu_impl,
}


def options(block: Experts) -> dict[str, Any]:
    return activation_options(block) | {  # for the shared experts
        "num_moe_experts": block.count,
        "moe_ffn_hidden_size": block.width,
        "moe_router_topk": block.per_token,
        "moe_router_pre_softmax": not (block.renormalize or block.sigmoid),
        "moe_router_score_function": "sigmoid" if block.sigmoid else "softmax",
        "moe_router_topk_scaling_factor": None if block.routed_scale == 1 else block.routed_scale,
        "moe_shared_expert_intermediate_size": block.shared_width or None,
        "moe_shared_expert_gate": block.shared_gate,
        "moe_router_dtype": "fp32",
    }


def spec(block: Experts, linears: Linears) -> ModuleSpec:
    """Returns the block's Megatron spec. The router reads the norm's output too, so the norm is never fused."""
    return layer_spec(block, Norm, ExpertLayer, Router)


def layer_spec(block: Experts, norm: Any, layer: type["ExpertLayer"], router: type[Router]) -> ModuleSpec:
    plain = get_moe_module_spec(use_te=False, num_experts=block.count, moe_grouped_gemm=False).keywords["submodules"]
    experts = partial(layer, submodules=replace(plain, router=router, experts=partial(GroupedExperts, block)))
    return ModuleSpec(MoETransformerLayer, submodules=TransformerLayerSubmodules(pre_mlp_layernorm=norm, mlp=experts))


def finish(layer: Any, block: Experts) -> None:
    layer.mlp_bda = ResidualAdd(layer.config, block)
    router = layer.mlp.router  # built on the host
    router.weight = sum_over_tp(new_parameter(layer.config.params_dtype, *router.weight.shape))
    router.block = block
    if block.has_biases:
        router.bias = sum_over_tp(new_parameter(layer.config.params_dtype, block.count))
    if block.sigmoid:  # not Megatron's own, which it would move after every update
        del router.expert_bias
        router.register_buffer("expert_bias", torch.zeros(block.count, device=device.current()))
    if block.shared_gate:
        layer.mlp.shared_experts.gate_weight = sum_over_tp(new_parameter(layer.config.params_dtype, 1, block.hidden))
    if block.latent:  # not Megatron's own, which need Transformer Engine
        layer.mlp.to_latent = WholeLinear(layer.config, block.hidden, block.latent)
        layer.mlp.from_latent = WholeLinear(layer.config, block.latent, block.hidden)


class ExpertLayer(MoELayer):
    """Megatron's router and shared experts, with token_dispatcher.py in place of its dispatcher."""

    def forward(
        self, hidden: torch.Tensor, padding_mask: Any = None, packed_seq_params: Any = None, **_: Any
    ) -> tuple[torch.Tensor, None]:
        """Returns the block's output for `hidden`, which is [this rank's tokens, 1, width]."""
        output = self.routed(hidden, *self.route(hidden, padding_mask, packed_seq_params=packed_seq_params))
        return (output + self.shared_experts(hidden) if self.use_shared_expert else output), None

    def routed(self, hidden: torch.Tensor, weights: torch.Tensor, is_routed: torch.Tensor) -> torch.Tensor:
        """Returns the weighted sum of each token's experts. The router's two outputs are [tokens, experts]."""
        count = self.config.num_moe_experts
        # In the order of their numbers, so that every pass adds a token's experts in the same order.
        experts = (is_routed * torch.arange(count, 0, -1, device=hidden.device)).topk(self.router.topk).indices
        is_latent = self.router.block.latent
        inputs = self.to_latent(hidden)[0] if is_latent else hidden
        output = through_experts(
            inputs.squeeze(1), experts, weights.gather(1, experts), count, self.experts, self.tp_group, self.ep_group
        )[:, None]
        return self.from_latent(output)[0] if is_latent else output


class GroupedExperts(torch.nn.Module):
    """This rank's experts, stacked as in vLLM. Tensor parallelism cuts their width."""

    def __init__(self, block: Experts, count: int, config: TransformerConfig, **_: Any) -> None:
        super().__init__()
        width = config.moe_ffn_hidden_size // config.tensor_model_parallel_size
        self.gate_up = GroupedLinear(config, count, block.expert_hidden, (block.matrices - 1) * width)
        self.down = GroupedLinear(config, count, width, block.expert_hidden)
        self.activate = ACTIVATIONS[block.activation]
        self.has_biases = block.has_biases
        if block.has_biases:
            self.gate_up_bias = expert_parameter(config, count * 2 * width)
            self.down_bias = sum_over_tp(expert_parameter(config, count * config.hidden_size))
            self.adds_down_bias = parallel_state.get_tensor_model_parallel_rank() == 0  # the ranks' outputs are summed

    def forward(self, rows: torch.Tensor, weights: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
        projected = self.gate_up(rows, ends)
        if self.has_biases:
            projected = with_biases(projected, self.gate_up_bias, ends, 1.0)
        output = self.down(self.activate(projected, weights), ends)
        return with_biases(output, self.down_bias, ends, weights * self.adds_down_bias) if self.has_biases else output


def with_biases(
    rows: torch.Tensor, biases: torch.Tensor, ends: torch.Tensor, factors: torch.Tensor | float
) -> torch.Tensor:
    """Adds to each row its expert's bias, times the row's factor. `biases` has one expert's after another's.

    It is a product with a one-hot matrix. The backward of a lookup would add a bias's rows atomically, in bfloat16.
    """
    experts = torch.bucketize(torch.arange(len(rows), device=rows.device), ends, right=True)
    one_hot = experts[:, None] == torch.arange(len(ends), device=rows.device)
    return torch.addmm(rows, (one_hot * factors).to(rows.dtype), biases.view(len(ends), -1))
