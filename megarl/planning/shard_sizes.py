"""How many elements a rank holds. Ranking layouts asks thousands of times, so each answer is kept."""

import math
from collections import Counter
from functools import cache

from megarl.config.process_grid import ProcessGrid
from megarl.families.architecture import Architecture
from megarl.families.feed_forwards import Experts
from megarl.families.model_weights import model_weights
from megarl.weights.layouts import engine_layout, trainer_vocab

GPU_BLOCK_TOKENS = 64  # vLLM's CacheConfig.DEFAULT_BLOCK_SIZE
STATES_A_SEQUENCE = 2  # with prefix caching: the running one, and the one at the last block's end


@cache
def _by_kind(arch: Architecture, tp: int) -> Counter[tuple[int, bool, bool, bool]]:
    """Returns one TP rank's elements, by layer and by whether they are trained, an expert's, or a tied copy."""
    found: Counter[tuple[int, bool, bool, bool]] = Counter()
    for weight in model_weights(arch):
        rows = trainer_vocab(arch, tp) if weight.cut == "vocab" else sum(rows for _, rows in weight.parts)
        size = rows * max(1, weight.cols) // (1 if weight.cut == "whole" else tp)
        found[weight.layer, weight.trained, weight.expert is not None, weight.is_tied_copy] += size
    return found


@cache
def elements(arch: Architecture, grid: ProcessGrid, stage: int) -> tuple[int, int, float]:
    """Returns the elements on one rank of a stage: all, the trained, and those whose optimizer state it keeps."""
    layers = grid.layers_on(stage, arch.layers)
    weights = 0
    trained = 0
    kept = 0.0
    for (layer, is_trained, is_expert, is_tied_copy), size in _by_kind(arch, grid.tp).items():
        if layer in layers and not (is_tied_copy and grid.pp == 1):
            held = size // grid.ep if is_expert else size
            weights += held
            trained += is_trained * held
            kept += is_trained * size / grid.copies
    return weights, trained, kept


@cache
def engine_elements(arch: Architecture, tp: int) -> int:
    return engine_layout(arch, tp, 0).elements


@cache
def widest_in_a_block(arch: Architecture, ep: int) -> int:
    """Returns the elements of any block's largest parameter. A rank's experts are stacked into one parameter."""
    weights = (weight for block in arch.blocks for weight in block.weights() if not weight.expert)
    return max(w.cols * sum(r for _, r in w.parts) * (1 if w.expert is None else arch.experts // ep) for w in weights)


@cache
def engine_activations(arch: Architecture, tp: int) -> float:
    """Returns the engine's activations for one token, in the widest block."""
    return max(block.engine_activations(tp) for block in arch.blocks)


@cache
def cache_block_tokens(arch: Architecture, tp: int, item_size: int, base: int) -> int:
    """Returns a cache block's tokens: the least multiple of `base` whose page can hold a layer's recurrent state.

    That is `_align_hybrid_block_size` in vLLM's platforms/interface.py, which needs a built model.
    """
    state = max(block.state_bytes(tp, item_size) for block in arch.blocks)
    return base * max(1, math.ceil(state / (base * _page_token_bytes(arch, tp, item_size))))


@cache
def sequence_cache_bytes(arch: Architecture, tp: int, item_size: int, block_tokens: int, tokens: int) -> int:
    """Returns what a sequence of so many tokens takes of vLLM's cache, in whole pages.

    Layers of a kind are put in groups of one size, and the last of each kind is padded (v1/core/kv_cache_planning.py).
    """
    kinds = Counter(
        (bool(block.engine_cache(tp)), getattr(block, "window", None))
        for block in arch.blocks
        if block.engine_cache(tp) or block.state_bytes(tp, item_size)
    )
    fewest, most = min(kinds.values()), max(kinds.values())
    group = most if most < 1.5 * fewest else fewest
    pages = sum(
        math.ceil(layers / group) * group * (math.ceil(tokens / block_tokens) if has_keys else STATES_A_SEQUENCE)
        for (has_keys, _), layers in kinds.items()
    )
    return pages * block_tokens * _page_token_bytes(arch, tp, item_size)


def _page_token_bytes(arch: Architecture, tp: int, item_size: int) -> int:
    return item_size * max(block.engine_cache(tp) for block in arch.blocks)


@cache
def layer_tokens(arch: Architecture, grid: ProcessGrid, stage: int, imbalance: float) -> Counter[tuple[float, int]]:
    """Returns a stage's layers, counted by what they keep for each of a rank's tokens and for each gathered key."""
    layers = dict.fromkeys(grid.layers_on(stage, arch.layers), (0.0, 0))
    for block in arch.blocks_in(set(layers)):
        own = block.activations(grid.tp) * (imbalance if grid.ep > 1 and isinstance(block, Experts) else 1)
        token, key = layers[block.layer]
        layers[block.layer] = token + own + 2.5 * arch.hidden / grid.tp, key + block.cache(grid.tp, grid.cp)
    return Counter(layers.values())
