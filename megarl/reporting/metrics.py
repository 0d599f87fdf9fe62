"""Figures that follow from a list of scored samples."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable

from megarl.samples import Sample, Status, groups_of, has_signal, rows_of


def mean(values: Iterable[float]) -> float:
    known = [value for value in values if not math.isnan(value)]
    return statistics.fmean(known) if known else math.nan


def by_source(samples: list[Sample]) -> dict[str, list[Sample]]:
    sources = defaultdict(list)
    for sample in samples:
        if sample.prompt.source:
            sources[sample.prompt.source].append(sample)
    return sources


def reward_metrics(samples: list[Sample]) -> dict[str, float]:
    scores = defaultdict(list)
    for sample in samples:
        for name, value in sample.scores.items():
            scores[f"reward/{name}"].append(value)
    return {
        **{name: sum(values) if name.endswith("/failed") else mean(values) for name, values in scores.items()},
        **{f"source/{name}/reward/mean": mean(s.reward for s in part) for name, part in by_source(samples).items()},
        "reward/mean": mean(sample.reward for sample in samples),
        "reward/failures": sum(sample.failed for sample in samples),
        "length/mean": mean(sample.chosen_in_all for sample in samples),
        "length/truncated": mean(sample.status is Status.TRUNCATED for sample in samples),
        "turns/mean": mean(sample.turns for sample in samples),
        **_calls(samples),
    }


def _calls(samples: list[Sample]) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(int)
    for sample in samples:
        for name, (calls, failed) in sample.calls.items():
            totals[f"tools/{name}/calls"] += calls
            totals[f"tools/{name}/failed"] += failed
    return totals


def rollout_metrics(samples: list[Sample]) -> dict[str, float]:
    rewards, groups = [sample.reward for sample in samples if sample.scored], groups_of(samples)
    compared = groups if len(groups) < len(samples) else [samples]  # lone samples are compared across the step
    return reward_metrics(samples) | {
        "reward/std": statistics.pstdev(rewards) if rewards else math.nan,
        "reward/unscored": len(samples) - len(rewards),
        "groups/tied": mean(not has_signal(group) for group in compared),
        "tokens/prompt": sum(len(row.prompt.ids) for row in rows_of(samples)),
        "tokens/response": sum(row.length for row in rows_of(samples)),
    }


def why_no_signal(samples: list[Sample]) -> str:
    rewards = {sample.reward for sample in samples if sample.scored}
    if not rewards:
        return "no sample got a reward: every reward failed or returned None"
    if failures := sum(sample.failed for sample in samples):
        return f"{failures} of {len(samples)} responses failed (see errors.jsonl), and no group's rewards differ"
    if mean(sample.status is Status.TRUNCATED for sample in samples) > 0.9 and max(rewards) <= 0:
        return "nearly every response was cut off before it could earn a reward. Raise --max-new-tokens"
    if len(rewards) > 1:
        return "all responses to each prompt got the same reward. Raise --temperature or --samples-per-prompt"
    return (
        f"every response got the reward {rewards.pop():g}. The task may be too hard or already solved, "
        "or the reward may not see the answer; samples.jsonl shows what the model wrote"
    )
