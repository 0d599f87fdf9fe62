"""Figures of an evaluation, each mean with its standard error."""

import math
from collections import defaultdict
from collections.abc import Mapping

from megarl.algorithms.failure_rewards import floors
from megarl.reporting.metrics import by_source, reward_metrics, with_each_task
from megarl.trajectories import FinishReason, ScoredTrajectory, groups_of

# A figure as a ratio of two sums, with both sums' terms for each prompt.
Ratios = dict[str, dict[int, tuple[float, float]]]


def pass_at(k: int, samples: int, passes: int) -> float:
    """Returns pass@k, by the unbiased estimate of Chen et al. (2021)."""
    return 1 - math.comb(samples - passes, k) / math.comb(samples, k)


def eval_metrics(
    samples: list[ScoredTrajectory],
    count: int,
    pass_rewards: Mapping[str, float],
    divergences: dict[ScoredTrajectory, float] | None = None,
) -> dict[str, float]:
    """Returns the `eval/` metrics. `divergences` are each sample's sum of log-probs less its teacher's."""
    metrics = with_each_task(samples, lambda own: _metrics(own, count, pass_rewards, divergences or {}))
    return {f"eval/{name}": value for name, value in metrics.items()}


def _metrics(
    samples: list[ScoredTrajectory],
    count: int,
    pass_rewards: Mapping[str, float],
    divergences: dict[ScoredTrajectory, float],
) -> dict[str, float]:
    ratios: Ratios = defaultdict(dict)

    def add(name: str, sample: ScoredTrajectory, value: float, weight: float = 1) -> None:
        if not math.isnan(value):
            total, weights = ratios[name].get(sample.key.group, (0.0, 0.0))
            ratios[name][sample.key.group] = total + value, weights + weight

    sizes = sorted({count, *(2**power for power in range(count.bit_length()))})
    for prefix, part in {"": samples, **{f"source/{name}/": own for name, own in by_source(samples).items()}}.items():
        for group in groups_of(part):
            passes = sum(sample.passes(pass_rewards[sample.request.task]) for sample in group)
            for k in sizes:
                add(f"{prefix}pass@{k}", group[0], pass_at(k, count, passes))
            for sample in group:
                add(f"{prefix}reward/mean", sample, sample.reward)
    for name, values in _reward_figures(samples).items():
        for sample, value in values.items():
            add(f"reward/{name}", sample, value)
    for sample in samples:
        figures = {"length/mean": sample.sampled_tokens, "turns/mean": sample.turns}
        for name, value in (figures | {"length/truncated": sample.finish_reason is FinishReason.TRUNCATED}).items():
            add(name, sample, value)
        if sample in divergences and sample.sampled_tokens:
            add("teacher/kl", sample, divergences[sample], sample.sampled_tokens)
    metrics = {}
    for name, by_prompt in ratios.items():
        metrics[name], metrics[f"{name}/stderr"] = _with_error(list(by_prompt.values()))
    return reward_metrics(samples) | metrics


def _reward_figures(samples: list[ScoredTrajectory]) -> dict[str, dict[ScoredTrajectory, float]]:
    """Returns each reward's score and extras. A sample that lacks one through a failure gets that figure's floor."""
    figures: dict[str, dict[ScoredTrajectory, float]] = defaultdict(dict)
    if all(sample.failed for sample in samples):
        figures.update({f"{name.partition('/')[0]}/mean": {} for sample in samples for name in sample.scores})
    for sample in samples:
        for name, value in sample.scores.items():
            if not name.endswith("/failed"):
                figures[name][sample] = value
    for name, values in figures.items():
        reward = name.partition("/")[0]
        for sample, floor in floors(samples, values).items():
            is_its_own = f"{reward}/failed" in sample.scores  # and not only another task's reward
            if reward in sample.errors or (is_its_own and sample.finish_reason is FinishReason.FAILED):
                values.setdefault(sample, floor)
    return figures


def _with_error(terms: list[tuple[float, float]]) -> tuple[float, float]:
    """Returns a mean and its standard error over prompts, since the responses to one are not independent."""
    count = len(terms)
    weights = math.fsum(weight for _, weight in terms)
    ratio = math.fsum(total for total, _ in terms) / weights
    squares = math.fsum((total - ratio * weight) ** 2 for total, weight in terms)
    return ratio, math.sqrt(squares * count / (count - 1)) / weights if count > 1 else math.nan
