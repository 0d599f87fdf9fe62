"""Stop in time to save. After Slurm's TERM there are only seconds left, so this goes by the clock instead."""

import math
import os
import subprocess
import time

from megarl.checkpoint.manifest import Progress

ASSUMED_BYTES_PER_SECOND = 1e9  # until a save has been timed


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


def must_stop(deadline: float, progress: Progress, checkpoint_bytes: int) -> bool:
    save_seconds = progress.save_seconds or checkpoint_bytes / ASSUMED_BYTES_PER_SECOND
    return deadline - time.time() < progress.slowest_step_seconds + 2 * save_seconds
