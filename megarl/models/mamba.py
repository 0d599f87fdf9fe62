"""A Mamba2 block in Megatron. Megatron's own needs a compiled package, and cannot begin from a prompt's state."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer import ModuleSpec
from torch import Tensor

from megarl import console
from megarl.config.process_grid import ProcessGrid
from megarl.families.architecture import Architecture
from megarl.families.mamba import Mamba2
from megarl.models import context_parallel, mamba_scan, recurrence
from megarl.models.mamba_scan import Steps
from megarl.models.packed_attention import Segments
from megarl.models.parts import Linears, ModelConfig, ResidualAdd, column, mixer_spec, new_parameter, row
from megarl.models.recurrence import Order
from megarl.runtime import device
from megarl.runtime.fusing import Fused

# DeltaNet's, which no model has beside it. For its own Mamba layers Megatron sets up another context parallelism.
SYMBOL = "G"
SLOT = "gdn_layer"


def options(block: Mamba2) -> dict[str, Any]:
    return {}


def spec(block: Mamba2, linears: Linears) -> ModuleSpec:
    return mixer_spec(Mixer, block)


def finish(layer: Any, block: Mamba2) -> None:
    layer.self_attn_bda = ResidualAdd(layer.config, block)


def autotune(arch: Architecture, grid: ProcessGrid, dtype: torch.dtype, trains: bool) -> None:
    """Tune the scan's kernels for this model's heads, as `delta_net.autotune` does."""
    block = next((block for block in arch.blocks if isinstance(block, Mamba2)), None)  # all have the same sizes
    if block is None or not recurrence.has_kernel(device.current(), dtype):
        return
    console.say("Tuning the Mamba2 kernels. That takes some minutes on a node's first job.")
    mamba_scan.autotune(block.heads // (grid.tp * grid.cp), block.state_size, block.head_size, dtype, backward=trains)


class Mixer(torch.nn.Module):
    """The Mamba2 token mixer. A tensor-parallel rank has whole groups."""

    def __init__(self, config: ModelConfig, block: Mamba2, **_: Any) -> None:
        super().__init__()
        tp = config.tensor_model_parallel_size
        dtype = config.params_dtype
        self.block = block
        self.eps = config.layernorm_epsilon
        self.groups = block.groups // tp
        self.heads = block.heads // tp
        self.sections = [size // tp for size in block.channel_sections]
        self.inputs = column(config, block.hidden, block.values + block.channels + block.heads)
        self.taps = new_parameter(dtype, block.channels // tp, block.taps)
        self.conv_bias = new_parameter(dtype, block.channels // tp) if block.conv_bias else None
        self.A_log, self.D, self.dt_bias = (new_parameter(dtype, self.heads) for _ in range(3))
        self.norm_weight = new_parameter(dtype, block.values // tp)
        self.output = row(config, block.values, block.hidden)

    def forward(self, hidden: Tensor, packed_seq_params: Segments, **_: Any) -> Any:
        """Returns the block's output for `hidden`, which is [this rank's tokens, 1, width]."""
        order = Order.of(packed_seq_params, self.block.taps)
        own = context_parallel.own_run(self.heads)
        projected = self.inputs(hidden)[0].squeeze(1)
        gate, channels, step = projected.split_with_sizes([self.sections[0], sum(self.sections), self.heads], 1)
        step = order.to_places(F.softplus(step.float() + self.dt_bias))
        value, key, query = self._convolved(channels, order)
        decay = -self.A_log[own].float().exp() * step
        mixed = order.scan(mamba_scan.scan, Steps(query, key, scaled(value, step), decay))
        mixed = order.to_tokens(with_skip(mixed, value, self.D[own]))
        mixed, gate, weight = (x.unflatten(-1, (self.groups, -1)) for x in (mixed.flatten(1), gate, self.norm_weight))
        return self.output(gated_norm(mixed, gate, weight, self.eps).flatten(1)[:, None])

    def _convolved(self, channels: Tensor, order: Order) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the values, [places, heads, size], and the keys and queries, each [places, groups, size]."""
        size = self.block.state_size
        taps = self._by_group(self.taps.T).permute(1, 2, 0)
        bias = None if self.conv_bias is None else self._by_group(self.conv_bias[None])[0]
        value, key, query = order.convolve(self._by_group(channels), taps, bias).tensor_split([-2 * size, -size], -1)
        return value.reshape(len(value), -1, self.block.head_size), key, query

    def _by_group(self, rows: Tensor) -> Tensor:
        """Returns [rows, channels] as [rows, groups, a group's values, key and query].

        Groups that do not divide among the context-parallel ranks are cut, and each part gets the key and the query.
        """
        groups = math.lcm(self.groups, context_parallel.group().size())
        value, *shared = rows.split_with_sizes(self.sections, 1)
        shared = [x.unflatten(1, (self.groups, 1, -1)).expand(-1, -1, groups // self.groups, -1) for x in shared]
        return torch.cat([value.unflatten(1, (groups, -1)), *(x.flatten(1, 2) for x in shared)], 2)


@Fused
def scaled(value: Tensor, step: Tensor) -> Tensor:
    return (value * step[..., None]).to(value.dtype)


@Fused
def with_skip(mixed: Tensor, value: Tensor, skip: Tensor) -> Tensor:
    return (mixed + value * skip.float()[:, None]).to(mixed.dtype)


@Fused
def gated_norm(mixed: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Gates [tokens, groups, size], and then normalises each group, in float32."""
    gated = mixed * F.silu(gate.float())
    return (gated * (gated.square().mean(-1, keepdim=True) + eps).rsqrt() * weight).to(mixed.dtype)
