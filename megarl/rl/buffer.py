"""The rollout buffer: it starts groups of episodes, scores those that finish, and hands each step its share.

With --max-staleness 0 a step waits for every group that it starts. Otherwise more are started, the step takes the first
to finish, and the rest are carried on. Either way each task gets its turns, which `TaskMix` gives.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from megarl import console
from megarl.algorithms.advantages import overlong_penalty
from megarl.algorithms.failure_rewards import with_floors
from megarl.config.algorithm import AlgorithmSettings
from megarl.config.rollout import RolloutSettings
from megarl.data.task_mix import TaskMix
from megarl.reporting.metrics import rollout_metrics, trained_groups
from megarl.reporting.reporter import Reporter
from megarl.reward_types import RewardContext
from megarl.rewards.scorer import Scorer
from megarl.rl import carried_groups
from megarl.rl.carried_groups import CarriedGroup
from megarl.rl.pending_groups import PendingGroup, choose, in_turn, open_turns
from megarl.rl.retirement import retire_solved
from megarl.rollout.generator import Generator
from megarl.run.length import RunLength
from megarl.runtime.phase_timers import Phases
from megarl.runtime.ranks import RankGroup
from megarl.trajectories import Group, RolloutRequest, SampleKey, ScoredTrajectory, Trajectory, rewards_differ


@dataclass(frozen=True)
class TaskLimits:
    sequence_tokens: int  # these two are after the prompts
    episode_tokens: int
    retire_above: float | None


def run_state(length: RunLength) -> RewardContext:
    """Returns the state of the run as rewards see it."""
    return RewardContext(length.progress.step, length.total_steps, length.progress.position / length.prompts)


class RolloutBuffer:
    """Every call is collective, and every rank holds the same groups."""

    def __init__(
        self,
        generator: Generator,
        scorer: Scorer,
        mix: TaskMix,
        limits: Mapping[str, TaskLimits],
        length: RunLength,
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
        self.mix = mix
        self.limits = limits
        self.thresholds = {task: own.retire_above for task, own in limits.items() if own.retire_above is not None}
        self.length = length
        self.progress = length.progress
        self.context = run_state(length)  # as it was when this step began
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
        self.context = run_state(self.length)
        groups = self._gather(self.rollout.prompts_per_step)
        if self.algorithm.resample_rounds and not self.carries:
            groups = self._resample(groups)
        self.mix.use_turns(map(_task_of, groups))
        retire_solved(groups, self.thresholds, self.mix)
        generated = [sample for group in self.finished for sample in group]
        self.reporter.log_errors(self.progress.step + 1, generated)
        self.scorer.end_step()
        samples = with_floors([self._penalized(sample) for group in groups for sample in group])
        metrics = rollout_metrics(generated) | self.generator.collect_metrics() | self._staleness(samples)
        return samples, metrics | trained_groups(groups, self.mix.streams) | self._retired()

    def _gather(self, count: int, tasks: Sequence[str] = ()) -> list[Group]:
        """Runs the engines until `count` groups can be taken, and leaves them empty.

        They are of these `tasks`, or else of the next turns.
        """
        dropped: list[PendingGroup] = []
        with console.progress("finishing groups", count) as advance:
            shown = 0
            while True:
                turns = tasks or self.mix.upcoming((self.rollout.max_staleness + 1) * count)
                self._start_groups(count, turns)
                has_enough = not self._open(turns[:count]) or not self._may_start(count)
                chosen = choose(self.pending, turns, count, self.progress.step + 1) if has_enough else None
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
        for task, own in self.progress.tasks.items():
            own.carried = sum(group.task == task for group in self.pending)
        self._score(chosen)
        groups = [self._finish(group) for group in chosen + dropped]
        # One that does not tie retires its prompt only if it is trained, and a round may give more than a step takes.
        retire_solved([group for group in groups if not rewards_differ(group)], self.thresholds, self.mix)
        return groups[: len(chosen)] or groups[-1:]

    def _may_start(self, count: int) -> bool:
        """Every group that has begun must be trained within --max-staleness steps."""
        return len(self.pending) < (self.rollout.max_staleness + 1) * count and self.length.prompts_left > 0

    def _open(self, turns: Sequence[str]) -> list[str]:
        return open_turns(turns, (group.task for group in self.pending))

    def _start_groups(self, count: int, turns: Sequence[str]) -> None:
        """Groups that will all be waited for start together. Others start one by one, as the engines have room."""
        size = self.rollout.samples_per_prompt
        tasks = self._open(turns)
        while self._may_start(count) and (self.generator.has_room or not self.carries):
            at_once = 1 if self.carries else int(min(count, self.length.prompts_left))
            drawn = [
                (position, task, self.mix.streams[task].draw())
                for position, task in enumerate(tasks[:at_once], self.progress.position)
            ]
            requests = [request for one in drawn for request in self._requests(*one, size)]
            submissions = self.generator.submit(requests, self._begin_scoring, balance=not self.carries)
            for number, (position, task, task_position) in enumerate(drawn):
                own = submissions[number * size : (number + 1) * size]
                self.pending.append(PendingGroup(position, self._due(position), own, task, task_position))
            self.progress.position += at_once
            del tasks[:at_once]

    def _requests(self, position: int, task: str, task_position: int, size: int) -> list[RolloutRequest]:
        """A carried group has the keys, and so the seeds, that it would have if every step waited."""
        prompt = self.mix.streams[task].at(task_position)
        if self.carries:
            step, group = divmod(position, self.rollout.prompts_per_step)
        else:
            step, group = self.progress.step, len(self.finished) + position - self.progress.position
        keys = (SampleKey(step + 1, group, prompt.row, number) for number in range(size))
        return [RolloutRequest.for_row(prompt, key, self.rollout.seed, task) for key in keys]

    def _due(self, position: int) -> int:
        due = self.progress.step + 1 + self.rollout.max_staleness
        if self.algorithm.resample_rounds:
            return due
        ahead = len(self.pending) + self.length.prompts - position % self.length.prompts  # groups, to its epoch's end
        return min(due, self.progress.step + math.ceil(ahead / self.rollout.prompts_per_step))

    def _begin_scoring(self, trajectory: Trajectory) -> None:
        self.scorer.begin(trajectory, self._context_now())

    def _context_now(self) -> RewardContext:
        return replace(self.context, epoch=self.progress.position / self.length.prompts)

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
        self._note_ties(last_round)
        for _ in range(self.algorithm.resample_rounds):
            missing = open_turns(self.mix.upcoming(wanted), map(_task_of, filter(rewards_differ, self.finished)))
            if missing and self.length.prompts_left > 0:
                tasks = (2 * missing)[:wanted]
                last_round = self._gather(len(tasks), tasks)
                self._note_ties(last_round)
        untied = list(filter(rewards_differ, self.finished))
        taken = in_turn(untied, self.mix.upcoming(wanted + len(untied)), _task_of)[:wanted]
        return sorted(taken, key=lambda group: group[0].key.group) or last_round

    def _to_filter(self, step_could_end: bool) -> list[PendingGroup]:
        """Scoring holds up the engines, so it waits until the step could end, or until they lack new groups."""
        lacks_groups = self.generator.has_room and not self.scorer.needs_the_gpu
        if not (self.carries and self.algorithm.resample_rounds) or not (step_could_end or lacks_groups):
            return []
        return [group for group in self.pending if group.is_finished and not group.is_kept]

    def _drop_tied(self, groups: list[PendingGroup], limit: int) -> list[PendingGroup]:
        if self.scorer.needs_the_gpu:
            self.generator.pause()
        self._score(groups)
        self._note_ties([group.scored or [] for group in groups])
        tied = [group for group in groups if not rewards_differ(group.scored or [])][:limit]
        self.pending = [group for group in self.pending if group not in tied]
        for group in groups:
            group.is_kept = True
        return tied

    def _note_ties(self, groups: list[Group]) -> None:
        self.mix.note_ties([(_task_of(group), not rewards_differ(group)) for group in groups])

    def _retired(self) -> dict[str, float]:
        counts = {task: self.mix.streams[task].retired_count for task in self.thresholds}
        by_task = {f"task/{task}/prompts/retired": count for task, count in counts.items() if task}
        return {"prompts/retired": sum(counts.values()), **by_task} if counts else {}

    def _penalized(self, sample: ScoredTrajectory) -> ScoredTrajectory:
        """The penalty goes by the limit that it came nearest to: an agent's episode may have several sequences."""
        limits = self.limits[sample.request.task]
        longest = max(sequence.sampled_tokens for sequence in sample.sequences)
        lengths = ((longest, limits.sequence_tokens), (sample.sampled_tokens, limits.episode_tokens))
        share = max(overlong_penalty(tokens, limit, self.algorithm.overlong_share) for tokens, limit in lengths)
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
        groups = [CarriedGroup.of(one) for one in self.pending]
        return lambda ranks: carried_groups.to_files(groups, ranks)

    def restore(self) -> None:
        """Takes up the groups that the checkpoint carries."""
        if not self.progress.carried or not self.checkpoint:
            return
        carrying = {task for task, own in self.progress.tasks.items() if own.carried}  # not if its data has changed
        groups = [group for group in carried_groups.read(self.checkpoint) if group.task in carrying]
        stored = [
            (request if group.seeded_by_group else replace(request, environment_seed=None), engine, history)
            for group in groups
            for request, (engine, history) in zip(
                self._requests(group.position, group.task, group.task_position, len(group.episodes)),
                group.episodes,
                strict=True,
            )
        ]
        submissions = iter(self.generator.resubmit(stored, self._begin_scoring))
        for group in groups:
            own = [next(submissions) for _ in group.episodes]
            self.pending.append(
                PendingGroup(group.position, group.due, own, group.task, group.task_position, group.is_kept)
            )


def _task_of(group: Group) -> str:
    return group[0].request.task
