"""Losses on the response tokens of one micro-batch. Every tensor is [tokens].

Each token carries its weight in the whole update's loss, so micro-batches and ranks simply add up.
"""

from collections.abc import Callable, Mapping

import torch

from megarl.config.algorithm import AlgorithmSettings

POLICY_SUMS = ("loss", "tokens", "fresh", "gap", "entropy", "kl", "clipped", "teacher_kl", "broken")
VALUE_SUMS = ("loss", "tokens", "clipped")
MAX_LOG_RATIO = 20.0

Columns = Mapping[str, torch.Tensor]


def token_weight(aggregation: str, chosen: int, samples: int, tokens: int, max_new_tokens: int) -> float:
    """For a sample with so many `chosen` tokens, in an update of so many samples and chosen tokens over all ranks."""
    denominators = {
        "token_mean": tokens,
        "sequence_mean": samples * chosen,
        "sequence_sum": samples,
        "constant": samples * max_new_tokens,
    }
    return 1 / max(1, denominators[aggregation])


def _exp(log_ratio: torch.Tensor) -> torch.Tensor:
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()


def _clipped(
    logprobs: torch.Tensor, old: torch.Tensor, advantage: torch.Tensor, columns: Columns, settings: AlgorithmSettings
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's loss, and whether it was clipped."""
    mask = columns["mask"]
    log_ratio = (logprobs - old) * mask
    if settings.ratio == "sequence":
        sums, counts = (torch.zeros_like(mask).index_add(0, columns["sample"], x) for x in (log_ratio, mask))
        log_ratio = (sums / counts.clamp(min=1))[columns["sample"]]
    ratio = _exp(log_ratio)
    bounded = ratio.clamp(1 - settings.clip_low, 1 + settings.clip_high)
    if settings.clipping == "weight":
        return -bounded.detach() * advantage * logprobs, bounded != ratio
    clipped = bounded * advantage < ratio * advantage
    counted = torch.where(clipped, bounded, ratio)
    if settings.dual_clip:
        runaway = (advantage < 0) & (counted > settings.dual_clip)
        counted, clipped = torch.where(runaway, settings.dual_clip, counted), clipped | runaway
    return -counted * advantage, clipped


def policy_loss(
    logprobs: torch.Tensor,
    entropy: torch.Tensor,
    columns: Columns,
    settings: AlgorithmSettings,
    kl_coef: float,
    users: Callable[[Columns], torch.Tensor] | None = None,
) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """Columns: `advantage`, `weight`, `mask`, `sample` (which response), `engine` and optionally `old`, `reference`
    and `teacher` log-probs. Without `old`, these weights have not moved in this step. `fresh` marks the tokens that
    this step's weights drew, where not all were, and `taught` those that the teacher has."""
    advantage, mask, old = columns["advantage"], columns["mask"], columns.get("old", logprobs.detach())
    stats = {}
    if "teacher" in columns:
        stats["teacher_kl"] = (old - columns["teacher"]) * columns["taught"]
        advantage = advantage - settings.teacher_coef * stats["teacher_kl"]
    if users:
        tensors = {f"{name}_logprobs": columns[name] for name in ("engine", "reference", "teacher") if name in columns}
        tensors |= {"logprobs": logprobs, "old_logprobs": old, "advantages": advantage, "entropy": entropy}
        # Through log-probs that count for nothing, so that a loss that ignores them still has a backward.
        losses = torch.where(mask > 0, users(tensors | {"mask": mask}), 0) + 0 * logprobs
        clipped, stats["broken"] = torch.zeros_like(mask), ~losses.isfinite() & logprobs.isfinite()
    else:
        losses, clipped = _clipped(logprobs, old, advantage, columns, settings)
    if settings.tis_cap:
        losses = losses * _exp(old - columns["engine"]).clamp(max=settings.tis_cap)

    kl = torch.zeros_like(mask)
    if "reference" in columns:  # Schulman's k3 estimator
        distance = ((columns["reference"] - logprobs) * mask).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
        kl = distance.expm1() - distance
        if settings.kl_cap:
            kl = kl.clamp(max=settings.kl_cap)
        if settings.kl_in == "loss":
            losses = losses + kl_coef * kl
    if settings.entropy_coef:
        losses = losses - settings.entropy_coef * entropy

    loss = (losses * columns["weight"] * mask).sum()
    fresh = columns.get("fresh", mask)
    gap = (old - columns["engine"]).abs() * fresh
    stats |= {"loss": loss, "tokens": mask, "gap": gap, "entropy": entropy * mask, "kl": kl, "clipped": clipped * mask}
    stats["fresh"] = fresh
    sums_and_max = {name: values.detach().sum() for name, values in stats.items()}
    return loss, sums_and_max | {"max_gap": torch.cat([gap, gap.new_zeros(1)]).max()}


def value_loss(values: torch.Tensor, columns: Columns, clip: float) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """Columns: `value` (at rollout time), `return` and `value_weight`."""
    old, target, weight = columns["value"], columns["return"], columns["value_weight"]
    errors = (values - target).square()
    bounded = (values.clamp(old - clip, old + clip) - target).square() if clip else errors
    clipped = bounded > errors
    loss = (0.5 * torch.where(clipped, bounded, errors) * weight).sum()
    return loss, {"loss": loss.detach(), "tokens": (weight > 0).sum(), "clipped": clipped.sum()}
