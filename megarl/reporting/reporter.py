"""What a run writes and says at each step."""

import math
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from megarl import console
from megarl.checkpoint.folder import write_whole
from megarl.config.algorithm import AlgorithmSettings
from megarl.config.rewards import RewardSettings
from megarl.config.run import RunSettings
from megarl.reporting import records
from megarl.reporting.metrics import why_no_signal
from megarl.reporting.records import by_reward
from megarl.reporting.trackers import Trackers
from megarl.runtime import world
from megarl.samples import Sample, groups_of, has_signal

KEPT_GROUPS = 2
SILENT_STEPS = 3
COLUMNS = {
    "reward/mean": "reward {:.3f}",
    "length/mean": "length {:.0f}",
    "entropy": "entropy {:.2f}",
    "kl": "kl {:.4f}",
    "critic/explained_variance": "explained {:.2f}",
    "grad_norm": "grad {:.2f}",
    "logprob_gap/mean": "gap {:.0e}",
    "eval/reward/mean": "held-out {:.3f}",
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
    ) -> None:
        """`recorded` is every setting, as trackers may store it."""
        self.folder, self.decode, self.run, self.algorithm, self.rewards = folder, decode, run, algorithm, rewards
        self.recent_seconds: deque[float] = deque(maxlen=10)
        self.silent_steps, self.next_warning = 0, SILENT_STEPS
        if world.rank() == 0:
            self._forget_after(step if step else -1)
            self.trackers = Trackers(run, recorded, step)

    def _forget_after(self, step: int) -> None:
        """Steps after the checkpoint will run again, and each must appear once."""
        for path in (self.folder / "metrics.jsonl", self.folder / "samples.jsonl"):
            write_whole(path, records.to_lines(record for record in records.read(path) if record["step"] <= step))
        for path in self.folder.glob("rollouts/step_*.jsonl"):
            if (number := path.stem.removeprefix("step_")).isdigit() and int(number) > step:
                path.unlink()

    def log(self, step: int, total_steps: int, metrics: dict[str, float]) -> None:
        if world.rank() != 0:
            return
        records.append(self.folder / "metrics.jsonl", [{"step": step} | dict(sorted(metrics.items()))])
        self.trackers.log(step, metrics)
        cells = [text.format(metrics[name]) for name, text in COLUMNS.items() if name in metrics]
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
        groups = sorted(groups, key=lambda group: not has_signal(group)) if len(groups) < len(samples) else [samples]
        ranked = (sorted(group, key=lambda s: s.reward if s.scored else -math.inf) for group in groups[:KEPT_GROUPS])
        few = list(dict.fromkeys(sample for group in ranked for sample in (group[-1], group[0])))
        if kept := self._gather(few, lambda sample: {"step": step} | self._readable(sample)):
            records.append(self.folder / "samples.jsonl", kept)
        if self.run.save_rollouts and (everything := self._gather(samples, self._complete)):
            write_whole(self.folder / "rollouts" / f"step_{step:06d}.jsonl", records.to_lines(everything))
        self.silent_steps = self.silent_steps + 1 if tied_share == 1 else 0
        if self.silent_steps >= self.next_warning or (self.silent_steps and step == 1):
            self.next_warning = max(self.next_warning, 4 * self.silent_steps)
            steps = "This step" if self.silent_steps == 1 else f"The last {self.silent_steps} steps"
            console.warn(f"{steps} carried no learning signal: {why_no_signal(samples)}.")

    def _gather(self, samples: list[Sample], describe: Callable[[Sample], dict[str, Any]]) -> list[dict[str, Any]]:
        """Token advantages are on the ranks that trained on a sample, which need not include its holder."""
        rank = world.rank()
        mine = {n: describe(s) for n, s in enumerate(samples) if s.holder == rank or s.token_advantages is not None}
        merged: dict[int, dict[str, Any]] = {}
        for part in world.to_first(mine):
            merged |= {
                n: record for n, record in part.items() if n not in merged or record.get("advantage") is not None
            }
        return [merged[number] for number in sorted(merged)]

    def _readable(self, sample: Sample) -> dict[str, Any]:
        return {
            "group": sample.group,
            "prompt": self.decode(sample.prompt.ids),
            "response": self.decode(sample.tokens.ids.tolist(), self.rewards.reward_special_tokens),
            "finish_reason": sample.status.value,
            "reward": sample.reward,
            "scores": by_reward(sample.scores),
            "answer": sample.prompt.answer,
            "source": sample.prompt.source,
            "row": sample.prompt.row,
        }

    def _complete(self, sample: Sample) -> dict[str, Any]:
        tokens = sample.tokens
        return self._readable(sample) | {
            "prompt_ids": sample.prompt.ids,
            "response_ids": tokens.ids.tolist(),
            "logprobs": tokens.logprobs.tolist(),
            "loss_mask": tokens.chosen.int().tolist(),
            "versions": tokens.versions.tolist(),
            "advantage": self._advantage(sample),
        }

    def _advantage(self, sample: Sample) -> float | list[float] | None:
        if self.algorithm.advantage not in ("gae", "batch_norm"):
            return sample.advantage
        if sample.token_advantages is None:  # this rank did not train on it
            return None
        if self.algorithm.has_critic:
            return sample.token_advantages.tolist()
        return sample.token_advantages[sample.tokens.chosen].mean().item()

    def close(self) -> None:
        if world.rank() == 0:
            self.trackers.close()
