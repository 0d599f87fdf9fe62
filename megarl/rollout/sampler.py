"""Spread a step's samples over the engines, drive each engine, and tell every rank what came back."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from megarl.config.grid import Grid
from megarl.console import progress
from megarl.rollout.driver import Driver, Work
from megarl.rollout.engine import Engine
from megarl.runtime import world
from megarl.samples import Sample, Status, groups_of


def assign_holders(samples: list[Sample], grid: Grid) -> None:
    """Each engine gets equally many samples and a like mix of prompt lengths, with groups whole where they can be."""
    groups = sorted(groups_of(samples), key=lambda group: len(group[0].prompt.ids))
    dealt = [sample for engine in range(grid.engines) for group in groups[engine :: grid.engines] for sample in group]
    for place, sample in enumerate(dealt):
        sample.holder = place * grid.engines // len(dealt) * grid.rollout_tp


@dataclass
class Sampler:
    driver: Driver
    grid: Grid

    @property
    def engine(self) -> Engine:
        return self.driver.engine

    def draw(
        self, samples: list[Sample], temperature: float, version: int, on_finish: Callable[[Sample], None]
    ) -> None:
        """Collective. Gives each sample a holder, which gets its tokens and calls `on_finish`."""
        assign_holders(samples, self.grid)
        self.engine.temperature = temperature
        if world.rank() % self.grid.rollout_tp:
            self.driver.follow()
        else:
            self._lead([sample for sample in samples if sample.holder == world.rank()], version, on_finish)
        _share_outcomes(samples, self.driver.rules.settings.makes_own_prompts)

    def _lead(self, mine: list[Sample], version: int, on_finish: Callable[[Sample], None]) -> None:
        limit = self.driver.rules.max_new_tokens
        # Progress is in tokens, since no sample finishes for a long while. One that ends early counts in full.
        with progress("generating tokens", len(mine) * limit) as advance:

            def finished(sample: Sample) -> None:
                advance(limit - sample.chosen_in_all)
                on_finish(sample)

            self.driver.lead(mine, version, finished, advance)

    def collect(self) -> dict[str, float]:
        """Collective. What the engines have done since the last call."""
        works = world.everyones(self.driver.work, patient=False)[:: self.grid.rollout_tp]
        self.driver.work = Work()
        slots = sum(work.steps for work in works) * self.engine.limits.sequences
        prompt_tokens = sum(work.prompt_tokens for work in works)
        return {
            "rollout/engine_steps": max(work.steps for work in works),
            "rollout/occupancy": sum(work.sequences for work in works) / max(1, slots),
            "rollout/cached_share": sum(work.cached_tokens for work in works) / max(1, prompt_tokens),
        }

    def close(self) -> None:
        if self.driver.rules.host:
            self.driver.rules.host.close()


class _Outcome(NamedTuple):
    rows: list[tuple[int, int, list[int] | None]]  # length, chosen tokens, and a prompt that is not the data's
    status: Status
    turns: int
    calls: dict[str, Any]


def _share_outcomes(samples: list[Sample], with_prompts: bool) -> None:
    distinct: dict[tuple[int, ...], list[int]] = {}  # so that equal prompts travel once

    def outcome(sample: Sample) -> _Outcome:
        prompts = [
            distinct.setdefault(tuple(r.prompt.ids), r.prompt.ids) if with_prompts else None for r in sample.rows
        ]
        rows = [(row.length, row.chosen, ids) for row, ids in zip(sample.rows, prompts, strict=True)]
        return _Outcome(rows, sample.status, sample.turns, sample.calls)

    mine = {number: outcome(sample) for number, sample in enumerate(samples) if sample.holder == world.rank()}
    for theirs in world.everyones(mine, patient=False):
        for number in theirs.keys() - mine.keys():
            sample, (rows, status, turns, calls) = samples[number], theirs[number]
            sample.turns, sample.calls = turns, calls
            sample.later_rows = [Sample(sample.key, sample.prompt, sample.holder) for _ in rows[1:]]
            for row, (length, chosen, ids) in zip(sample.rows, rows, strict=True):
                row.length, row.chosen, row.status = length, chosen, status
                row.prompt = row.prompt if ids is None else replace(row.prompt, ids=ids)
