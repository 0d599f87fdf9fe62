"""How many elements a rank of the trainer holds. Ranking layouts asks thousands of times, so each answer is kept."""

from collections import Counter
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from megarl.config.process_grid import ProcessGrid
from megarl.families.architecture import Architecture
from megarl.families.blocks import Block
from megarl.families.feed_forwards import Experts
from megarl.families.model_weights import model_weights, parameter_count
from megarl.weights.layouts import trainer_vocab


class Elements(NamedTuple):
    """On one rank."""

    weights: int
    trained: int
    optimized: float  # those whose optimizer state it keeps
    trained_experts: int
    summed: int  # trained ones that every TP rank holds whole, whose gradients are summed over those ranks


@cache
def trainer_grid(grid: ProcessGrid) -> ProcessGrid:
    """Returns the grid without its engines, so that layouts that differ only in those share their answers."""
    return replace(grid, rollout_tp=1, rollout_dp=1)


@cache
def block_kinds(arch: Architecture) -> list[tuple[Block, int]]:
    """Returns each distinct block, with how often the model has it."""
    return list(Counter(replace(block, layer=0) for block in arch.blocks).items())


@cache
def adapted_tensors(arch: Architecture) -> list[int]:
    """Returns the elements of each Hugging Face tensor that lies in a fused projection with a LoRA adapter."""
    weights = model_weights(arch) if arch.lora else ()
    adapted = {weight.name.removesuffix("lora.down") + "weight" for weight in weights if weight.is_adapter}
    return [weight.cols * rows for weight in weights if weight.name in adapted for _, rows in weight.parts]


@cache
def adapted_share(arch: Architecture) -> float:
    return sum(adapted_tensors(arch)) / parameter_count(arch) if arch.lora else 0.0


@cache
def _by_kind(arch: Architecture, tp: int) -> Counter[tuple[int, bool, bool, bool, bool]]:
    """Returns one TP rank's elements, by layer and by whether they are trained, an expert's, a tied copy, or whole."""
    found: Counter[tuple[int, bool, bool, bool, bool]] = Counter()
    for weight in model_weights(arch):
        rows = trainer_vocab(arch, tp) if weight.cut == "vocab" else sum(rows for _, rows in weight.parts)
        size = rows * max(1, weight.cols) // (1 if weight.cut == "whole" else tp)
        kind = weight.layer, weight.trained, weight.expert is not None, weight.is_tied_copy, weight.cut == "whole"
        found[kind] += size
    return found


@cache
def elements(arch: Architecture, grid: ProcessGrid, stage: int) -> Elements:
    layers = grid.layers_on(stage, arch.layers)
    weights = 0
    trained = 0
    optimized = 0.0
    trained_experts = 0
    summed = 0
    for (layer, is_trained, is_expert, is_tied_copy, is_whole), size in _by_kind(arch, grid.tp).items():
        if layer in layers and not (is_tied_copy and grid.pp == 1):
            held = size // grid.ep if is_expert else size
            weights += held
            trained += is_trained * held
            optimized += is_trained * size / grid.copies
            trained_experts += is_trained * is_expert * held
            summed += is_trained * is_whole * (grid.tp > 1) * held
    return Elements(weights, trained, optimized, trained_experts, summed)


@cache
def widest_in_a_block(arch: Architecture, ep: int) -> int:
    """Returns the elements of any block's largest parameter. A rank's experts are stacked into one parameter."""
    weights = (weight for block, _ in block_kinds(arch) for weight in block.weights() if not weight.expert)
    return max(w.cols * sum(r for _, r in w.parts) * (1 if w.expert is None else arch.experts // ep) for w in weights)


@cache
def carried_width(arch: Architecture, tp: int) -> int:
    """Returns the width of all that blocks read of earlier ones, for each of a rank's own tokens."""
    return sum(read.width for read in {block.carried(tp) for block in arch.blocks} if read)


@cache
def layer_tokens(arch: Architecture, grid: ProcessGrid, stage: int, imbalance: float) -> Counter[tuple[float, int]]:
    """Returns a stage's layers, counted by what they keep for each of a rank's tokens and for each gathered key."""
    layers = dict.fromkeys(grid.layers_on(stage, arch.layers), (0.0, 0))
    for block in arch.blocks_in(set(layers)):
        own = block.activations(grid.tp) * (imbalance if grid.ep > 1 and isinstance(block, Experts) else 1)
        token, key = layers[block.layer]
        layers[block.layer] = token + own + 2.5 * arch.hidden / grid.tp, key + block.cache(grid.tp, grid.cp)
    return Counter(layers.values())
