"""Which sequences share a micro-batch, and on which data-parallel rank. It needs their lengths only."""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

from megarl.config.process_grid import ProcessGrid
from megarl.families.architecture import Architecture
from megarl.training.train_sequence import SequenceSize

# A shared prompt's keys are copied for each response. This bounds the copies, however large the group.
KEYS_PER_BUDGET_TOKEN = 8

STATE_COPIES = 3  # of a recurrent state: the one that a run begins with, its gradient, and the kernel's for a chunk

Fits = Callable[[int, int], bool]  # from tokens and keys


@dataclass
class SharedPrompt:
    """Responses to one prompt that share a single pass over it."""

    sequences: list[SequenceSize]

    @property
    def prompt_tokens(self) -> int:
        return self.sequences[0].prompt_tokens

    @cached_property
    def tokens(self) -> int:
        return self.prompt_tokens + sum(sequence.length for sequence in self.sequences)

    @cached_property
    def keys(self) -> int:
        return self.tokens + self.prompt_tokens * len(self.sequences)

    def budgeted(self, per_run: int) -> int:
        """Returns its tokens, with so many more for the prompt and for each response."""
        return self.tokens + per_run * (1 + len(self.sequences))

    def cost(self, pairs_per_token: float) -> float:
        """In tokens' worth of matrix multiplies, attention included."""
        prompt = self.prompt_tokens
        pairs = prompt**2 / 2 + sum(sequence.length * (prompt + sequence.length / 2) for sequence in self.sequences)
        return self.tokens + pairs / pairs_per_token


class _Item(NamedTuple):
    """What must stay in one micro-batch."""

    parts: list[SharedPrompt]
    tokens: int  # as budgeted
    keys: int
    cost: float


def pairs_per_token(arch: Architecture) -> float:
    """How many query-key pairs cost as much as one token's projections."""
    return sum(block.multiplies for block in arch.blocks) / sum(block.pair_multiplies for block in arch.blocks)


@cache
def state_tokens(arch: Architecture) -> int:
    """How many tokens' activations take as much memory as the recurrent state of a run, however short that is."""
    states = ((block.state_bytes(1, 2), 2 * block.activations(1)) for block in arch.blocks)
    return max((math.ceil(STATE_COPIES * state / token) for state, token in states if state), default=0)


def pack(
    sequences: list[SequenceSize], budget: int, grid: ProcessGrid, arch: Architecture, whole_groups: bool = False
) -> list[list[list[SharedPrompt]]]:
    """Returns the contents of each micro-batch of each data-parallel rank.

    Every rank gets equally many micro-batches, some perhaps empty, so the order of collectives never depends on the
    data. What is above the budget and cannot be split goes alone.
    """

    def fits(tokens: int, keys: int) -> bool:
        return tokens <= budget and keys <= KEYS_PER_BUDGET_TOKEN * budget

    pairs = pairs_per_token(arch)
    per_run = state_tokens(arch)

    def item_of(parts: list[SharedPrompt]) -> _Item:
        tokens = sum(part.budgeted(per_run) for part in parts)
        return _Item(parts, tokens, sum(part.keys for part in parts), sum(part.cost(pairs) for part in parts))

    indivisible = _indivisible(sequences, grid.dp, lambda part: fits(part.budgeted(per_run), part.keys), whole_groups)
    items = list(map(item_of, indivisible))
    items.sort(key=lambda item: -item.cost)
    shares = _fill(items, grid.dp, lambda tokens, keys: True)

    count = max(1, *(-(-sum(min(item.tokens, budget) for item in share) // budget) for share in shares))
    if grid.pp > 1:  # stages overlap only across micro-batches
        count = max(count, min(2 * grid.pp, len(items) // grid.dp))
    multiple = grid.pp if grid.virtual_stages > 1 else 1  # the interleaved schedule works in rounds of --pp
    while True:
        count = -(-count // multiple) * multiple
        packed = [_fill(share, count, fits) for share in shares]
        if all(packed):
            return [[[part for item in batch for part in item.parts] for batch in share] for share in packed]
        count += 1 + count // 32


def _indivisible(
    sequences: list[SequenceSize], dp: int, fits: Callable[[SharedPrompt], bool], whole_groups: bool
) -> list[list[SharedPrompt]]:
    groups: dict[Hashable, dict[bytes, list[SequenceSize]]] = defaultdict(lambda: defaultdict(list))
    for sequence in sequences:
        groups[sequence.group][sequence.prompt_digest].append(sequence)
    if whole_groups:
        return [[SharedPrompt(same) for same in group.values()] for group in groups.values()]
    by_prompt = [same for group in groups.values() for same in group.values()]
    fewest = -(-dp // max(1, len(by_prompt)))  # with fewer prompts than ranks, split them so that all have work
    return [[part] for same in by_prompt for part in _split(same, fewest, fits)]


def _split(same_prompt: list[SequenceSize], fewest: int, fits: Callable[[SharedPrompt], bool]) -> list[SharedPrompt]:
    """Returns the fewest even parts that fit."""
    ordered = sorted(same_prompt, key=lambda sequence: -sequence.length)
    count = min(fewest, len(ordered))
    while True:
        heap: list[tuple[int, int, list[SequenceSize]]] = [(0, index, []) for index in range(count)]
        for sequence in ordered:
            tokens, index, members = heap[0]
            members.append(sequence)
            heapq.heapreplace(heap, (tokens + sequence.length, index, members))
        parts = [SharedPrompt(members) for _, _, members in heap]
        if all(len(part.sequences) == 1 or fits(part) for part in parts):
            return parts
        count = min(len(ordered), count + 1 + count // 8)


def _fill(items: list[_Item], count: int, fits: Fits) -> list[list[_Item]]:
    """Puts each item into the cheapest bin so far. Returns nothing if one overflows."""
    heap: list[tuple[float, int, int, int, list[_Item]]] = [(0.0, index, 0, 0, []) for index in range(count)]
    for item in items:
        cost, index, tokens, keys, contents = heap[0]
        if contents and not fits(tokens + item.tokens, keys + item.keys):
            return []
        contents.append(item)
        heapq.heapreplace(heap, (cost + item.cost, index, tokens + item.tokens, keys + item.keys, contents))
    return [entry[-1] for entry in sorted(heap, reverse=True)]
