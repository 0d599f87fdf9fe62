"""A step's metrics: in metrics.jsonl, in the trackers and on the terminal."""

import math
from collections import deque
from pathlib import Path
from typing import Any

from megarl import console
from megarl.checkpoint.run_folder import write_atomically
from megarl.config.run import RunSettings
from megarl.reporting import records
from megarl.reporting.trackers import Trackers
from megarl.runtime.ranks import RankGroup

COLUMNS = {
    "loss": "loss {:.4f}",
    "accuracy": "accuracy {:.2f}",
    "margin": "margin {:.3f}",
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
    "eval/loss": "held-out loss {:.4f}",
    "eval/accuracy": "held-out accuracy {:.3f}",
    "time/step": "{:.1f} s",
}


class MetricsLog:
    def __init__(
        self, folder: Path, step: int, ranks: RankGroup, *, run: RunSettings, recorded: dict[str, Any]
    ) -> None:
        """`recorded` is every setting, as trackers may store it."""
        self.folder = folder
        self.ranks = ranks
        self.recent_seconds: deque[float] = deque(maxlen=10)
        if self.ranks.rank == 0:
            self._forget_after(step if step else -1)
            self.trackers = Trackers(run, recorded, step)

    def _forget_after(self, step: int) -> None:
        """Deletes the records of later steps, which will run again and must appear once."""
        for path in (self.folder / "metrics.jsonl", self.folder / "samples.jsonl", self.folder / "errors.jsonl"):
            write_atomically(path, records.to_lines(record for record in records.read(path) if record["step"] <= step))
        for name in records.STEP_FOLDERS:
            for number, path in records.by_step(self.folder / name).items():
                if number > step:
                    path.unlink()

    def log_metrics(self, step: int, total_steps: int, metrics: dict[str, float]) -> None:
        if self.ranks.rank != 0:
            return
        records.append(self.folder / "metrics.jsonl", [{"step": step} | dict(sorted(metrics.items()))])
        self.trackers.log(step, metrics)
        hidden = self._hidden_columns(metrics)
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

    def _hidden_columns(self, metrics: dict[str, float]) -> tuple[str, ...]:
        """Returns the metrics that this step's line on the terminal leaves out."""
        return ()

    def close(self) -> None:
        if self.ranks.rank == 0:
            self.trackers.close()
