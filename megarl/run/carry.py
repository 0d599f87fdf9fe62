"""With --max-staleness, generation stops once a step's worth of groups has finished, and the rest are carried on."""

import json
import math
from dataclasses import dataclass
from functools import partial
from typing import Any

from megarl import console
from megarl.reward_types import RewardContext
from megarl.rollout.history import History, PastTurn
from megarl.rollout.sampler import Crew
from megarl.run.job import Job
from megarl.run.store import CARRIED
from megarl.runtime import world
from megarl.samples import Key, Sample, Status, has_signal


@dataclass(eq=False)
class Group:
    position: int  # in the stream of prompts
    due: int  # the last step that may train it
    samples: list[Sample]
    histories: list[History]  # each filled on its sample's owner
    screened: bool = False  # dynamic sampling has kept it
    scored: bool = False

    @property
    def is_finished(self) -> bool:
        return all(sample.status is not Status.RUNNING for sample in self.samples)


def choose(groups: list[Group], count: int, step: int) -> list[Group] | None:
    """The oldest `count` that have finished, or None if this step must wait.

    It must if that would leave later steps more groups due than they can train. So none is ever dropped.
    """
    chosen = [group for group in groups if group.is_finished][:count]
    left = sorted(group.due for group in set(groups) - set(chosen))
    in_time = all(place < (due - step) * count for place, due in enumerate(left))
    all_oldest = chosen == groups[:count]  # which is the best that can be done, should the settings have changed
    return chosen if len(chosen) == min(count, len(groups)) and (in_time or all_oldest) else None


class Carrier:
    """The groups that have begun and not been trained, oldest first. Every rank has the same."""

    def __init__(self, job: Job, context: RewardContext) -> None:
        self.job, self.config, self.progress = job, job.config, job.progress
        self.crew = Crew(job.sampler, partial(job.scorer.begin, context=context))
        self.groups: list[Group] = []
        if self.progress.carried:
            self._restore()

    def gather(self, context: RewardContext) -> tuple[list[Group], list[Group]]:
        """Collective. This step's groups, and those that dynamic sampling dropped. It empties the engine."""
        count, step, dropped = self.config.prompts_per_step, self.progress.step + 1, list[Group]()
        self.crew.start(self.config.temperature, self.progress.step)
        with console.progress("finishing groups", count) as advance:
            shown = 0
            while True:
                self._begin_more()
                chosen = choose(self.groups, count, step) if self._has_begun_enough() else None
                if unscreened := self._to_screen(is_needed=chosen is not None):
                    dropped += self._screen(unscreened, context, self.config.resample_rounds * count - len(dropped))
                elif chosen is not None:
                    break
                else:
                    self.job.offload.hand_to_engine()  # a sharded reward model may have had the GPU
                    self.crew.run_a_little()
                    advance(more := max(0, min(count, sum(group.is_finished for group in self.groups)) - shown))
                    shown += more
        self.crew.pause()
        self.groups = [group for group in self.groups if group not in chosen]
        self.progress.carried = len(self.groups)
        return chosen, dropped

    def _has_begun_enough(self) -> bool:
        return len(self.groups) >= self.config.prompts_per_step or not self._may_begin()

    def _may_begin(self) -> bool:
        """Every group that has begun must be trained within --max-staleness steps."""
        window = (self.config.max_staleness + 1) * self.config.prompts_per_step
        return len(self.groups) < window and self.progress.position < self.job.prepared.prompt_limit

    def _begin_more(self) -> None:
        config, progress, size = self.config, self.progress, len(self.job.prepared.prompts)
        while self.crew.has_room and self._may_begin():
            due = progress.step + 1 + config.max_staleness
            if not config.resample_rounds:  # and by the step that ends its epoch
                ahead = len(self.groups) + size - progress.position % size
                due = min(due, progress.step + math.ceil(ahead / config.prompts_per_step))
            samples = self._samples(progress.position, config.samples_per_prompt)
            self.groups.append(Group(progress.position, due, samples, self.crew.deal(samples)))
            progress.position += 1

    def _samples(self, position: int, count: int) -> list[Sample]:
        """With the keys, and so the seeds, that they would have if every step waited."""
        (prompt,) = self.job.prepared.prompts.take(position, 1, self.config.seed)
        step, group = divmod(position, self.config.prompts_per_step)
        return [Sample(Key(step + 1, group, prompt.row, number), prompt) for number in range(count)]

    def _to_screen(self, is_needed: bool) -> list[Group]:
        """Scoring holds up the engines, so it waits until the step could end, or until they lack new groups."""
        lacks_groups = self.crew.has_room and not self.job.scorer.sharded
        if not self.config.resample_rounds or not (is_needed or lacks_groups):
            return []
        return [group for group in self.groups if group.is_finished and not group.screened]

    def _screen(self, groups: list[Group], context: RewardContext, may_drop: int) -> list[Group]:
        if self.job.scorer.sharded:
            self.crew.pause()
        self.score(groups, context)
        tied = [group for group in groups if not has_signal(group.samples)][:may_drop]
        self.groups = [group for group in self.groups if group not in tied]
        for group in groups:
            group.screened = True
        return tied

    def score(self, groups: list[Group], context: RewardContext, is_last: bool = False) -> None:
        if samples := [sample for group in groups if not group.scored for sample in group.samples]:
            self.job.scorer.finish(samples, context, self.job.offload.leave_engine if is_last else None)
        for group in groups:
            group.scored = True

    def stored(self) -> str:
        """Collective. The text of a checkpoint's file, on rank 0."""
        mine = {
            (group.position, number): [turn.plain() for turn in history]
            for group in self.groups
            for number, history in enumerate(group.histories)
            if group.samples[number].owner == world.rank()
        }
        turns = {key: plain for part in world.to_first(mine) for key, plain in part.items()}
        groups: list[dict[str, Any]] = []
        for group in self.groups if world.rank() == 0 else ():
            engines = [sample.owner // self.crew.grid.rollout_tp for sample in group.samples]
            samples = [{"engine": engine, "turns": turns[group.position, n]} for n, engine in enumerate(engines)]
            stored = {"position": group.position, "due": group.due, "screened": group.screened, "samples": samples}
            groups.append(stored | {"seeded_by_group": group.samples[0].starts_with_group})
        return json.dumps(groups)

    def _restore(self) -> None:
        grid, checkpoint = self.crew.grid, self.job.prepared.checkpoint
        assert checkpoint
        for stored in json.loads((checkpoint / CARRIED).read_text()):
            samples, histories = self._samples(stored["position"], len(stored["samples"])), []
            for sample, entry in zip(samples, stored["samples"], strict=True):
                sample.owner = entry["engine"] % grid.engines * grid.rollout_tp
                sample.starts_with_group = stored.get("seeded_by_group", False)
                turns = entry["turns"] if sample.owner == world.rank() else []
                histories.append(self.crew.give(sample, [PastTurn.of(turn) for turn in turns]))
            self.groups.append(Group(stored["position"], stored["due"], samples, histories, stored["screened"]))
        self.crew.catch_up()
