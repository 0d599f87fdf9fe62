"""The rollout buffer: it starts groups of episodes, scores those that finish, and hands each step its share.

With --max-staleness 0 a step waits for every group that it starts. Otherwise more are started, the step takes the first
to finish, and the rest are carried on.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from megarl import console
from megarl.algorithms.advantages import overlong_penalty
from megarl.algorithms.failure_rewards import with_floors
from megarl.config.algorithm import AlgorithmSettings
from megarl.config.rollout import RolloutSettings
from megarl.data.prompts import Prompts
from megarl.reporting.metrics import rollout_metrics
from megarl.reporting.reporter import Reporter
from megarl.reward_types import RewardContext
from megarl.rewards.scorer import Scorer
from megarl.rl import carried_groups
from megarl.rl.carried_groups import CarriedGroup
from megarl.rollout.dispatcher import Submission
from megarl.rollout.generator import Generator
from megarl.run.length import RunLength
from megarl.runtime.phase_timers import Phases
from megarl.runtime.ranks import RankGroup
from megarl.trajectories import Group, RolloutRequest, SampleKey, ScoredTrajectory, Trajectory, rewards_differ


@dataclass(eq=False)
class PendingGroup:
    """A group that has begun and has not been trained."""

    position: int  # in the stream of prompts
    due: int  # the last step that may train it
    submissions: list[Submission]
    is_kept: bool = False  # by dynamic sampling
    scored: Group | None = None

    @property
    def is_finished(self) -> bool:
        return all(submission.result for submission in self.submissions)


def choose(groups: list[PendingGroup], count: int, step: int) -> list[PendingGroup] | None:
    """Returns the oldest `count` that have finished, or None if this step must wait.

    It must if that would leave later steps more groups due than they can train. So none is ever dropped.
    """
    chosen = [group for group in groups if group.is_finished][:count]
    left = sorted(group.due for group in set(groups) - set(chosen))
    in_time = all(place < (due - step) * count for place, due in enumerate(left))
    all_oldest = chosen == groups[:count]  # which is the best that can be done, should the settings have changed
    return chosen if len(chosen) == min(count, len(groups)) and (in_time or all_oldest) else None


class RolloutBuffer:
    """Every call is collective, and every rank holds the same groups."""

    def __init__(
        self,
        generator: Generator,
        scorer: Scorer,
        prompts: Prompts,
        length: RunLength,
        reward_context: Callable[[], RewardContext],
        reporter: Reporter,
        checkpoint: Path | None,
        phases: Phases,
        ranks: RankGroup,
        *,
        rollout: RolloutSettings,
        algorithm: AlgorithmSettings,
    ) -> None:
        self.generator = generator
        self.scorer = scorer
        self.prompts = prompts
        self.length = length
        self.progress = length.progress
        self.reward_context = reward_context
        self.context = reward_context()  # as it was when this step began
        self.reporter = reporter
        self.checkpoint = checkpoint
        self.phases = phases
        self.ranks = ranks
        self.rollout = rollout
        self.algorithm = algorithm
        self.carries = bool(rollout.max_staleness or self.progress.carried)
        self.pending: list[PendingGroup] = []  # oldest first
        self.finished: list[Group] = []  # in this step, whether they are trained or not

    def take(self) -> tuple[list[ScoredTrajectory], dict[str, float]]:
        """Returns the next step's samples, with their penalties applied, and the metrics of all that it generated."""
        self.finished = []
        self.context = self.reward_context()
        groups = self._gather(self.rollout.prompts_per_step)
        if self.algorithm.resample_rounds and not self.carries:
            groups = self._resample(groups)
        generated = [sample for group in self.finished for sample in group]
        self.reporter.log_errors(self.progress.step + 1, generated)
        self.scorer.end_step()
        samples = with_floors([self._penalized(sample) for group in groups for sample in group])
        metrics = rollout_metrics(generated) | self.generator.collect_metrics() | self._staleness(samples)
        return samples, metrics | {"groups/trained": len(groups)}

    def _gather(self, count: int) -> list[Group]:
        """Runs the engines until `count` groups can be taken, and leaves them empty."""
        dropped: list[PendingGroup] = []
        with console.progress("finishing groups", count) as advance:
            shown = 0
            while True:
                self._start_groups(count)
                has_enough = len(self.pending) >= count or not self._may_start(count)
                chosen = choose(self.pending, count, self.progress.step + 1) if has_enough else None
                if unfiltered := self._to_filter(step_could_end=chosen is not None):
                    dropped += self._drop_tied(unfiltered, self.algorithm.resample_rounds * count - len(dropped))
                elif chosen is not None:
                    break
                else:
                    self.generator.poll(until_finished=not self.carries)
                    done = min(count, sum(group.is_finished for group in self.pending))
                    advance(max(0, done - shown))
                    shown = max(shown, done)
        self.generator.pause()
        self.pending = [group for group in self.pending if group not in chosen]
        self.progress.carried = len(self.pending)
        self._score(chosen)
        groups = [self._finish(group) for group in chosen + dropped]
        return groups[: len(chosen)] or groups[-1:]

    def _may_start(self, count: int) -> bool:
        """Every group that has begun must be trained within --max-staleness steps."""
        return len(self.pending) < (self.rollout.max_staleness + 1) * count and self.length.prompts_left > 0

    def _start_groups(self, count: int) -> None:
        """Groups that will all be waited for start together. Others start one by one, as the engines have room."""
        while self._may_start(count) and (self.generator.has_room or not self.carries):
            size = self.rollout.samples_per_prompt
            at_once = 1 if self.carries else int(min(count, self.length.prompts_left))
            positions = range(self.progress.position, self.progress.position + at_once)
            requests = [request for position in positions for request in self._requests(position, size)]
            submissions = self.generator.submit(requests, self._begin_scoring, balance=not self.carries)
            for number, position in enumerate(positions):
                own = submissions[number * size : (number + 1) * size]
                self.pending.append(PendingGroup(position, self._due(position), own))
            self.progress.position += at_once

    def _requests(self, position: int, size: int) -> list[RolloutRequest]:
        """A carried group has the keys, and so the seeds, that it would have if every step waited."""
        (prompt,) = self.prompts.take(position, 1, self.rollout.seed)
        if self.carries:
            step, group = divmod(position, self.rollout.prompts_per_step)
        else:
            step, group = self.progress.step, len(self.finished) + position - self.progress.position
        keys = (SampleKey(step + 1, group, prompt.row, number) for number in range(size))
        return [RolloutRequest.for_row(prompt, key, self.rollout.seed) for key in keys]

    def _due(self, position: int) -> int:
        due = self.progress.step + 1 + self.rollout.max_staleness
        if self.algorithm.resample_rounds:
            return due
        ahead = len(self.pending) + len(self.prompts) - position % len(self.prompts)  # groups, to its epoch's end
        return min(due, self.progress.step + math.ceil(ahead / self.rollout.prompts_per_step))

    def _begin_scoring(self, trajectory: Trajectory) -> None:
        self.scorer.begin(trajectory, self._context_now())

    def _context_now(self) -> RewardContext:
        return replace(self.context, epoch=self.progress.position / len(self.prompts))

    def _score(self, groups: list[PendingGroup]) -> None:
        unscored = [group for group in groups if group.scored is None]
        headers = [one.result for group in unscored for one in group.submissions if one.result]
        with self.phases.timed("scoring"):
            samples = iter(self.scorer.finish(headers, self._context_now()) if headers else ())
        for group in unscored:
            group.scored = [next(samples) for _ in group.submissions]

    def _finish(self, group: PendingGroup) -> Group:
        """Returns its samples as the next group of this step."""
        place = {"step": self.progress.step + 1, "group": len(self.finished)}
        samples = [replace(s, request=replace(s.request, key=s.key._replace(**place))) for s in group.scored or ()]  # type: ignore[arg-type]
        self.finished.append(samples)
        return samples

    # Dynamic sampling replaces groups whose rewards are all equal: in rounds if the step waits, else as they finish.

    def _resample(self, last_round: list[Group]) -> list[Group]:
        wanted = self.rollout.prompts_per_step
        for _ in range(self.algorithm.resample_rounds):
            missing = wanted - sum(map(rewards_differ, self.finished))
            if missing > 0 and self.length.prompts_left > 0:
                last_round = self._gather(min(wanted, 2 * missing))
        return list(filter(rewards_differ, self.finished))[:wanted] or last_round

    def _to_filter(self, step_could_end: bool) -> list[PendingGroup]:
        """Scoring holds up the engines, so it waits until the step could end, or until they lack new groups."""
        lacks_groups = self.generator.has_room and not self.scorer.sharded
        if not (self.carries and self.algorithm.resample_rounds) or not (step_could_end or lacks_groups):
            return []
        return [group for group in self.pending if group.is_finished and not group.is_kept]

    def _drop_tied(self, groups: list[PendingGroup], limit: int) -> list[PendingGroup]:
        if self.scorer.sharded:  # a reward model needs the GPU
            self.generator.pause()
        self._score(groups)
        tied = [group for group in groups if not rewards_differ(group.scored or [])][:limit]
        self.pending = [group for group in self.pending if group not in tied]
        for group in groups:
            group.is_kept = True
        return tied

    def _penalized(self, sample: ScoredTrajectory) -> ScoredTrajectory:
        share = overlong_penalty(sample.sampled_tokens, self.rollout.max_new_tokens, self.algorithm.overlong_share)
        if sample.failed or not share:
            return sample
        return replace(sample, reward=sample.reward - self.algorithm.overlong_penalty * share)

    def _staleness(self, samples: list[ScoredTrajectory]) -> dict[str, float]:
        """Over sampled tokens: how many steps the weights have taken since they sampled each."""
        if not self.carries:
            return {"staleness/mean": 0.0, "staleness/max": 0}
        mine = [one.response for sample in samples if sample.trajectory for one in sample.trajectory.sequences]
        ages = self.progress.step - np.concatenate([np.zeros(0, int), *(own.versions[own.loss_mask] for own in mine)])
        total, count = self.ranks.all_reduce(torch.tensor([ages.sum(), len(ages)])).tolist()
        (oldest,) = self.ranks.all_reduce_max(ages.max(initial=0))
        return {
            "staleness/mean": total / max(1, count),
            "staleness/max": int(oldest),
            "groups/carried": len(self.pending),
        }

    def snapshot(self) -> Callable[[RankGroup], dict[str, str]]:
        """Returns a collective that gives a checkpoint's files for the pending groups as they are now."""
        groups = [CarriedGroup.of(one.position, one.due, one.is_kept, one.submissions) for one in self.pending]
        return lambda ranks: carried_groups.to_files(groups, ranks)

    def restore(self) -> None:
        """Takes up the groups that the checkpoint carries."""
        if not self.progress.carried or not self.checkpoint:
            return
        groups = carried_groups.read(self.checkpoint)
        stored = [
            (request if group.seeded_by_group else replace(request, environment_seed=None), engine, history)
            for group in groups
            for request, (engine, history) in zip(
                self._requests(group.position, len(group.episodes)), group.episodes, strict=True
            )
        ]
        submissions = iter(self.generator.resubmit(stored, self._begin_scoring))
        for group in groups:
            own = [next(submissions) for _ in group.episodes]
            self.pending.append(PendingGroup(group.position, group.due, own, group.is_kept))
