"""Causal attention over packed sequences, with rope from explicit positions."""

import inspect
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.packed_seq_params import PackedSeqParams
from torch.nn.attention.varlen import varlen_attn

from megarl.families.architecture import Architecture

_FLASH_HAS_GQA = "enable_gqa" in inspect.signature(varlen_attn).parameters  # not in torch 2.11


@dataclass
class Segments(PackedSeqParams):
    """Travels with its micro-batch, because recompute and pipelining would overwrite module state.

    A segment is a run of queries with the keys that it sees: a prompt with itself, or a response with
    its prompt and itself. Its queries line up with its last keys. Tokens after the last one are padding.
    """

    query_lengths: list[int] = field(default_factory=list)
    key_lengths: list[int] = field(default_factory=list)
    key_rows: Any = None  # [keys] the token behind each key; a shared prompt appears once for each response
    cos: Any = None  # [tokens, 1, head size]
    sin: Any = None
    window: int | None = None
    masks: dict[tuple[int, int], torch.Tensor] = field(default_factory=dict)


def rope_frequencies(arch: Architecture) -> tuple[torch.Tensor, float]:
    """[head size / 2] angles for each position, and the factor on cos and sin."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = arch.hf_config.rope_parameters
    if rope["rope_type"] == "default":
        return 1.0 / rope["rope_theta"] ** (torch.arange(0, arch.head_size, 2).float() / arch.head_size), 1.0
    return ROPE_INIT_FUNCTIONS[rope["rope_type"]](arch.hf_config)


class PackedAttention(torch.nn.Module):
    """Megatron's `core_attention`. Inputs are [tokens, heads, head size]."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def forward(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        _: Any,
        packed_seq_params: Segments,
        **__: Any,
    ) -> torch.Tensor:
        segments, padded = packed_seq_params, len(query)
        tokens = sum(segments.query_lengths)
        query = _rotate(query[:tokens] if tokens < padded else query, segments)
        key = _rotate(key[:tokens] if tokens < padded else key, segments)
        # One call on gathered keys. Merging a prompt call with a response call would need the gradient of
        # flash attention's log-sum-exp, which torch silently drops.
        key, value = key.index_select(0, segments.key_rows), value.index_select(0, segments.key_rows)
        attend = flash if query.device.type != "cpu" and query.dtype != torch.float32 else segment_by_segment
        out = attend(query, key, value, segments)
        return F.pad(out, (0, 0, 0, 0, 0, padded - tokens)) if tokens < padded else out


def _rotate(x: torch.Tensor, segments: Segments) -> torch.Tensor:
    """The first half of `sin` is negated, so swapping the halves is the whole rotation."""
    return torch.addcmul(x * segments.cos, x.roll(x.shape[-1] // 2, -1), segments.sin)


def flash(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, segments: Segments) -> Any:
    options: dict[str, Any] = {"window_size": (segments.window - 1 if segments.window else -1, 0)}  # 0: causal
    if _FLASH_HAS_GQA:
        options["enable_gqa"] = True
    else:
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    starts = segments.cu_seqlens_q, segments.cu_seqlens_kv
    return varlen_attn(query, key, value, *starts, segments.max_seqlen_q, segments.max_seqlen_kv, **options)


def segment_by_segment(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, segments: Segments) -> torch.Tensor:
    """The same result where there is no flash kernel: in float32, and on the CPU.

    Neighbouring segments of one shape share a call, and heads that share keys become rows of one product.
    """
    shapes = zip(segments.query_lengths, segments.key_lengths, strict=True)
    runs = [(len(list(run)), *shape) for shape, run in groupby(shapes)]
    kv_heads, sharing, outputs = key.shape[1], query.shape[1] // key.shape[1], []
    query_sizes, key_sizes = ([run[0] * run[side] for run in runs] for side in (1, 2))
    parts = query.split(query_sizes), key.split(key_sizes), value.split(key_sizes)
    for (count, queries, keys), q, k, v in zip(runs, *parts, strict=True):
        if (queries, keys) not in segments.masks:
            positions = torch.arange(keys, device=q.device)
            back = positions[-queries:, None] - positions
            hidden = ((back < 0) | (back >= (segments.window or keys))).repeat_interleave(sharing, 0)
            segments.masks[queries, keys] = q.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        q = q.view(count, queries, kv_heads, sharing, -1).transpose(1, 2).flatten(2, 3)
        k, v = (x.view(count, keys, kv_heads, -1).transpose(1, 2) for x in (k, v))
        out = F.scaled_dot_product_attention(q, k, v, segments.masks[queries, keys])
        outputs.append(out.unflatten(2, (queries, sharing)).transpose(1, 2).reshape(-1, *query.shape[1:]))
    return torch.cat(outputs)
