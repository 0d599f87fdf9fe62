"""What a run writes and says at each step."""

import math
import statistics
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from megarl import console
from megarl.checkpoint.run_folder import write_atomically
from megarl.config.algorithm import AlgorithmSettings
from megarl.config.rewards import RewardSettings
from megarl.config.run import RunSettings
from megarl.images import thumbnail
from megarl.reporting import records
from megarl.reporting.errors import error_records
from megarl.reporting.metrics import why_no_signal
from megarl.reporting.records import by_reward
from megarl.reporting.trackers import Trackers
from megarl.runtime import world
from megarl.samples import Prompt, Sample, groups_of, has_signal, rows_of

Record = dict[str, Any]
KEPT_GROUPS, KEPT_IMAGES = 2, 6
SILENT_STEPS = 3
COLUMNS = {
    "reward/mean": "reward {:.3f}",
    "reward/failures": "({:.0f} failed)",
    "length/mean": "length {:.0f}",
    "turns/mean": "turns {:.1f}",
    "entropy": "entropy {:.2f}",
    "kl": "kl {:.4f}",
    "teacher/kl": "teacher kl {:.4f}",
    "critic/explained_variance": "explained {:.2f}",
    "grad_norm": "grad {:.2f}",
    "logprob_gap/mean": "gap {:.0e}",
    "eval/reward/mean": "held-out {:.3f}",
    "eval/reward/failures": "({:.0f} held-out failed)",
    "eval/teacher/kl": "held-out teacher kl {:.4f}",
    "time/step": "{:.1f} s",
}


