"""The reward of a sample on which a reward, an environment or an agent failed."""

import math
from collections.abc import Mapping
from dataclasses import replace

from megarl.trajectories import ScoredTrajectory, groups_of


def floors(samples: list[ScoredTrajectory], scores: Mapping[ScoredTrajectory, float]) -> dict[ScoredTrajectory, float]:
    """For each sample, the lower of 0 and the lowest of its group's `scores`; with one sample a prompt, of all.

    A group with no score gets NaN, and so no gradient. Held-out samples must all count, so there it gets the floor of
    the whole evaluation.
    """

    def floor(compared: list[ScoredTrajectory], otherwise: float) -> float:
        known = [scores[sample] for sample in compared if sample in scores]
        return min(0.0, *known) if known else otherwise

    groups = groups_of(samples)
    otherwise = floor(samples, 0.0) if any(sample.key.held_out for sample in samples) else math.nan
    found: dict[ScoredTrajectory, float] = {}
    for compared in groups if len(groups) < len(samples) else [samples]:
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
