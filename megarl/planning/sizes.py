"""How many elements a rank holds. Ranking layouts asks thousands of times, so each answer is kept."""

from collections import Counter
from functools import cache

from megarl.config.grid import Grid
from megarl.families.architecture import Architecture
from megarl.families.catalog import catalog
from megarl.families.feed_forwards import Experts
from megarl.weights.layouts import engine_layout, trainer_vocab


@cache
def _by_kind(arch: Architecture, tp: int) -> Counter[tuple[int, bool, bool, bool]]:
    """On one TP rank, by layer and by whether they are trained, an expert's, or a tied copy."""
    found: Counter[tuple[int, bool, bool, bool]] = Counter()
    for weight in catalog(arch):
        rows = trainer_vocab(arch, tp) if weight.cut == "vocab" else sum(rows for _, rows in weight.parts)
        size = rows * max(1, weight.cols) // (1 if weight.cut == "whole" else tp)
        found[weight.layer, weight.trained, weight.expert is not None, weight.is_tied_copy] += size
    return found


@cache
def elements(arch: Architecture, grid: Grid, stage: int) -> tuple[int, int, float]:
    """On one rank of a stage: all weights, trained weights, and those whose optimizer state it keeps."""
    layers, weights, trained, kept = grid.layers_on(stage, arch.layers), 0, 0, 0.0
    for (layer, is_trained, is_expert, is_tied_copy), size in _by_kind(arch, grid.tp).items():
        if layer in layers and not (is_tied_copy and grid.pp == 1):
            held = size // grid.ep if is_expert else size
            weights, trained, kept = weights + held, trained + is_trained * held, kept + is_trained * size / grid.copies
    return weights, trained, kept


@cache
def engine_elements(arch: Architecture, tp: int) -> int:
    return engine_layout(arch, tp, 0).elements


@cache
def widest_in_a_block(arch: Architecture) -> int:
    return max(w.cols * sum(rows for _, rows in w.parts) for block in arch.blocks for w in block.weights())


@cache
def engine_token(arch: Architecture, tp: int) -> tuple[int, float]:
    """A token's part of the cache, and its activations in the widest block."""
    return sum(b.engine_cache(tp) for b in arch.blocks), max(b.engine_activations(tp) for b in arch.blocks)


@cache
def engine_state(arch: Architecture, tp: int) -> int:
    return sum(block.state(tp) for block in arch.blocks)


@cache
def layer_tokens(arch: Architecture, grid: Grid, stage: int, imbalance: float) -> Counter[tuple[float, int]]:
    """A stage's layers, counted by what they keep for each of a rank's tokens and for each gathered key."""
    layers = dict.fromkeys(grid.layers_on(stage, arch.layers), (0.0, 0))
    for block in arch.blocks_in(set(layers)):
        own = block.activations(grid.tp) * (imbalance if grid.ep > 1 and isinstance(block, Experts) else 1)
        token, key = layers[block.layer]
        layers[block.layer] = token + own + 2.5 * arch.hidden / grid.tp, key + block.cache(grid.tp, grid.cp)
    return Counter(layers.values())
