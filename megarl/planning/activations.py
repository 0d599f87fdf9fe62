"""The bytes of a pass's activations, by formula. Ranking layouts asks thousands of times, so each answer is kept."""

from functools import cache
from typing import NamedTuple

from megarl.config.process_grid import ProcessGrid
from megarl.families.architecture import Architecture
from megarl.families.wide_heads import TILE_SCORES
from megarl.planning.shard_sizes import carried_width, elements, layer_tokens, widest_in_a_block
from megarl.training.logprobs import KEPT_LOGITS, chunk_entries

IMBALANCE = 1.5  # the tokens that the busiest expert-parallel rank gets, over its even share


class MicroBatchSize(NamedTuple):
    tokens: int  # over all context-parallel ranks
    keys: int
    item_size: int
    on_gpu: bool


@cache
def forward_bytes(arch: Architecture, grid: ProcessGrid, stage: int, batch: MicroBatchSize) -> float:
    """Returns the bytes of a pass without gradients: the largest layer's, and a chunk of the head's logits."""
    tokens = -(-batch.tokens // grid.cp)
    working = _layers(arch, grid, stage, batch)[0] + 3 * tokens * batch.item_size * arch.hidden
    working += tokens * batch.item_size * carried_width(arch, grid.tp) / grid.tp + _tile_bytes(arch, batch)
    if stage == grid.pp - 1 and not arch.value_head:
        entries = min(chunk_entries(tokens, batch.on_gpu), arch.vocab / grid.tp)
        working += (8 if batch.item_size == 4 else 10) * tokens * entries
    return working


@cache
def training_bytes(arch: Architecture, grid: ProcessGrid, stage: int, batch: MicroBatchSize, recomputed: int) -> float:
    """Returns the bytes of a pass with gradients, in which so many layers of each chunk are `recomputed`."""
    size = batch.item_size
    tokens = -(-batch.tokens // grid.cp)
    layers = _layers(arch, grid, stage, batch)
    working = forward_bytes(arch, grid, stage, batch)
    if stage == grid.pp - 1 and not arch.value_head and not arch.logit_cap:
        working += 4 * min(KEPT_LOGITS, tokens * arch.vocab / grid.tp)
    residual = tokens * size * arch.hidden / grid.tp  # sequence parallelism splits it
    in_flight = grid.pp - stage if grid.virtual_stages == 1 else grid.pp * (1 + 1 / grid.virtual_stages)
    longest = max(grid.chunk_layers(arch.layers))
    again = min(len(layers), min(recomputed, longest) * grid.virtual_stages)
    inputs = 1 if recomputed >= longest else arch.blocks_per_layer  # of a layer, or of each of its blocks
    kept = again * inputs * residual + sum(layers[: len(layers) - again])
    kept += tokens * size * carried_width(arch, grid.tp) / grid.tp
    key_gradients = size * batch.keys * max(key for _, key in layer_tokens(arch, grid, stage, IMBALANCE))
    in_the_passes = in_flight * kept + working + key_gradients + _widest_gradient(arch, grid, stage, size)
    return max(in_the_passes, 4 * elements(arch, grid, stage).summed)  # which Megatron then joins for one all-reduce


@cache
def _layers(arch: Architecture, grid: ProcessGrid, stage: int, batch: MicroBatchSize) -> list[float]:
    """Returns the bytes that each of the stage's layers keeps for backward, largest first."""
    tokens = -(-batch.tokens // grid.cp)
    kinds = layer_tokens(arch, grid, stage, IMBALANCE)
    return sorted((batch.item_size * (tokens * own + batch.keys * key) for own, key in kinds.elements()), reverse=True)


def _tile_bytes(arch: Architecture, batch: MicroBatchSize) -> int:
    """Returns the bytes of a tile's scores and probabilities, each with its gradient."""
    scores = batch.tokens * batch.keys * max(block.tiled_heads for block in arch.blocks)
    return min(TILE_SCORES, scores) * 2 * (4 + batch.item_size)


def _widest_gradient(arch: Architecture, grid: ProcessGrid, stage: int, item_size: int) -> float:
    """Returns the bytes of the largest temporary gradient.

    One weight's gradient exists whole before it is added to the buffer; the vocabulary's is the largest.
    """
    if arch.lora:
        return 0.0
    vocabulary = arch.vocab * arch.hidden * (4 + item_size) if stage in (0, grid.pp - 1) else 0
    return max(widest_in_a_block(arch, grid.ep) * item_size, vocabulary) / grid.tp
