"""Causal attention over packed sequences, with rope from explicit positions."""

import inspect
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from megatron.core.packed_seq_params import PackedSeqParams
from torch.nn.attention.varlen import varlen_attn

from megarl.families.attention import Attention, LatentAttention
from megarl.families.rope import Rope
from megarl.families.wide_heads import FLASH_HEAD_SIZE
from megarl.models import context_parallel
from megarl.models.attention_sinks import FlashArguments, FlashWithSinks, append_sink
from megarl.models.carried import Store
from megarl.models.tiled_attention import Tile, TiledAttention, plan_tiles
from megarl.runtime.fusing import Fused

_FLASH_HAS_GQA = "enable_gqa" in inspect.signature(varlen_attn).parameters  # not in torch 2.11


class Rotation(NamedTuple):
    """Rope's cos and sin, each [tokens, 1, rotated size].

    The first half of `sin` is negated, so swapping halves is the whole rotation.
    """

    cos: torch.Tensor
    sin: torch.Tensor

    @classmethod
    def at(cls, positions: torch.Tensor, frequencies: torch.Tensor, factor: float, dtype: torch.dtype) -> "Rotation":
        """Returns the rotation at `positions`, which is [tokens] or [tokens, frequencies]."""
        angles = positions.view(len(positions), 1, -1).float() * frequencies
        cos, sin = (angles.cos() * factor).to(dtype), (angles.sin() * factor).to(dtype)
        return cls(torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1))


def _rotated(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    size = cos.shape[-1]
    if not size:
        return x
    if size < x.shape[-1]:
        return torch.cat([_rotated(x[..., :size], cos, sin), x[..., size:]], -1)
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin)


