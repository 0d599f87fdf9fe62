"""The reward of a sample on which a reward, an environment or an agent failed."""

import math
from collections.abc import Mapping
from dataclasses import replace

from megarl.trajectories import ScoredTrajectory, by_task, groups_of


def floors(samples: list[ScoredTrajectory], scores: Mapping[ScoredTrajectory, float]) -> dict[ScoredTrajectory, float]:
    """For each sample, the lower of 0 and the lowest of its group's `scores`; with one sample a prompt, of its task's.

    A group with no score gets NaN, and so no gradient. Held-out samples must all count, so there it gets the floor of
    its task's whole evaluation.
    """

    def floor(compared: list[ScoredTrajectory], otherwise: float) -> float:
        known = [scores[sample] for sample in compared if sample in scores]
        return min(0.0, *known) if known else otherwise

    found: dict[ScoredTrajectory, float] = {}
    for own in by_task(samples).values():
        groups = groups_of(own)
        otherwise = floor(own, 0.0) if own[0].key.held_out else math.nan
        if len(groups) == len(own):  # one may be its task's only sample in the step
            groups = [own]
            otherwise = otherwise if own[0].key.held_out else floor(samples, math.nan)
        for compared in groups:
            found |= dict.fromkeys(compared, floor(compared, otherwise))
    return found


def with_floors(samples: list[ScoredTrajectory], penalties: list[float] | None = None) -> list[ScoredTrajectory]:
    """Returns the samples, where each that `takes_floor` has the floor of the others' rewards less their penalties.

    Call it again whenever those change.
    """
    totals = {
        sample: sample.reward - penalty
        for sample, penalty in zip(samples, penalties or [0.0] * len(samples), strict=True)
        if sample.has_reward and not sample.failed
    }
    floor_of = floors(samples, totals)
    return [replace(sample, reward=floor_of[sample]) if sample.takes_floor else sample for sample in samples]
