"""Which samples share a micro-batch, and on which data-parallel rank. It needs their lengths only."""

import heapq
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from megarl.config.process_grid import ProcessGrid
from megarl.families.architecture import Architecture
from megarl.samples import Sample, groups_of

# A shared prompt's keys are copied for each response. This bounds the copies, however large the group.
KEYS_PER_BUDGET_TOKEN = 8


@dataclass
class Bundle:
    """Responses to one prompt that share a single pass over it."""

    samples: list[Sample]

    @property
    def prompt_tokens(self) -> int:
        return len(self.samples[0].prompt.ids)

    @cached_property
    def tokens(self) -> int:
        return self.prompt_tokens + sum(sample.length for sample in self.samples)

    @cached_property
    def keys(self) -> int:
        return self.tokens + self.prompt_tokens * len(self.samples)

    def cost(self, pairs_per_token: float) -> float:
        """In tokens' worth of matrix multiplies, attention included."""
        prompt = self.prompt_tokens
        pairs = prompt**2 / 2 + sum(sample.length * (prompt + sample.length / 2) for sample in self.samples)
        return self.tokens + pairs / pairs_per_token


def pairs_per_token(arch: Architecture) -> float:
    """How many query-key pairs cost as much as one token's projections."""
    return sum(block.multiplies for block in arch.blocks) / sum(block.pair_multiplies for block in arch.blocks)


def pack(samples: list[Sample], budget: int, grid: ProcessGrid, arch: Architecture) -> list[list[list[Bundle]]]:
    """[dp rank][micro-batch] -> bundles. Every rank gets equally many micro-batches, some perhaps empty,
    so the sequence of collectives never depends on the data. A sample above the budget goes alone."""
    pairs = pairs_per_token(arch)

    def fits(tokens: int, keys: int) -> bool:
        return tokens <= budget and keys <= KEYS_PER_BUDGET_TOKEN * budget

    groups = [same for group in groups_of(samples) for same in _by_prompt(group)]
    fewest = -(-grid.dp // max(1, len(groups)))  # with fewer groups than ranks, split them so that all have work
    bundles = [bundle for group in groups for bundle in _split(group, fewest, fits)]
    bundles.sort(key=lambda bundle: -bundle.cost(pairs))
    shares = _fill(bundles, grid.dp, pairs, lambda tokens, keys: True)

    count = max(1, *(-(-sum(min(bundle.tokens, budget) for bundle in share) // budget) for share in shares))
    if grid.pp > 1:  # stages overlap only across micro-batches
        count = max(count, min(2 * grid.pp, len(bundles) // grid.dp))
    multiple = grid.pp if grid.virtual_stages > 1 else 1  # the interleaved schedule works in rounds of --pp
    while True:
        count = -(-count // multiple) * multiple
        packed = [_fill(share, count, pairs, fits) for share in shares]
        if all(packed):
            return packed
        count += 1 + count // 32


def _by_prompt(group: list[Sample]) -> list[list[Sample]]:
    """An environment or an agent may give the episodes of one group different prompts, and the engine other experts."""
    if all(sample.prompt is group[0].prompt and not sample.prompt_routing for sample in group):
        return [group]
    found: dict[tuple[object, ...], list[Sample]] = {}
    for sample in group:
        found.setdefault((sample.prompt_routing or "", sample.image_keys, *sample.prompt.ids), []).append(sample)
    return list(found.values())


def _split(group: list[Sample], fewest: int, fits: Callable[[int, int], bool]) -> list[Bundle]:
    """The fewest even parts that fit."""
    ordered, parts = sorted(group, key=lambda sample: -sample.length), min(fewest, len(group))
    while True:
        heap: list[tuple[int, int, list[Sample]]] = [(0, index, []) for index in range(parts)]
        for sample in ordered:
            tokens, index, members = heap[0]
            members.append(sample)
            heapq.heapreplace(heap, (tokens + sample.length, index, members))
        bundles = [Bundle(members) for _, _, members in heap]
        if all(len(bundle.samples) == 1 or fits(bundle.tokens, bundle.keys) for bundle in bundles):
            return bundles
        parts = min(len(group), parts + 1 + parts // 8)


def _fill(bundles: list[Bundle], count: int, pairs: float, fits: Callable[[int, int], bool]) -> list[list[Bundle]]:
    """Each bundle goes to the cheapest bin so far. Returns nothing if one overflows."""
    heap: list[tuple[float, int, int, int, list[Bundle]]] = [(0.0, index, 0, 0, []) for index in range(count)]
    for bundle in bundles:
        cost, index, tokens, keys, contents = heap[0]
        tokens, keys = tokens + bundle.tokens, keys + bundle.keys
        if contents and not fits(tokens, keys):
            return []
        contents.append(bundle)
        heapq.heapreplace(heap, (cost + bundle.cost(pairs), index, tokens, keys, contents))
    return [entry[-1] for entry in sorted(heap, reverse=True)]