@Fused
def rotate_queries(query: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    return _rotated(query, cos, sin)


@Fused
def pair_keys(key: torch.Tensor, value: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """Returns [tokens, heads, 2, head size]: each rotated key beside its value, so that the two move as one."""
    return torch.stack([_rotated(key, cos, sin), value], 2)


@dataclass
class Segments(PackedSeqParams):
    """A micro-batch's attention structure. It is an argument, since recompute and pipelining overwrite module state.

    A segment is a run of queries with the keys that it sees: a prompt with itself, or a response with
    its prompt and itself. Its queries line up with its last keys. Padding has segments of its own.
    """

    query_lengths: list[int] = field(default_factory=list)
    key_lengths: list[int] = field(default_factory=list)
    key_rows: Any = None  # [keys] the token behind each key; a shared prompt appears once for each response
    rotations: dict[Rope, Rotation] = field(default_factory=dict)  # for this context-parallel rank's tokens
    masks: dict[tuple[int, int, int | None], torch.Tensor] = field(default_factory=dict)
    tiles: dict[tuple[int | None, int], list[Tile]] = field(default_factory=dict)
    ids: Any = None  # [1, this context-parallel rank's tokens]
    carried: Store = field(default_factory=Store)
    prompts: list[int | None] = field(default_factory=list)  # for each segment, the one that it continues
    orders: dict[int, Any] = field(default_factory=dict)  # for recurrent blocks, which work out their own
    routes: Any = None
    image_features: Any = None
    images: "Segments | None" = None  # one for each image whose tokens all see each other, with all keys to its end
    query_rows: Any = None  # of those: [queries] the token behind each query

    @property
    def is_causal(self) -> bool:
        return self.query_rows is None


class PackedAttention(torch.nn.Module):
    """Megatron's `core_attention`. Inputs are [tokens, heads, head size]."""

    block: Attention | LatentAttention

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.sinks: torch.nn.Parameter | None = None  # for this tensor-parallel rank's heads

    def forward(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        _: Any,
        packed_seq_params: Segments,
        **__: Any,
    ) -> torch.Tensor:
        segments = packed_seq_params
        rotation = packed_seq_params.rotations[self.block.rope]
        query = context_parallel.to_heads(rotate_queries(query, *rotation))
        pairs = context_parallel.to_heads(pair_keys(key, value, *rotation))
        # One call on gathered keys. Merging a prompt call with a response call would need the gradient of
        # flash attention's log-sum-exp, which torch silently drops.
        key, value = pairs.index_select(0, segments.key_rows).unbind(2)
        attend = flash if query.device.type != "cpu" and query.dtype != torch.float32 else segment_by_segment
        if query.shape[-1] > FLASH_HEAD_SIZE and self.sinks is None:
            attend = in_tiles
        sinks = None if self.sinks is None else self.sinks[context_parallel.own_run(len(self.sinks))]
        mixed = attend(query, key, value, segments, self.block, sinks)
        if images := segments.images:  # a second call, whose result replaces that of their tokens
            key, value = pairs.index_select(0, images.key_rows).unbind(2)
            own = attend(query.index_select(0, images.query_rows), key, value, images, self.block, sinks)
            mixed = mixed.index_copy(0, images.query_rows, own)
        return context_parallel.to_tokens(mixed)


def flash(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    segments: Segments,
    block: Attention | LatentAttention,
    sinks: torch.Tensor | None,
) -> Any:
    window = (block.window - 1 if block.window else -1, 0 if segments.is_causal else -1)
    lengths: Any = segments.cu_seqlens_q, segments.cu_seqlens_kv, segments.max_seqlen_q, segments.max_seqlen_kv
    if sinks is not None:
        return FlashWithSinks.apply(query, key, value, sinks, FlashArguments(lengths, block.scale, window))
    options: dict[str, Any] = {"scale": block.scale, "window_size": window}
    if _FLASH_HAS_GQA:
        options["enable_gqa"] = True
    else:
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    out: Any = varlen_attn(query, key, value, *lengths, **options)
    # Its backward ignores the gradients of its other two outputs, which torch would fill with zeros.
    if isinstance(out.grad_fn, torch.autograd.function.FunctionCtx):
        out.grad_fn.set_materialize_grads(False)
    return out


def in_tiles(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    segments: Segments,
    block: Attention | LatentAttention,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    sharing = query.shape[1] // key.shape[1]
    if (block.window, sharing) not in segments.tiles:
        lengths = segments.query_lengths, segments.key_lengths
        segments.tiles[block.window, sharing] = plan_tiles(*lengths, block.window, segments.is_causal, sharing)
    scale = block.scale or query.shape[-1] ** -0.5
    return TiledAttention.apply(query, key, value, segments.tiles[block.window, sharing], scale)


def segment_by_segment(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    segments: Segments,
    block: Attention | LatentAttention,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """Computes attention without a flash kernel: in float32, and on the CPU.

    Neighbouring segments of one shape share a call, and heads that share keys become rows of one product.
    """
    shapes = zip(segments.query_lengths, segments.key_lengths, strict=True)
    runs = [(len(list(run)), *shape) for shape, run in groupby(shapes)]
    kv_heads = key.shape[1]
    sharing = query.shape[1] // key.shape[1]
    scale = block.scale or query.shape[-1] ** -0.5
    outputs = []
    query_sizes, key_sizes = ([run[0] * run[side] for run in runs] for side in (1, 2))
    parts = query.split(query_sizes), key.split(key_sizes), value.split(key_sizes)
    for (count, queries, keys), q, k, v in zip(runs, *parts, strict=True):
        if (queries, keys, block.window) not in segments.masks:
            positions = torch.arange(keys, device=q.device)
            back = positions[-queries:, None] - positions
            hidden = (((back < 0) & segments.is_causal) | (back >= (block.window or keys))).repeat_interleave(
                sharing, 0
            )
            hidden = F.pad(hidden, (0, 1)) if sinks is not None else hidden
            segments.masks[queries, keys, block.window] = q.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        q = q.view(count, queries, kv_heads, sharing, -1).transpose(1, 2).flatten(2, 3)
        k, v = (x.view(count, keys, kv_heads, -1).transpose(1, 2) for x in (k, v))
        mask = segments.masks[queries, keys, block.window]
        if sinks is not None:
            q, k, v = append_sink(q, k, v, sinks, scale)
        out = F.scaled_dot_product_attention(q, k, v, mask, scale=scale)[..., : query.shape[-1]]
        outputs.append(out.unflatten(2, (queries, sharing)).transpose(1, 2).reshape(-1, *query.shape[1:]))
    return torch.cat(outputs)
