"""--retire-above: a prompt whose group did well enough is not drawn again."""

import math
import statistics
from collections.abc import Mapping

from megarl import console
from megarl.data.task_mix import TaskMix
from megarl.trajectories import Group


def is_solved(group: Group, threshold: float) -> bool:
    """Whether the group has two or more samples, all scored, and a mean reward of at least `threshold`."""
    if len(group) < 2 or any(sample.failed or not sample.has_reward for sample in group):
        return False
    mean = statistics.fmean(sample.reward for sample in group)
    return mean >= threshold or math.isclose(mean, threshold)


def retire_solved(groups: list[Group], thresholds: Mapping[str, float], mix: TaskMix) -> None:
    """Retires the prompts of the solved groups, and says so if that leaves a task dry."""
    for task, threshold in thresholds.items():
        own = (group for group in groups if group[0].request.task == task)
        rows = [group[0].key.row for group in own if is_solved(group, threshold)]
        if not rows or mix.streams[task].is_dry:
            continue
        mix.retire(task, rows)
        if mix.streams[task].is_dry:
            subject = f"The task {task}" if task else "--data"
            result = "Its weight goes to the others" if mix.shares else "None is left to draw, so the run ends"
            console.warn(f"{subject} has run dry: every prompt has retired (--retire-above {threshold:g}). {result}.")
