"""Small modules and parameters that several blocks share."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import ModuleSpec, TransformerConfig, TransformerLayer, TransformerLayerSubmodules
from megatron.core.transformer.identity_op import IdentityOp

from megarl.families.blocks import Block
from megarl.models.tp_overlap import OverlappedColumn, OverlappedRow
from megarl.runtime import device, extensions
from megarl.runtime.cpu import fusions
from megarl.runtime.fusing import Fused


@dataclass
class ModelConfig(TransformerConfig):
    tp_overlap: bool = False  # the layers of tp_overlap.py. Megatron's `tp_comm_overlap` is Transformer Engine's


class Norm(torch.nn.RMSNorm):
    """RMS norm. Megatron's own torch norm refuses sequence parallelism, though the flag is all that it takes."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float, plain: bool = False, **_: Any) -> None:
        """A `plain` norm scales by its weight, even in a model whose norms scale by 1 + weight."""
        super().__init__(hidden_size, eps, device=device.current(), dtype=config.params_dtype)
        self.offset = config.layernorm_zero_centered_gamma and not plain
        sum_over_tp(self.weight)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not device.is_gpu():
            return fusions.RmsNorm.apply(x, self.weight.float() + 1 if self.offset else self.weight, self.eps)
        if not self.offset and self.weight.dtype == x.dtype:  # torch's kernel takes one type for both
            return super().forward(x)
        weight = self.weight if self.offset else self.weight - 1
        return _offset_norm(x.reshape(-1, x.shape[-1]), weight, self.eps).view(x.shape)


@Fused
def _offset_norm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    """Normalises and scales by 1 + weight, in float32, since bfloat16 would lose most of a small weight."""
    return F.rms_norm(x.float(), x.shape[-1:], weight.float() + 1, eps).to(x.dtype)


class ValueHead(torch.nn.Module):
    def __init__(self, config: TransformerConfig, has_bias: bool) -> None:
        super().__init__()
        self.weight = sum_over_tp(new_parameter(config.params_dtype, 1, config.hidden_size))
        self.bias = sum_over_tp(new_parameter(config.params_dtype, 1)) if has_bias else None

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return F.linear(hidden.float(), self.weight.float(), None if self.bias is None else self.bias.float())


def new_parameter(dtype: torch.dtype, *shape: int) -> torch.nn.Parameter:
    return torch.nn.Parameter(torch.zeros(shape, dtype=dtype, device=device.current()))


def sum_over_tp(parameter: Any) -> Any:
    """Mark a weight that is whole on every TP rank but sees only that rank's tokens there."""
    parameter.sequence_parallel = True
    return parameter


class ResidualAdd(torch.nn.Module):
    """Megatron's bias-dropout-add, without dropout. The bias is its own, since Megatron has one flag for all biases."""

    def __init__(self, config: TransformerConfig, block: Block, has_bias: bool = False) -> None:
        super().__init__()
        self.bias = sum_over_tp(new_parameter(config.params_dtype, block.hidden)) if has_bias else None
        self.scale = block.output_scale
        self.norm = Norm(config, block.hidden, config.layernorm_epsilon) if block.output_norm else None
        self.sum_scale: torch.Tensor | None
        self.register_buffer("sum_scale", torch.ones(1, device=device.current()) if block.sum_scale else None)

    def forward(self, training: bool, fused: bool) -> Any:
        return self.add

    def add(self, output: tuple[torch.Tensor, None], residual: torch.Tensor, dropout: float) -> torch.Tensor:
        added = output[0] if self.bias is None else output[0] + self.bias
        total = torch.add(residual, self.norm(added) if self.norm else added, alpha=self.scale)
        return total if self.sum_scale is None else total * self.sum_scale.squeeze()  # which keeps the total's type


def mixer_spec(mixer: type[torch.nn.Module], block: Block, has_norm: bool = True) -> ModuleSpec:
    """Returns the spec of a layer that has a module of megarl's own in attention's place."""
    parts = TransformerLayerSubmodules(
        input_layernorm=Norm if has_norm else IdentityOp, self_attention=ModuleSpec(mixer, params={"block": block})
    )
    return ModuleSpec(TransformerLayer, submodules=parts)


def column(config: ModelConfig, inputs: int, outputs: int) -> Any:
    """Returns a column-parallel layer: from a rank's own tokens to all tokens, and its share of the outputs."""
    linear = OverlappedColumn if config.tp_overlap else ColumnParallelLinear
    return linear(inputs, outputs, config=config, init_method=config.init_method, bias=False)


def row(config: ModelConfig, inputs: int, outputs: int) -> Any:
    options = {"bias": False, "input_is_parallel": True, "skip_bias_add": True}
    linear = OverlappedRow if config.tp_overlap else RowParallelLinear
    return linear(inputs, outputs, config=config, init_method=config.init_method, **options)


class WholeLinear(torch.nn.Module):
    """An unsharded linear layer on a rank's own tokens. Like Megatron's, it returns an output and a bias."""

    def __init__(self, config: TransformerConfig, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = sum_over_tp(new_parameter(config.params_dtype, outputs, inputs))

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, None]:
        return F.linear(x, self.weight), None


@dataclass(frozen=True)
class Linears:
    """The classes for a block's first and last projections, and for the norm before the first."""

    column: Any = ColumnParallelLinear
    row: Any = RowParallelLinear
    norm: Any = Norm
    mlp_options: dict[str, Any] = field(default_factory=dict)  # for both of an MLP's

    @classmethod
    def choose(cls, config: ModelConfig, adapted: bool) -> "Linears":
        """Returns the overlapped layers if they are wanted, or else Transformer Engine's if it is active.

        An adapter needs its tokens in order, and the norm's output, which Transformer Engine's layer keeps to itself.
        """
        if config.tp_overlap:
            return cls(OverlappedColumn, OverlappedRow, mlp_options={"in_token_order": adapted})
        if adapted or not extensions.active(extensions.TRANSFORMER_ENGINE):
            return cls()
        from megatron.core.extensions import transformer_engine as te

        return cls(te.TELayerNormColumnParallelLinear, te.TERowParallelLinear, IdentityOp)

    def without_norm(self) -> "Linears":
        """Returns the layers of a block with no norm before it. Transformer Engine's would bring their own."""
        return replace(Linears() if self.norm is IdentityOp else self, norm=IdentityOp)
