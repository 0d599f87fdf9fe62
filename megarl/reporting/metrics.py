"""Figures that follow from a list of scored samples."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable

from megarl.trajectories import FinishReason, Group, ScoredTrajectory, by_task, groups_of, rewards_differ

MAX_INFO_NAMES = 256  # an environment may name its numbers after what the model said


def mean(values: Iterable[float]) -> float:
    known = [value for value in values if not math.isnan(value)]
    return statistics.fmean(known) if known else math.nan


def by_source(samples: list[ScoredTrajectory]) -> dict[str, list[ScoredTrajectory]]:
    sources = defaultdict(list)
    for sample in samples:
        if sample.request.prompt.source:
            sources[sample.request.prompt.source].append(sample)
    return sources


def with_each_task(
    samples: list[ScoredTrajectory], metrics_of: Callable[[list[ScoredTrajectory]], dict[str, float]]
) -> dict[str, float]:
    """Returns the metrics of all samples, and under task/NAME/ those of each named task's."""
    metrics = metrics_of(samples)
    for task, own in by_task(samples).items():
        if task:
            metrics |= {f"task/{task}/{name}": value for name, value in metrics_of(own).items()}
    return metrics


def trained_groups(groups: list[Group], tasks: Iterable[str]) -> dict[str, float]:
    counts = Counter(group[0].request.task for group in groups)
    return {"groups/trained": len(groups), **{f"task/{task}/groups/trained": counts[task] for task in tasks if task}}


def reward_metrics(samples: list[ScoredTrajectory]) -> dict[str, float]:
    scores = defaultdict(list)
    info = defaultdict(list)
    for sample in samples:
        for name, value in sample.scores.items():
            scores[f"reward/{name}"].append(value)
        for name, value in sample.info.items():
            info[f"info/{name}"].append(value)
    commonest = sorted(info, key=lambda name: (-len(info[name]), name))[:MAX_INFO_NAMES]
    return {
        **{name: mean(info[name]) for name in commonest},
        **{name: sum(values) if name.endswith("/failed") else mean(values) for name, values in scores.items()},
        **{f"source/{name}/reward/mean": mean(s.reward for s in part) for name, part in by_source(samples).items()},
        "reward/mean": mean(sample.reward for sample in samples),
        "reward/failures": sum(sample.failed for sample in samples),
        "length/mean": mean(sample.sampled_tokens for sample in samples),
        "length/truncated": mean(sample.finish_reason is FinishReason.TRUNCATED for sample in samples),
        "turns/mean": mean(sample.turns for sample in samples),
        **_calls(samples),
    }


def _calls(samples: list[ScoredTrajectory]) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(int)
    for sample in samples:
        for name, (calls, failed) in sample.tool_calls.items():
            totals[f"tools/{name}/calls"] += calls
            totals[f"tools/{name}/failed"] += failed
    return totals


def rollout_metrics(samples: list[ScoredTrajectory]) -> dict[str, float]:
    return with_each_task(samples, _rollout_metrics)


def _rollout_metrics(samples: list[ScoredTrajectory]) -> dict[str, float]:
    rewards = [sample.reward for sample in samples if sample.has_reward]
    groups = groups_of(samples)
    compared = groups if len(groups) < len(samples) else [samples]  # lone samples are compared across the step
    return reward_metrics(samples) | {
        "reward/std": statistics.pstdev(rewards) if rewards else math.nan,
        "reward/unscored": len(samples) - len(rewards),
        "groups/tied": mean(not rewards_differ(group) for group in compared),
        "tokens/prompt": sum(len(sequence.prompt_ids) for sample in samples for sequence in sample.sequences),
        "tokens/response": sum(sequence.length for sample in samples for sequence in sample.sequences),
    }


def why_no_signal(samples: list[ScoredTrajectory]) -> str:
    rewards = {sample.reward for sample in samples if sample.has_reward}
    if not rewards:
        return "no sample got a reward: every reward failed or returned None"
    if failures := sum(sample.failed for sample in samples):
        return f"{failures} of {len(samples)} responses failed (see errors.jsonl), and no group's rewards differ"
    if mean(sample.finish_reason is FinishReason.TRUNCATED for sample in samples) > 0.9 and max(rewards) <= 0:
        return "nearly every response was cut off before it could earn a reward. Raise --max-new-tokens"
    if len(rewards) > 1:
        return "all responses to each prompt got the same reward. Raise --temperature or --samples-per-prompt"
    return (
        f"every response got the reward {rewards.pop():g}. The task may be too hard or already solved, "
        "or the reward may not see the answer; samples.jsonl shows what the model wrote"
    )
