"""Stop in time to save. After Slurm's TERM there are only seconds left, so this goes by the clock instead."""

import math
import os
import subprocess
import time
from collections import deque

from megarl.checkpoint.manifest import Progress
from megarl.runtime.ranks import RankGroup

ASSUMED_BYTES_PER_SECOND = 1e9  # until a save has been timed
REMEMBERED_STEPS = 10


def allocation_end() -> float:
    """As a Unix time; infinite outside Slurm, or with no time limit."""
    end = os.environ.get("SLURM_JOB_END_TIME", "")
    if job := os.environ.get("SLURM_JOB_ID"):
        try:  # asked first, because the variable is missing before Slurm 23 and misses an extended limit
            command, environment = ["squeue", "-h", "-j", job, "-o", "%e"], os.environ | {"SLURM_TIME_FORMAT": "%s"}
            answer = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60).stdout.strip()
            end = answer if answer.isdigit() else end
        except (OSError, subprocess.TimeoutExpired):
            pass  # as inside a container
    return float(end) if end.isdigit() else math.inf


class Deadline:
    """Goes by this start's recent steps, so that one stall is forgotten and never reaches a later allocation."""

    def __init__(self, end: float, progress: Progress, checkpoint_bytes: int, ranks: RankGroup) -> None:
        self.end = end
        self.progress = progress
        self.checkpoint_bytes = checkpoint_bytes
        self.ranks = ranks
        self.step_seconds: deque[float] = deque([0.0], maxlen=REMEMBERED_STEPS)

    def note(self, costs: dict[str, float]) -> None:
        self.step_seconds.append(costs.get("time/step", 0.0))
        self.progress.eval_seconds = costs.get("time/eval", self.progress.eval_seconds)

    @property
    def margin(self) -> float:
        """Seconds for another step, an evaluation after it, and twice a save."""
        save_seconds = self.progress.save_seconds or self.checkpoint_bytes / ASSUMED_BYTES_PER_SECOND
        return max(self.step_seconds) + self.progress.eval_seconds + 2 * save_seconds

    def is_near(self) -> bool:
        """Collective, by rank 0's clock."""
        return math.isfinite(self.end) and self.ranks.run_on_first(lambda: self.end - time.time() < self.margin)
