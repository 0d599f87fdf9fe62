"""Spread a step's samples over the engines, drive each engine, and tell every rank what came back."""

from collections.abc import Callable
from dataclasses import dataclass

from megarl.config.grid import Grid
from megarl.config.rollout import RolloutSettings
from megarl.console import progress
from megarl.rollout.engine import Engine, Request
from megarl.runtime import world
from megarl.samples import Sample, Tokens, groups_of


def assign_holders(samples: list[Sample], grid: Grid) -> None:
    """Each engine gets equally many samples and a like mix of prompt lengths, with groups whole where they can be."""
    groups = sorted(groups_of(samples), key=lambda group: len(group[0].prompt.ids))
    dealt = [sample for engine in range(grid.engines) for group in groups[engine :: grid.engines] for sample in group]
    for place, sample in enumerate(dealt):
        sample.holder = place * grid.engines // len(dealt) * grid.rollout_tp


@dataclass
class Sampler:
    engine: Engine
    grid: Grid
    settings: RolloutSettings

    def draw(
        self, samples: list[Sample], temperature: float, version: int, on_finish: Callable[[Sample], None]
    ) -> None:
        """Collective. Gives each sample a holder, which gets its tokens and calls `on_finish`."""
        assign_holders(samples, self.grid)
        engine, rank, limit = self.engine, world.rank(), self.settings.max_new_tokens
        mine = [n for n, sample in enumerate(samples) if sample.holder == rank - rank % self.grid.rollout_tp]
        engine.temperature = temperature
        for number in mine:
            sample = samples[number]
            engine.submit(Request(number, sample.prompt.ids, sample.key.seed(self.settings.seed), limit))
        # Progress is in tokens, since no sample finishes for a long while. One that ends early counts in full.
        with progress("generating tokens", len(mine) * limit) as advance:
            while engine.busy:
                for reply in engine.step():
                    advance(limit - len(reply.ids))
                    if (sample := samples[reply.number]).holder == rank:
                        sample.finish(Tokens.drawn(reply.ids, reply.logprobs, version), reply.status)
                        on_finish(sample)
                advance(engine.drawn)
        _share_outcomes(samples)


def _share_outcomes(samples: list[Sample]) -> None:
    mine = {n: (s.length, s.chosen, s.status) for n, s in enumerate(samples) if s.holder == world.rank()}
    for theirs in world.everyones(mine, patient=False):
        for number, outcome in theirs.items():
            sample = samples[number]
            sample.length, sample.chosen, sample.status = outcome
