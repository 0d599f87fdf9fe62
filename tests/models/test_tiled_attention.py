"""Attention in tiles, against its definition."""

from itertools import accumulate
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megarl.families.wide_heads import TILE_SCORES
from megarl.models import tiled_attention
from megarl.models.tiled_attention import TiledAttention, plan_tiles
from tests.training.test_packing import by_definition

SEGMENTS = st.lists(st.tuples(st.integers(1, 20), st.integers(0, 20)), min_size=1, max_size=5)  # queries, earlier keys


def outputs_and_gradients(segments, window=None, is_causal=True, kv_heads=2, dtype=torch.float32):
    """Those of the tiles, and those of the definition in float64."""
    lengths = [queries for queries, _ in segments], [queries + earlier for queries, earlier in segments]
    torch.manual_seed(0)
    query, d_output = torch.randn(2, sum(lengths[0]), 4, 6).to(dtype)
    key, value = torch.randn(sum(lengths[1]), kv_heads, 2, 6).to(dtype).unbind(2)
    starts = [torch.tensor([0, *accumulate(side)], dtype=torch.int32) for side in lengths]
    tiles = plan_tiles(*lengths, window, is_causal, 4 // kv_heads)
    window_size = (window - 1 if window else -1, 0 if is_causal else -1)
    found = []
    for attend, kind in (
        (lambda *inputs: TiledAttention.apply(*inputs, tiles, 0.7), dtype),
        (lambda *inputs: by_definition(*inputs, *starts, *map(max, lengths), window_size, True, 0.7), torch.float64),
    ):
        inputs = [x.detach().to(kind).requires_grad_() for x in (query, key, value)]
        output = attend(*inputs)
        found.append([x.double() for x in (output, *torch.autograd.grad(output, inputs, d_output.to(kind)))])
    return found


@given(SEGMENTS, st.sampled_from([None, 1, 7]), st.booleans(), st.sampled_from([1, 2, 4]), st.integers(1, 3000))
def test_any_tiling_gives_the_same(segments, window, is_causal, kv_heads, limit):
    with mock.patch.multiple(tiled_attention, TILE_SCORES=limit, MASKED_SCORES=limit // 4):
        torch.testing.assert_close(*outputs_and_gradients(segments, window, is_causal, kv_heads), atol=2e-5, rtol=0)


def test_bfloat16_is_within_its_rounding():
    for got, wanted in zip(*outputs_and_gradients([(30, 0), (9, 30)], dtype=torch.bfloat16), strict=True):
        assert (got - wanted).norm() < 2**-7 * wanted.norm()


@pytest.mark.parametrize(
    ("queries", "keys", "most_tiles"),
    [([131072], [131072], 2200), ([8000] + [20] * 64, [8000] + [8020] * 64, 50), ([100] * 160, [100] * 160, 25)],
    ids=["long", "shared prompt", "short"],
)
def test_tiles_are_small_and_few(queries, keys, most_tiles):
    tiles = plan_tiles(queries, keys, None, True, 8)
    largest = max(8 * len(tile.seen) * (tile.keys.stop - tile.keys.start) for tile in tiles)
    assert largest < 1.01 * TILE_SCORES and len(tiles) <= most_tiles


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        self.elements = max([self.elements, *(x.numel() for x in tree_leaves(result) if torch.is_tensor(x))])
        return result


def test_a_device_holds_no_more_scores_than_a_tiles():
    """On tensors without values, which take the GPU's branches. All scores would be 16 times a tile's."""
    query, key, value = (
        torch.empty(8192, heads, 512, dtype=torch.bfloat16, device="meta", requires_grad=True) for heads in (8, 1, 1)
    )
    tiles = [tile._replace(seen=tile.seen.to("meta")) for tile in plan_tiles([8192], [8192], None, True, 8)]
    saved = []
    with Largest() as largest, torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        TiledAttention.apply(query, key, value, tiles, 1.0).backward(query.detach())
    assert largest.elements < 1.01 * TILE_SCORES and len(saved) == 3
