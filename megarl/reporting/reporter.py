"""What reinforcement learning writes and prints at each step: the metrics, and the samples."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from megarl import console
from megarl.checkpoint.run_folder import write_atomically
from megarl.config.rewards import RewardSettings
from megarl.config.run import RunSettings
from megarl.reporting import records
from megarl.reporting.errors import error_records
from megarl.reporting.metrics import why_no_signal
from megarl.reporting.metrics_log import MetricsLog
from megarl.reporting.sample_records import Record, SampleRecords
from megarl.runtime.ranks import RankGroup
from megarl.trajectories import ScoredTrajectory, Trajectory, by_task, groups_of, rewards_differ

KEPT_GROUPS = 2
SILENT_STEPS = 3

Describe = Callable[[SampleRecords, ScoredTrajectory, Trajectory], list[Record]]


class Reporter(MetricsLog):
    def __init__(
        self,
        folder: Path,
        step: int,
        decode: Callable[..., str],
        ranks: RankGroup,
        *,
        run: RunSettings,
        rewards: Mapping[str, RewardSettings],  # by task
        recorded: dict[str, Any],
        has_teacher: bool = False,
    ) -> None:
        super().__init__(folder, step, ranks, run=run, recorded=recorded)
        self.run = run
        self.rewards = rewards
        self.sample_records = {task: SampleRecords(decode, own.reward_special_tokens) for task, own in rewards.items()}
        self.has_teacher = has_teacher
        self.silent_steps = 0
        self.next_warning = SILENT_STEPS
        self.saw_unlike_starts = False

    def _hidden_columns(self, metrics: dict[str, float]) -> tuple[str, ...]:
        hidden: tuple[str, ...] = ("loss", "turns/mean") if metrics.get("turns/mean") == 1 else ("loss",)
        hidden += tuple(name for name in ("reward/failures", "eval/reward/failures") if not metrics.get(name))
        if self.has_teacher and not any(own.reward for own in self.rewards.values()):
            hidden += tuple(name for name in ("reward/mean", "eval/reward/mean") if math.isnan(metrics.get(name, 0)))
        return hidden

    def log_samples(
        self, step: int, samples: list[ScoredTrajectory], advantages: Mapping[int, Any], tied_share: float
    ) -> None:
        """Collective. Writes the best and worst of a few groups of each task, and with --save-rollouts everything.

        `advantages` is this rank's part of them, by the sequence's number in the step.
        """
        self._check_starts(groups_of(samples))
        few = [sample for own in by_task(samples).values() for sample in _best_and_worst(own)]
        if kept := self._gather(few, lambda writer, *one: [{"step": step} | writer.summary(*one)]):
            records.append(self.folder / "samples.jsonl", kept)
        if self.run.save_rollouts:
            everything = self._gather(samples, SampleRecords.complete)
            mine = {index: one if isinstance(one, float) else one.tolist() for index, one in advantages.items()}
            advantages = {index: one for theirs in self.ranks.gather(mine) for index, one in theirs.items()}
            if everything:
                lines = records.to_lines(row | {"advantage": advantages.get(n)} for n, row in enumerate(everything))
                write_atomically(self.folder / "rollouts" / f"step_{step:06d}.jsonl", lines)
        self.silent_steps = self.silent_steps + 1 if tied_share == 1 and not self.has_teacher else 0
        if self.silent_steps >= self.next_warning or (self.silent_steps and step == 1):
            self.next_warning = max(self.next_warning, 4 * self.silent_steps)
            steps = "This step" if self.silent_steps == 1 else f"The last {self.silent_steps} steps"
            console.warn(f"{steps} carried no learning signal: {why_no_signal(samples)}.")

    def _check_starts(self, groups: list[list[ScoredTrajectory]]) -> None:
        """Warns if a group's episodes began with different prompts.

        Seeding cannot reach a problem that comes from a service or the clock.
        """
        seeded = ([s.sequences[0] for s in group if s.request.environment_seed is not None] for group in groups)
        starts = ({tuple(first.prompt_ids) for first in firsts if first.length} for firsts in seeded)
        if not self.saw_unlike_starts and any(len(prompts) > 1 for prompts in starts):
            self.saw_unlike_starts = True
            console.warn(
                "The samples of one group began with different prompts, so their advantages compare problems as well "
                "as replies. Give `reset`, or the agent's `run`, a parameter `seed`, and choose the problem by it."
            )

    def log_errors(self, step: int, samples: list[ScoredTrajectory]) -> None:
        """Appends each kind of error among a step's or an evaluation's samples to errors.jsonl."""
        if self.ranks.rank == 0 and (found := error_records(step, samples)):
            records.append(self.folder / "errors.jsonl", found)

    def log_held_out(self, step: int, samples: list[ScoredTrajectory]) -> None:
        """Collective. Writes an evaluation's responses to eval/."""

        def describe(writer: SampleRecords, sample: ScoredTrajectory, trajectory: Trajectory) -> list[Record]:
            record = {"step": step} | writer.with_messages(sample, trajectory)
            return [record | {"passed": sample.passes(self.rewards[sample.request.task].pass_reward)}]

        if everything := self._gather(samples, describe):
            write_atomically(self.folder / "eval" / f"step_{step:06d}.jsonl", records.to_lines(everything))

    def _gather(self, samples: list[ScoredTrajectory], describe: Describe) -> list[Record]:
        """Returns all samples' records on rank 0. Each is made by the rank that owns the sample."""
        mine = {
            number: describe(self.sample_records[one.request.task], one, one.trajectory)
            for number, one in enumerate(samples)
            if one.trajectory
        }
        merged = {number: described for part in self.ranks.gather(mine) for number, described in part.items()}
        return [record for number in sorted(merged) for record in merged[number]]


def _best_and_worst(samples: list[ScoredTrajectory]) -> list[ScoredTrajectory]:
    groups = groups_of(samples)
    groups = sorted(groups, key=lambda group: not rewards_differ(group)) if len(groups) < len(samples) else [samples]
    ranked = (sorted(group, key=_rank) for group in groups[:KEPT_GROUPS])
    return list(dict.fromkeys(sample for group in ranked for sample in (group[-1], group[0])))


def _rank(sample: ScoredTrajectory) -> tuple[float, bool]:
    """Returns a sort key that puts the worst sample first. Of equal rewards, a failure is the worse."""
    return sample.reward if sample.has_reward else -math.inf, not sample.failed
