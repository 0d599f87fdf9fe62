"""The reward of a sample on which a reward, an environment or an agent failed."""

import math
from collections.abc import Mapping

from megarl.samples import Sample, groups_of


def floors(samples: list[Sample], scores: Mapping[Sample, float]) -> dict[Sample, float]:
    """For each sample, the lower of 0 and the lowest of its group's `scores`; with one sample a prompt, of all.

    A group with no score gets NaN, and so no gradient. Held-out samples must all count, so there it gets the floor of
    the whole evaluation.
    """

    def floor(compared: list[Sample], otherwise: float) -> float:
        known = [scores[sample] for sample in compared if sample in scores]
        return min(0.0, *known) if known else otherwise

    groups = groups_of(samples)
    otherwise = floor(samples, 0.0) if any(sample.key.held_out for sample in samples) else math.nan
    found: dict[Sample, float] = {}
    for compared in groups if len(groups) < len(samples) else [samples]:
        found |= dict.fromkeys(compared, floor(compared, otherwise))
    return found


def apply_floors(samples: list[Sample], penalties: Mapping[Sample, float] | None = None) -> list[float]:
    """Sets the reward of each sample that `takes_floor`, and returns every sample's total: its reward less its penalty.

    A failed sample's reward is its total already. Call this again whenever the others' totals change.
    """
    totals = {
        sample: sample.reward - (penalties[sample] if penalties else 0.0)
        for sample in samples
        if sample.scored and not sample.failed
    }
    for sample, floor in floors(samples, totals).items():
        if sample.takes_floor:
            for row in sample.rows:
                row.reward = floor
    return [totals.get(sample, sample.reward) for sample in samples]
