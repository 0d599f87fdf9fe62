"""Small modules and parameters that several blocks share."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.identity_op import IdentityOp

from megarl.runtime import device, extensions
from megarl.runtime.cpu import fusions


class Norm(torch.nn.RMSNorm):
    """Megatron's own torch norm refuses sequence parallelism, though the flag is all that it takes."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__(hidden_size, eps, device=device.current(), dtype=config.params_dtype)
        sum_over_tp(self.weight)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x) if device.is_gpu() else fusions.RmsNorm.apply(x, self.weight, self.eps)


class ValueHead(torch.nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.weight = sum_over_tp(new_parameter(config.params_dtype, 1, config.hidden_size))
        self.bias = sum_over_tp(new_parameter(config.params_dtype, 1))

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return F.linear(hidden.float(), self.weight.float(), self.bias.float())


def new_parameter(dtype: torch.dtype, *shape: int) -> torch.nn.Parameter:
    return torch.nn.Parameter(torch.zeros(shape, dtype=dtype, device=device.current()))


def sum_over_tp(parameter: Any) -> Any:
    """Mark a weight that is whole on every TP rank but sees only that rank's tokens there."""
    parameter.sequence_parallel = True
    return parameter


class ResidualAdd(torch.nn.Module):
    """Megatron's bias-dropout-add without bias or dropout, neither of which these families have."""

    def __init__(self, scale: float) -> None:
        super().__init__()
        self.scale = scale

    def forward(self, training: bool, fused: bool) -> Any:
        return self.add

    def add(self, output: tuple[torch.Tensor, None], residual: torch.Tensor, dropout: float) -> torch.Tensor:
        return torch.add(residual, output[0], alpha=self.scale)


@dataclass(frozen=True)
class Linears:
    """The classes for a block's first and last projections, and for the norm before the first."""

    column: Any = ColumnParallelLinear
    row: Any = RowParallelLinear
    norm: Any = Norm

    @classmethod
    def choose(cls, adapted: bool) -> "Linears":
        """An adapter needs the norm's output, which Transformer Engine's fused layer keeps to itself."""
        if adapted or not extensions.active(extensions.TRANSFORMER_ENGINE):
            return cls()
        from megatron.core.extensions import transformer_engine as te

        return cls(te.TELayerNormColumnParallelLinear, te.TERowParallelLinear, IdentityOp)
