"""Spread a step's prompts over the engines, and tell every rank what came back."""

import hashlib
from collections.abc import Callable

import torch

from megarl.config.grid import Grid
from megarl.rollout.engine import Engine, Request
from megarl.runtime import world
from megarl.samples import Prompt, Sample, groups_of


def sample_seed(*key: int) -> int:
    """Hashed, because neighbouring seeds share samples in vLLM."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest()) >> 1


def assign_holders(samples: list[Sample], grid: Grid) -> None:
    """Each engine gets equally many samples and a like mix of prompt lengths, with groups whole where they can be."""
    groups = sorted(groups_of(samples), key=lambda group: len(group[0].prompt.ids))
    dealt = [sample for engine in range(grid.engines) for group in groups[engine :: grid.engines] for sample in group]
    for place, sample in enumerate(dealt):
        sample.holder = place * grid.engines // len(dealt) * grid.rollout_tp


def draw(
    engine: Engine,
    grid: Grid,
    prompts: dict[int, Prompt],
    count: int,
    temperature: float,
    seed: tuple[int, int],
    on_finish: Callable[[Sample], None],
) -> list[Sample]:
    """Collective. `prompts` is by group number and `seed` is (run seed, step). The holder calls `on_finish`."""
    samples = [Sample(group, prompt, holder=0) for group, prompt in prompts.items() for _ in range(count)]
    assign_holders(samples, grid)
    rank = world.rank()
    mine = [(place, sample) for place, sample in enumerate(samples) if sample.holder == rank - rank % grid.rollout_tp]
    requests = [Request(s.prompt.ids, sample_seed(*seed, s.group, s.prompt.row, place % count)) for place, s in mine]
    outcomes = [(0, 0)] * len(samples)
    for number, response, stopped in engine.generate(requests, temperature):
        place, sample = mine[number]
        if sample.holder == rank:
            sample.response, sample.stopped = response, stopped
            outcomes[place] = len(response.ids), int(stopped)
            on_finish(sample)
    for sample, (length, ended) in zip(samples, world.total(torch.tensor(outcomes)).tolist(), strict=True):
        sample.length, sample.stopped = length, bool(ended)
    return samples
