"""Spread samples over the engines, drive each engine, and tell every rank what came back."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import batched
from typing import Any, NamedTuple

from megarl.config.process_grid import ProcessGrid
from megarl.console import progress
from megarl.rollout.driver import Driver, Work
from megarl.rollout.engine import Engine
from megarl.rollout.episode import Rules
from megarl.rollout.history import History
from megarl.runtime import world
from megarl.samples import Sample, Status, groups_of

OnFinish = Callable[[Sample], None]


def assign_owners(samples: list[Sample], grid: ProcessGrid) -> None:
    """Each engine gets equally many samples and a like mix of prompt lengths, with groups whole where they can be."""
    groups = sorted(groups_of(samples), key=lambda group: len(group[0].prompt.ids))
    dealt = [sample for engine in range(grid.engines) for group in groups[engine :: grid.engines] for sample in group]
    for place, sample in enumerate(dealt):
        sample.owner = place * grid.engines // len(dealt) * grid.rollout_tp


@dataclass
class Sampler:
    engine: Engine
    grid: ProcessGrid
    rules: Rules
    work: Work = field(default_factory=Work)

    def draw(self, samples: list[Sample], temperature: float, version: int, on_finish: OnFinish) -> None:
        """Collective, until all have finished. Each gets a owner, which gets its tokens and calls `on_finish`."""
        limit, share = self.rules.max_new_tokens, -(-len(samples) // self.grid.engines)
        # Progress is in tokens, since no sample finishes for a long while. One that ends early counts in full.
        with progress("generating tokens", share * limit) as advance:

            def finished(sample: Sample) -> None:
                advance(limit - sample.chosen_in_all)
                on_finish(sample)

            crew = Crew(self, finished)
            crew.start(temperature, version)
            if self.grid.engines == 1 or share <= crew.full_load:
                assign_owners(samples, self.grid)
                for sample in samples:
                    crew.give(sample, [])
            else:  # engines take groups as they empty
                queue = deque(groups_of(samples))
                while queue:
                    while queue and crew.has_room:
                        crew.deal(queue.popleft())
                    crew.run_a_little(advance)
            crew.run_to_the_end(advance)

    def collect(self) -> dict[str, float]:
        """Collective. What the engines have done since the last call."""
        works, self.work = world.everyones(self.work, patient=False)[:: self.grid.rollout_tp], Work()
        slots = sum(work.steps for work in works) * self.engine.limits.sequences
        prompt_tokens = sum(work.prompt_tokens for work in works)
        return {
            "rollout/engine_steps": max(work.steps for work in works),
            "rollout/occupancy": sum(work.sequences for work in works) / max(1, slots),
            "rollout/cached_share": sum(work.cached_tokens for work in works) / max(1, prompt_tokens),
        }

    def close(self) -> None:
        if self.rules.host:
            self.rules.host.close()


class _Row(NamedTuple):
    length: int
    chosen: int
    prompt_ids: list[int] | None  # if they are not the data's
    prompt_routing: str | None
    image_keys: tuple[str, ...]


class _Outcome(NamedTuple):
    rows: list[_Row]
    status: Status
    turns: int
    calls: dict[str, Any]


class Crew:
    """The samples that are under way, on all engines. Every rank makes the same calls, and so knows the same.

    Engines compare notes after a number of their steps, never after a time, so the same job deals the same way.
    """

    def __init__(self, sampler: Sampler, on_finish: OnFinish) -> None:
        self.sampler, self.grid, self.rules = sampler, sampler.grid, sampler.rules
        self.driver = Driver(sampler.engine, sampler.rules, on_finish)
        self.under_way: list[Sample] = []
        self.loads = [0] * self.grid.engines
        self.leads = world.rank() % self.grid.rollout_tp == 0
        # A few wait in each engine, to take the places that come free before the next deal.
        sequences = sampler.engine.limits.sequences
        self.full_load = 2 * sequences if self.rules.settings.has_episodes else sequences + -(-sequences // 4)

    def start(self, temperature: float, version: int) -> None:
        """Before any run with new weights."""
        self.sampler.engine.temperature, self.driver.version, self.driver.work = temperature, version, self.sampler.work

    @property
    def has_room(self) -> bool:
        return min(self.loads) < self.full_load

    def deal(self, group: list[Sample]) -> list[History]:
        """To the emptiest engine, whole if an engine can run it whole. The histories fill on their owners."""
        histories: list[History] = []
        for part in batched(group, self.sampler.engine.limits.sequences):
            owner = self.loads.index(min(self.loads)) * self.grid.rollout_tp
            for sample in part:
                sample.owner = owner
                histories.append(self.give(sample, []))
        return histories

    def give(self, sample: Sample, history: History) -> History:
        """To the owner that it has."""
        self.under_way.append(sample)
        self.loads[sample.owner // self.grid.rollout_tp] += 1
        if sample.owner == world.rank():
            self.driver.add(sample, history)
        return history

    def run_a_little(self, on_tokens: Callable[[int], Any] = lambda count: None) -> None:
        steps = max(2, min(16, self.rules.max_new_tokens // 64))
        self._together(lambda: self.driver.run(steps, on_tokens))

    def run_to_the_end(self, on_tokens: Callable[[int], Any]) -> None:
        self._together(lambda: self.driver.run(None, on_tokens))

    def catch_up(self) -> None:
        self._together(self.driver.catch_up)

    def pause(self) -> None:
        self._together(self.driver.pause)

    def _together(self, lead: Callable[[], None]) -> None:
        if self.leads:
            lead()
        else:
            self.driver.follow()
        distinct: dict[tuple[int, ...], list[int]] = {}  # so that equal prompts travel once
        mine = {n: self._outcome(s, distinct) for n, s in enumerate(self.under_way) if s.status is not Status.RUNNING}
        for theirs in world.everyones(mine, patient=False):
            for number, outcome in theirs.items():
                self.loads[self.under_way[number].owner // self.grid.rollout_tp] -= 1
                if number not in mine:
                    _note(self.under_way[number], outcome)
        self.under_way = [sample for sample in self.under_way if sample.status is Status.RUNNING]

    def _outcome(self, sample: Sample, distinct: dict[tuple[int, ...], list[int]]) -> _Outcome:
        rows = []
        for row in sample.rows:
            ids = row.prompt.ids
            shared = distinct.setdefault(tuple(ids), ids) if self.rules.settings.makes_own_prompts else None
            rows.append(_Row(row.length, row.chosen, shared, row.prompt_routing, row.image_keys))
        return _Outcome(rows, sample.status, sample.turns, sample.calls)


def _note(sample: Sample, outcome: _Outcome) -> None:
    sample.turns, sample.calls = outcome.turns, outcome.calls
    sample.later_rows = [Sample(sample.key, sample.prompt, sample.owner) for _ in outcome.rows[1:]]
    for row, told in zip(sample.rows, outcome.rows, strict=True):
        row.length, row.chosen, row.status = told.length, told.chosen, outcome.status
        row.prompt = row.prompt if told.prompt_ids is None else replace(row.prompt, ids=told.prompt_ids)
        row.prompt_routing, row.image_keys = told.prompt_routing, told.image_keys