class Reporter:
    def __init__(
        self,
        folder: Path,
        step: int,
        decode: Callable[..., str],
        *,
        run: RunSettings,
        algorithm: AlgorithmSettings,
        rewards: RewardSettings,
        recorded: dict[str, Any],
        has_teacher: bool = False,
    ) -> None:
        """`recorded` is every setting, as trackers may store it."""
        self.folder, self.decode, self.run, self.algorithm, self.rewards = folder, decode, run, algorithm, rewards
        self.has_teacher = has_teacher
        self.recent_seconds: deque[float] = deque(maxlen=10)
        self.silent_steps, self.next_warning = 0, SILENT_STEPS
        self.saw_unlike_starts = False
        if world.rank() == 0:
            self._forget_after(step if step else -1)
            self.trackers = Trackers(run, recorded, step)

    def _forget_after(self, step: int) -> None:
        """Steps after the checkpoint will run again, and each must appear once."""
        for path in (self.folder / "metrics.jsonl", self.folder / "samples.jsonl", self.folder / "errors.jsonl"):
            write_atomically(path, records.to_lines(record for record in records.read(path) if record["step"] <= step))
        for name in ("rollouts", "eval"):
            for number, path in records.by_step(self.folder / name).items():
                if number > step:
                    path.unlink()

    def log(self, step: int, total_steps: int, metrics: dict[str, float]) -> None:
        if world.rank() != 0:
            return
        records.append(self.folder / "metrics.jsonl", [{"step": step} | dict(sorted(metrics.items()))])
        self.trackers.log(step, metrics)
        hidden: tuple[str, ...] = ("turns/mean",) if metrics.get("turns/mean") == 1 else ()
        hidden += tuple(name for name in ("reward/failures", "eval/reward/failures") if not metrics.get(name))
        if self.has_teacher and not self.rewards.reward:
            hidden += tuple(name for name in ("reward/mean", "eval/reward/mean") if math.isnan(metrics.get(name, 0)))
        cells = [text.format(metrics[name]) for name, text in COLUMNS.items() if name in metrics and name not in hidden]
        if 0 < step < total_steps:
            self.recent_seconds.append(metrics["time/step"])
            left = sum(self.recent_seconds) / len(self.recent_seconds) * (total_steps - step)
            cells.append(f"({console.duration(left)} left)")
        console.say("  ".join([f"step {step:{len(str(total_steps))}}/{total_steps}", *cells]))
        if metrics.get("skipped_updates") or not math.isfinite(metrics.get("critic/grad_norm", 0)):
            console.warn(
                "A gradient was not finite, so its update was skipped. If this repeats, lower the learning rate."
            )

    def keep(self, step: int, samples: list[Sample], tied_share: float) -> None:
        """Collective. Always the best and worst of a few groups, and with --save-rollouts everything."""
        groups = groups_of(samples)
        self._check_starts(groups)
        groups = sorted(groups, key=lambda group: not has_signal(group)) if len(groups) < len(samples) else [samples]
        ranked = (sorted(group, key=_rank) for group in groups[:KEPT_GROUPS])
        few = list(dict.fromkeys(sample for group in ranked for sample in (group[-1], group[0])))
        if kept := self._gather(few, lambda sample: [{"step": step} | self._summary(sample)]):
            records.append(self.folder / "samples.jsonl", kept)
        if self.run.save_rollouts:
            everything, advantages = self._gather(samples, self._complete), self._advantages(rows_of(samples))
            if everything:
                lines = records.to_lines(row | {"advantage": advantages.get(n)} for n, row in enumerate(everything))
                write_atomically(self.folder / "rollouts" / f"step_{step:06d}.jsonl", lines)
        self.silent_steps = self.silent_steps + 1 if tied_share == 1 and not self.has_teacher else 0
        if self.silent_steps >= self.next_warning or (self.silent_steps and step == 1):
            self.next_warning = max(self.next_warning, 4 * self.silent_steps)
            steps = "This step" if self.silent_steps == 1 else f"The last {self.silent_steps} steps"
            console.warn(f"{steps} carried no learning signal: {why_no_signal(samples)}.")

    def _check_starts(self, groups: list[list[Sample]]) -> None:
        """Seeding makes a group start alike, but cannot reach a problem that comes from a service or the clock."""
        starts = ({tuple(s.prompt.ids) for s in group if s.length and s.starts_with_group} for group in groups)
        if not self.saw_unlike_starts and any(len(prompts) > 1 for prompts in starts):
            self.saw_unlike_starts = True
            console.warn(
                "The samples of one group began with different prompts, so their advantages compare problems as well "
                "as replies. Give `reset`, or the agent's `run`, a parameter `seed`, and choose the problem by it."
            )

    def keep_errors(self, step: int, samples: list[Sample]) -> None:
        """Appends each kind of error among a step's or an evaluation's samples to errors.jsonl."""
        if world.rank() == 0 and (found := error_records(step, samples)):
            records.append(self.folder / "errors.jsonl", found)

    def keep_held_out(self, step: int, samples: list[Sample]) -> None:
        """Collective."""

        def describe(sample: Sample) -> list[Record]:
            record = {"step": step} | self._with_messages(sample)
            return [record | {"passed": sample.passes(self.run.pass_reward)}]

        if everything := self._gather(samples, describe):
            write_atomically(self.folder / "eval" / f"step_{step:06d}.jsonl", records.to_lines(everything))

    def _gather(self, samples: list[Sample], describe: Callable[[Sample], list[Record]]) -> list[Record]:
        mine = {number: describe(sample) for number, sample in enumerate(samples) if sample.owner == world.rank()}
        merged = {number: described for part in world.to_first(mine) for number, described in part.items()}
        return [record for number in sorted(merged) for record in merged[number]]

    def _with_messages(self, sample: Sample) -> Record:
        return self._readable(sample, sample) | ({"messages": sample.transcript.messages} if sample.transcript else {})

    def _summary(self, sample: Sample) -> Record:
        record = self._with_messages(sample)
        if sample.images:
            record["thumbnails"] = [thumbnail(image.source) for image in sample.images[:KEPT_IMAGES]]
        return record

    def _readable(self, sample: Sample, row: Sample) -> Record:
        record = {
            "group": sample.group,
            "prompt": self.decode(_without_repeats(row.prompt)),
            "response": self.decode(row.tokens.ids.tolist(), self.rewards.reward_special_tokens),
            "finish_reason": sample.status.value,
            "reward": sample.reward,
            "scores": by_reward(sample.scores),
            "answer": sample.prompt.answer,
            "source": sample.prompt.source,
            "row": sample.prompt.row,
        }
        if sample.failed:
            record["error"] = "\n".join(sample.errors.values())
        return record

    def _complete(self, sample: Sample) -> list[Record]:
        complete = []
        for row in sample.rows:
            record, tokens = self._readable(sample, row), row.tokens
            reply = [{"role": "assistant", "content": record["response"]}]
            record |= {"episode": sample.key.name, "messages": reply if row.messages is None else row.messages}
            record |= {"prompt_ids": row.prompt.ids, "response_ids": tokens.ids.tolist()}
            record |= {"logprobs": tokens.logprobs.tolist(), "loss_mask": tokens.chosen.int().tolist()}
            record["versions"] = tokens.versions.tolist()
            if row.images:
                record["pictures"] = [{"start": p.start, "tokens": len(p.ids), "digest": p.key} for p in row.images]
            if tokens.rewards.any():
                record["step_rewards"] = tokens.rewards.tolist()
            complete.append(record)
        return complete

    def _advantages(self, rows: list[Sample]) -> dict[int, float | list[float]]:
        """Collective. Token advantages are on the ranks that trained on a row, which need not include its owner."""
        if self.algorithm.advantage not in ("gae", "batch_norm"):
            return {
                n: row.advantage if row.token_advantages is None else row.token_advantages.tolist()
                for n, row in enumerate(rows)
            }
        mine: dict[int, float | list[float]] = {}
        for number, row in enumerate(rows):
            if (values := row.token_advantages) is not None:
                mine[number] = values.tolist() if self.algorithm.has_critic else values[row.tokens.chosen].mean().item()
        return {number: advantage for part in world.to_first(mine) for number, advantage in part.items()}

    def close(self) -> None:
        if world.rank() == 0:
            self.trackers.close()


def _rank(sample: Sample) -> tuple[float, bool]:
    """Worst first. Of equal rewards, a failure is the worse."""
    return sample.reward if sample.scored else -math.inf, not sample.failed


def _without_repeats(prompt: Prompt) -> list[int]:
    """An image's placeholder once, in place of its many."""
    ids = list(prompt.ids)
    for image in reversed(prompt.images):
        ids[image.start : image.stop] = [statistics.mode(image.ids)]
    return ids
