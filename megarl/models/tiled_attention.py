"""Attention for heads that are too wide for flash attention, in memory that is linear in the length.

A tile is a run of queries with all of their keys. Its scores exist only while it is worked on, and backward computes
them again. At this width the products outweigh writing the scores out. Torch's memory-efficient kernel takes such
heads too, but only with a copy of the keys and values for every head that shares them.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from megarl.families.wide_heads import TILE_SCORES
from megarl.runtime import device
from megarl.runtime.fp32_matmul import add_product, product
from megarl.runtime.fusing import Fused

MASKED_SCORES = 1 << 22  # the most in a tile: they take about as long as starting another tile's kernels
ALIGNMENT = 8  # of a tile's keys. cuBLAS's fast kernels take rows of whole multiples of 16 bytes


class Tile(NamedTuple):
    queries: slice
    keys: slice
    seen: Tensor  # [queries, 2, 1]: each query's first and last key, counted from the tile's first


def plan_tiles(
    query_lengths: Sequence[int], key_lengths: Sequence[int], window: int | None, is_causal: bool, sharing: int
) -> list[Tile]:
    """Cuts the segments' queries into tiles. Short segments share one. `sharing` heads read each KV head."""
    stops = np.repeat(np.cumsum(key_lengths), query_lengths)
    own = np.arange(len(stops)) - np.repeat(np.cumsum(query_lengths), query_lengths) + stops
    first = stops - np.repeat(key_lengths, query_lengths)
    first = np.maximum(first, own + 1 - window) if window else first
    last = own if is_causal else stops - 1
    seen = np.stack([first, last], 1)
    runs = []
    for queries in _query_runs(first, last, sharing):
        width = -(-int(last[queries.stop - 1] + 1 - first[queries.start]) // ALIGNMENT) * ALIGNMENT
        stop = min(int(first[queries.start]) + width, int(stops[-1]))
        keys = slice(max(0, stop - width), stop)
        seen[queries] -= keys.start
        runs.append((queries, keys))
    uploaded = device.upload(torch.from_numpy(seen[:, :, None]))
    return [Tile(queries, keys, uploaded[queries]) for queries, keys in runs]


def _query_runs(first: np.ndarray, last: np.ndarray, sharing: int) -> Iterator[slice]:
    """Yields the longest runs of queries that keep within both limits, or else single queries."""
    longest = math.isqrt(2 * MASKED_SCORES // sharing) + 1  # the triangle above the diagonal allows no more
    start = 0
    while start < len(first):
        ends = last[start : start + longest] + 1
        scores = sharing * np.arange(1, len(ends) + 1) * (ends - first[start])
        masked = scores - sharing * np.cumsum(ends - first[start : start + longest])
        count = max(1, int(((scores <= TILE_SCORES) & (masked <= MASKED_SCORES)).sum()))
        yield slice(start, start + count)
        start += count


def _softmax(scores: Tensor, seen: Tensor, scale: float) -> Tensor:
    columns = torch.arange(scores.shape[-1], device=scores.device)
    is_hidden = (columns < seen[:, :1]) | (columns > seen[:, 1:])
    return (scores * scale).masked_fill_(is_hidden, -torch.inf).softmax(-1)


@Fused
def probabilities(scores: Tensor, seen: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    """`scores` is [queries, heads that share the keys, keys], in float32."""
    return _softmax(scores, seen, scale).to(dtype)


@Fused
def score_gradients(
    scores: Tensor, d_probabilities: Tensor, seen: Tensor, scale: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Returns the probabilities, and the gradient of the scores."""
    found = _softmax(scores, seen, scale)
    d_scores = (d_probabilities - (found * d_probabilities).sum(-1, keepdim=True)).mul_(found).mul_(scale)
    return found.to(dtype), d_scores.to(dtype)


def _each_head(tiles: list[Tile], heads: int, kv_heads: int) -> Iterator[tuple[Any, Any, Tensor]]:
    """Yields the index of each tile's queries and that of its keys, for one KV head at a time, and its `seen`."""
    sharing = heads // kv_heads
    for tile in tiles:
        for head in range(kv_heads):
            yield (tile.queries, slice(head * sharing, (head + 1) * sharing)), (tile.keys, head), tile.seen


class TiledAttention(torch.autograd.Function):
    """Inputs are [tokens, heads, head size]. Heads that share keys become rows of one product."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, tiles: list[Tile], scale: float) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.tiles = tiles
        ctx.scale = scale
        output = torch.empty_like(query)
        for queries, keys, seen in _each_head(tiles, query.shape[1], key.shape[1]):
            shape = query[queries].shape
            scores = product(query[queries].flatten(0, 1), key[keys].T).unflatten(0, shape[:2])
            weights = probabilities(scores, seen, scale, query.dtype).flatten(0, 1)
            output[queries] = (weights @ value[keys]).view(shape)
            del scores, weights
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> Any:
        query, key, value = ctx.saved_tensors
        d_query = torch.empty_like(query)
        d_key = key.new_zeros(key.shape, dtype=torch.float32)
        d_value = torch.zeros_like(d_key)
        for queries, keys, seen in _each_head(ctx.tiles, query.shape[1], key.shape[1]):
            shape = query[queries].shape
            rows = query[queries].flatten(0, 1)
            d_rows = d_output[queries].flatten(0, 1)
            scores = product(rows, key[keys].T).unflatten(0, shape[:2])
            d_weights = product(d_rows, value[keys].T).view_as(scores)
            weights, d_scores = score_gradients(scores, d_weights, seen, ctx.scale, query.dtype)
            d_query[queries] = (d_scores.flatten(0, 1) @ key[keys]).view(shape)
            add_product(d_key[keys], d_scores.flatten(0, 1).T, rows)
            add_product(d_value[keys], weights.flatten(0, 1).T, d_rows)
            del scores, d_weights, weights, d_scores
        return d_query, d_key.to(key.dtype), d_value.to(value.dtype), None, None
