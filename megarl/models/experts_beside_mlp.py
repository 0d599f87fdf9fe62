"""A block of experts beside a dense MLP, in Megatron, where that MLP is the shared expert."""

from typing import Any

import torch
from megatron.core.transformer import ModuleSpec
from megatron.core.transformer.identity_op import IdentityOp

from megarl.families.experts_beside_mlp import ExpertsBesideMlp
from megarl.models import experts
from megarl.models.parts import Linears, Norm, new_parameter, sum_over_tp
from megarl.models.router import Router

SYMBOL = experts.SYMBOL
SLOT = experts.SLOT
options = experts.options
finish = experts.finish


def spec(block: ExpertsBesideMlp, linears: Linears) -> ModuleSpec:
    return experts.layer_spec(block, IdentityOp, Layer, ScaledRouter)


def _norm(config: Any) -> Norm:
    return Norm(config, config.hidden_size, config.layernorm_epsilon)


class ScaledRouter(Router):
    """It normalises its own input, and multiplies each chosen expert's weight by that expert's factor."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.norm = _norm(self.config)
        self.per_expert_scale = sum_over_tp(new_parameter(self.config.params_dtype, self.config.num_moe_experts))

    def gating(self, input: torch.Tensor) -> torch.Tensor:
        return super().gating(self.norm(input)) * self.config.hidden_size**-0.5

    def routing(self, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, torch.Tensor]:
        weights, is_routed = super().routing(*args, **kwargs)
        return weights * self.per_expert_scale, is_routed


class Layer(experts.ExpertLayer):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.shared_input_norm = _norm(self.config)
        self.shared_output_norm = _norm(self.config)
        self.routed_input_norm = _norm(self.config)
        self.routed_output_norm = _norm(self.config)

    def forward(
        self, hidden: torch.Tensor, padding_mask: Any = None, packed_seq_params: Any = None, **_: Any
    ) -> tuple[torch.Tensor, None]:
        """Returns the block's output for `hidden`, which is [this rank's tokens, 1, width] and not normalised."""
        routes = self.route(hidden, padding_mask, packed_seq_params=packed_seq_params)
        routed = self.routed_output_norm(self.routed(self.routed_input_norm(hidden), *routes))
        return routed + self.shared_output_norm(self.shared_experts(self.shared_input_norm(hidden))), None
