"""What a rank of an engine holds: weights, activations and cache. Each answer is kept, for ranking layouts."""

import math
from collections import Counter
from functools import cache

from megarl.families.architecture import Architecture
from megarl.families.feed_forwards import Experts
from megarl.families.weight_spec import Weight
from megarl.weights.layouts import engine_shard, engine_weights

GPU_BLOCK_TOKENS = 64  # vLLM's CacheConfig.DEFAULT_BLOCK_SIZE
STEPS_IN_FLIGHT = 2  # since vLLM schedules a step ahead
STATES_A_SEQUENCE = 2  # with prefix caching: the running one, and the one at the last block's end


@cache
def _weights_by_shape(arch: Architecture) -> list[list[Weight]]:
    """Returns the engine's weights in lists of those that it cuts and stores alike."""
    alike: dict[object, list[Weight]] = {}
    for weight in engine_weights(arch):
        rows = tuple(rows for _, rows in weight.parts)
        key = (rows, weight.cols, weight.cut, weight.kv_heads, weight.takes_fp8, weight.expert is None)
        alike.setdefault(key, []).append(weight)
    return list(alike.values())


@cache
def engine_weight_bytes(arch: Architecture, tp: int, dp: int, item_size: int) -> int:
    """Returns the bytes of a rank's weights, with --rollout-tp `tp` and --rollout-dp `dp`."""
    total = 0
    for weights in _weights_by_shape(arch):
        first = weights[0]
        shard = engine_shard(arch, first, tp, 0, dp)
        held = len(weights) // (tp * dp) if dp > 1 and first.expert is not None else len(weights)
        in_fp8 = arch.engine_fp8 and first.takes_fp8
        total += held * shard.rows * (shard.cols + 4 if in_fp8 else shard.cols * item_size)  # 4 for the row's scale
    return total


@cache
def engine_activations(arch: Architecture, tp: int, dp: int) -> float:
    """Returns the engine's activations for each of a replica's tokens, in the widest block."""
    widest = max(block.engine_activations(tp) for block in arch.blocks)
    return max([widest, *(dp * _spread_activations(block) for block in arch.expert_blocks if dp > 1)])


def _spread_activations(block: Experts) -> int:
    """Returns those of a token that any replica brings to whole experts: it in and out, and the Triton workspaces."""
    hidden = block.expert_hidden
    workspaces = max(block.width, hidden) + max((block.matrices - 1) * block.width, hidden)
    return 2 * hidden + block.per_token * workspaces


@cache
def cache_block_tokens(arch: Architecture, tp: int, item_size: int, base: int, fp8_cache: bool = False) -> int:
    """Returns a cache block's tokens: the least multiple of `base` whose page can hold a layer's recurrent state.

    That is `_align_hybrid_block_size` in vLLM's platforms/interface.py, which needs a built model. Where narrower
    layers have more tokens in a page, a block is whole pages of every layer.
    """
    state = max(block.state_bytes(tp, item_size) for block in arch.blocks)
    page_tokens = base * max(1, math.ceil(state / (base * _page_token_bytes(arch, tp, item_size, fp8_cache))))
    return page_tokens * math.lcm(*_page_lengths(arch, tp).values())


def _page_lengths(arch: Architecture, tp: int) -> dict[int, int]:
    """Returns, by a layer's cache for one token, how many times the widest layer's tokens its page holds.

    All pages are equally large. One that the layer's tokens would not fill exactly is padded instead.
    """
    widths = {block.engine_cache(tp) for block in arch.blocks} - {0}
    return {width: 1 if max(widths) % width else max(widths) // width for width in widths}


@cache
def sequence_cache_bytes(
    arch: Architecture,
    tp: int,
    item_size: int,
    block_tokens: int,
    tokens: int,
    fp8_cache: bool = False,
    step_tokens: int = 1,
) -> int:
    """Returns what a sequence of so many tokens takes of vLLM's cache, in whole pages.

    Layers of a kind are put in groups of one size, and the last of each kind is padded (v1/core/kv_cache_planning.py).
    A layer with a window keeps only that, and the tokens of the steps in flight, of which each has `step_tokens`.
    """
    kinds = Counter(
        (block.engine_cache(tp), getattr(block, "window", None))
        for block in arch.blocks
        if block.owns_cache and (block.engine_cache(tp) or block.state_bytes(tp, item_size))
    )
    lengths = _page_lengths(arch, tp)
    shortest = block_tokens // math.lcm(*lengths.values())  # of the pages, in tokens

    def pages(width: int, window: int | None) -> int:
        if not width:
            return STATES_A_SEQUENCE + (step_tokens > 1)  # a prefill also stores the state at a block's end within it
        page_tokens = shortest * lengths[width]
        if not window:
            return math.ceil(tokens / page_tokens)
        return math.ceil(min(tokens, window - 1 + STEPS_IN_FLIGHT * step_tokens) / page_tokens) + 1

    fewest = min(kinds.values())
    most = max(kinds.values())
    group = most if most < 1.5 * fewest else fewest
    total = sum(math.ceil(layers / group) * group * pages(*kind) for kind, layers in kinds.items())
    return total * shortest * _page_token_bytes(arch, tp, item_size, fp8_cache)


def _page_token_bytes(arch: Architecture, tp: int, item_size: int, fp8_cache: bool) -> int:
    """A recurrent state keeps its own types in an FP8 cache. Only keys and values shrink."""
    return (1 if fp8_cache else item_size) * max(block.engine_cache(tp) for block in arch.blocks)
