"""A Gated DeltaNet block in Megatron. Megatron's own cannot begin a response from its prompt's state."""

from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from megatron.core.transformer import ModuleSpec, TransformerLayer, TransformerLayerSubmodules

from megarl import console
from megarl.config.process_grid import ProcessGrid
from megarl.families.architecture import Architecture
from megarl.families.attention import DeltaNet
from megarl.models import context_parallel, delta_rule
from megarl.models.delta_rule import Runs, Steps
from megarl.models.packed_attention import Segments
from megarl.models.parts import Linears, ModelConfig, Norm, ResidualAdd, column, new_parameter, row
from megarl.runtime import device

SYMBOL = "G"
SLOT = "gdn_layer"


def options(block: DeltaNet) -> dict[str, Any]:
    return {}


def spec(block: DeltaNet, linears: Linears) -> ModuleSpec:
    mixer = ModuleSpec(Mixer, params={"block": block})
    return ModuleSpec(
        TransformerLayer, submodules=TransformerLayerSubmodules(input_layernorm=Norm, self_attention=mixer)
    )


def finish(layer: Any, block: DeltaNet) -> None:
    layer.self_attn_bda = ResidualAdd(layer.config, block)


def autotune(arch: Architecture, grid: ProcessGrid, dtype: torch.dtype, trains: bool) -> None:
    """Tune the delta rule's kernels for this model's heads. Follow it with a barrier that has the long timeout.

    On a cold cache this takes minutes. In the first step each pipeline stage would take them in turn, while the
    other ranks wait in a collective.
    """
    block = next((block for block in arch.blocks if isinstance(block, DeltaNet)), None)  # all have the same sizes
    if block is None or not delta_rule.has_kernel(device.current(), dtype):
        return
    console.say("Tuning the DeltaNet kernels. That takes some minutes on a node's first job.")
    ranks = grid.tp * grid.cp
    keys, values = (block.key_heads // ranks, block.key_size), (block.value_heads // ranks, block.value_size)
    delta_rule.autotune(keys, values, dtype, backward=trains)


class Order(NamedTuple):
    """A micro-batch with all prompts first and all responses after them, so that each kind takes one call."""

    prompts: Runs  # padding too
    responses: Runs
    parents: torch.Tensor  # [responses] each one's prompt
    rows: torch.Tensor  # [tokens] the micro-batch's row at each place
    places: torch.Tensor  # [tokens] the reverse
    spaced: torch.Tensor  # rows, with each run led by those that its convolution reads; one past the last for zeros
    convolved: torch.Tensor  # [tokens] where each place is in that convolution's output

    @classmethod
    def of(cls, segments: Segments, history: int) -> "Order":
        lengths = segments.query_lengths
        before = segments.prompts
        *starts, nothing = accumulate(lengths, initial=0)
        prompts = [number for number, prompt in enumerate(before) if prompt is None]
        responses = [number for number, prompt in enumerate(before) if prompt is not None]
        rows = []
        spaced = []
        convolved = []
        at = 0
        for number in prompts + responses:
            prompt = before[number]
            past = range(0) if prompt is None else range(starts[prompt], starts[prompt] + lengths[prompt])
            past = past[max(0, len(past) - history) :]
            rows.append(torch.arange(starts[number], starts[number] + lengths[number]))
            spaced += [torch.full((history - len(past),), nothing), torch.arange(past.start, past.stop), rows[-1]]
            convolved.append(torch.arange(at, at + lengths[number]))
            at += history + lengths[number]
        ranks: dict[int | None, int] = {number: rank for rank, number in enumerate(prompts)}
        parents = torch.tensor([ranks[before[n]] for n in responses], dtype=torch.long)
        order = torch.cat(rows)
        indexes = parents, order, order.argsort(), torch.cat(spaced), torch.cat(convolved)
        first, second = (Runs.of([lengths[number] for number in kind]) for kind in (prompts, responses))
        return cls(first, second, *map(device.upload, indexes))


class Mixer(torch.nn.Module):
    """The Gated DeltaNet token mixer.

    With context parallelism a rank convolves and scans all tokens of some heads, as in attention.
    """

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
        block = self.block
        segments = packed_seq_params
        if block.taps not in segments.orders:
            segments.orders[block.taps] = Order.of(segments, block.taps - 1)
        order = segments.orders[block.taps]
        *wide, gate = self._split(self.inputs(hidden)[0], [*self.sections, self.sections[-1]])
        strength, step = (x.flatten(1) for x in self._split(self.rates(hidden)[0].float(), [len(self.A_log)] * 2))
        decay = -self.A_log.float().exp() * F.softplus(step + self.dt_bias)
        rates = context_parallel.to_heads(torch.stack([decay, strength.sigmoid()], -1)).index_select(0, order.rows)
        inputs = Steps(*self._convolved(wide, order), *rates.unbind(-1))
        cut = sum(order.prompts.lengths)
        mixed, states = delta_rule.scan(inputs.part(slice(cut)), order.prompts)
        if order.responses.lengths:
            begun = states.index_select(0, order.parents)
            mixed = torch.cat([mixed, delta_rule.scan(inputs.part(slice(cut, None)), order.responses, begun)[0]])
        mixed = self.norm(context_parallel.to_tokens(mixed.index_select(0, order.places)))
        return self.output((mixed.flatten(1) * F.silu(gate).flatten(1))[:, None])

    def _split(self, projected: torch.Tensor, sizes: list[int]) -> list[torch.Tensor]:
        """Cuts a projection's [tokens, 1, outputs] into its parts, each [tokens, key heads, size]."""
        if self.block.interleaved:
            by_head = projected.view(len(projected), self.key_heads, -1)
            return list(by_head.split_with_sizes([size // self.key_heads for size in sizes], 2))
        return [part.unflatten(1, (self.key_heads, -1)) for part in projected.squeeze(1).split_with_sizes(sizes, 1)]

    def _convolved(self, wide: list[torch.Tensor], order: Order) -> tuple[torch.Tensor, ...]:
        """Returns the queries, keys and values after the convolution, each [places, heads, size]."""
        by_head = context_parallel.to_heads(torch.cat(wide, 2))
        taps = torch.cat([part.unflatten(0, (self.key_heads, -1)) for part in self.taps.split(self.sections)], 1)
        taps = taps[context_parallel.own_run(self.key_heads)].flatten(0, 1)[:, None]
        spaced = F.pad(by_head.flatten(1), (0, 0, 0, 1)).index_select(0, order.spaced)
        mixed = F.silu(F.conv1d(spaced.T[None], taps, groups=len(taps))[0].T.index_select(0, order.convolved))
        size = self.block.key_size
        query, key, value = mixed.view(by_head.shape).tensor_split([size, 2 * size], -1)
        return query, key, value.reshape(len(value), -1, self.block.value_size)
