"""A Gated DeltaNet block in Megatron. Megatron's own cannot begin a response from its prompt's state."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer import ModuleSpec

from megarl import console
from megarl.config.process_grid import ProcessGrid
from megarl.families.architecture import Architecture
from megarl.families.attention import DeltaNet
from megarl.models import delta_rule, recurrence
from megarl.models.delta_rule import Steps
from megarl.models.packed_attention import Segments
from megarl.models.parts import Linears, ModelConfig, Norm, ResidualAdd, column, mixer_spec, new_parameter, row
from megarl.models.recurrence import Order
from megarl.runtime import device

SYMBOL = "G"
SLOT = "gdn_layer"


def options(block: DeltaNet) -> dict[str, Any]:
    return {}


def spec(block: DeltaNet, linears: Linears) -> ModuleSpec:
    return mixer_spec(Mixer, block)


def finish(layer: Any, block: DeltaNet) -> None:
    layer.self_attn_bda = ResidualAdd(layer.config, block)


def autotune(arch: Architecture, grid: ProcessGrid, dtype: torch.dtype, trains: bool) -> None:
    """Tune the delta rule's kernels for this model's heads. Follow it with a barrier that has the long timeout.

    On a cold cache this takes minutes. In the first step each pipeline stage would take them in turn, while the
    other ranks wait in a collective.
    """
    block = next((block for block in arch.blocks if isinstance(block, DeltaNet)), None)  # all have the same sizes
    if block is None or not recurrence.has_kernel(device.current(), dtype):
        return
    console.say("Tuning the DeltaNet kernels. That takes some minutes on a node's first job.")
    ranks = grid.tp * grid.cp
    keys, values = (block.key_heads // ranks, block.key_size), (block.value_heads // ranks, block.value_size)
    delta_rule.autotune(keys, values, dtype, backward=trains)


class Mixer(torch.nn.Module):
    """The Gated DeltaNet token mixer."""

    def __init__(self, config: ModelConfig, block: DeltaNet, **_: Any) -> None:
        super().__init__()
        tp = config.tensor_model_parallel_size
        dtype = config.params_dtype
        self.block = block
        self.key_heads = block.key_heads // tp
        self.sections = [block.keys // tp, block.keys // tp, block.values // tp]
        self.inputs = column(config, block.hidden, block.channels + block.values)
        self.rates = column(config, block.hidden, 2 * block.value_heads)
        self.taps = new_parameter(dtype, block.channels // tp, block.taps)
        self.A_log, self.dt_bias = (new_parameter(dtype, block.value_heads // tp) for _ in range(2))
        self.norm = Norm(config, block.value_size, config.layernorm_epsilon, plain=True)
        self.output = row(config, block.values, block.hidden)

    def forward(self, hidden: torch.Tensor, packed_seq_params: Segments, **_: Any) -> Any:
        """Returns the block's output for `hidden`, which is [this rank's tokens, 1, width]."""
        order = Order.of(packed_seq_params, self.block.taps)
        *wide, gate = self._split(self.inputs(hidden)[0], [*self.sections, self.sections[-1]])
        strength, step = (x.flatten(1) for x in self._split(self.rates(hidden)[0].float(), [len(self.A_log)] * 2))
        decay = -self.A_log.float().exp() * F.softplus(step + self.dt_bias)
        rates = order.to_places(torch.stack([decay, strength.sigmoid()], -1))
        mixed = order.scan(delta_rule.scan, Steps(*self._convolved(wide, order), *rates.unbind(-1)))
        mixed = self.norm(order.to_tokens(mixed))
        return self.output((mixed.flatten(1) * F.silu(gate).flatten(1))[:, None])

    def _split(self, projected: torch.Tensor, sizes: list[int]) -> list[torch.Tensor]:
        """Cuts a projection's [tokens, 1, outputs] into its parts, each [tokens, key heads, size]."""
        if self.block.interleaved:
            by_head = projected.view(len(projected), self.key_heads, -1)
            return list(by_head.split_with_sizes([size // self.key_heads for size in sizes], 2))
        return [part.unflatten(1, (self.key_heads, -1)) for part in projected.squeeze(1).split_with_sizes(sizes, 1)]

    def _convolved(self, wide: list[torch.Tensor], order: Order) -> tuple[torch.Tensor, ...]:
        """Returns the queries, keys and values after the convolution, each [places, heads, size]."""
        taps = torch.cat([part.unflatten(0, (self.key_heads, -1)) for part in self.taps.split(self.sections)], 1)
        size = self.block.key_size
        query, key, value = order.convolve(torch.cat(wide, 2), taps).tensor_split([size, 2 * size], -1)
        return query, key, value.reshape(len(value), -1, self.block.value_size)
