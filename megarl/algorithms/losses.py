"""Losses on the response tokens of one micro-batch. Every tensor is [tokens].

Each token carries its weight in the whole update's loss, so micro-batches and ranks simply add up.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

from megarl.config.algorithm import AlgorithmSettings

POLICY_SUMS = ("loss", "tokens", "fresh", "gap", "capped_gap", "entropy", "kl", "clipped", "teacher_kl", "broken")
VALUE_SUMS = ("loss", "tokens", "clipped")
MAX_LOG_RATIO = 20.0


class PolicyInputs(NamedTuple):
    mask: torch.Tensor  # 1 for sampled tokens
    weight: torch.Tensor
    advantages: torch.Tensor
    sequence: torch.Tensor  # which response a token is of
    engine_logprobs: torch.Tensor
    is_fresh: torch.Tensor  # 1 for sampled tokens that this step's weights sampled
    old_logprobs: torch.Tensor | None = None  # None: the weights have not moved in this step
    reference_logprobs: torch.Tensor | None = None
    teacher_logprobs: torch.Tensor | None = None
    teacher_mask: torch.Tensor | None = None  # 1 for sampled tokens that the teacher's vocabulary has


class ValueInputs(NamedTuple):
    old_values: torch.Tensor  # at rollout time
    returns: torch.Tensor
    weight: torch.Tensor


def token_weight(aggregation: str, sampled: int, samples: int, tokens: int, max_new_tokens: int) -> float:
    """For a sample with so many `sampled` tokens, in an update of so many samples and sampled tokens over all ranks."""
    denominators = {
        "token_mean": tokens,
        "sequence_mean": samples * sampled,
        "sequence_sum": samples,
        "constant": samples * max_new_tokens,
    }
    return 1 / max(1, denominators[aggregation])


def _exp(log_ratio: torch.Tensor) -> torch.Tensor:
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()


def _clipped(
    logprobs: torch.Tensor,
    old: torch.Tensor,
    advantage: torch.Tensor,
    inputs: PolicyInputs,
    settings: AlgorithmSettings,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's loss, and whether it was clipped."""
    mask = inputs.mask
    log_ratio = (logprobs - old) * mask
    if settings.ratio == "sequence":
        sums, counts = (torch.zeros_like(mask).index_add(0, inputs.sequence, x) for x in (log_ratio, mask))
        log_ratio = (sums / counts.clamp(min=1))[inputs.sequence]
    ratio = _exp(log_ratio)
    bounded = ratio.clamp(1 - settings.clip_low, 1 + settings.clip_high)
    if settings.clipping == "weight":
        return -bounded.detach() * advantage * logprobs, bounded != ratio
    clipped = bounded * advantage < ratio * advantage
    counted = torch.where(clipped, bounded, ratio)
    if settings.dual_clip:
        runaway = (advantage < 0) & (counted > settings.dual_clip)
        counted = torch.where(runaway, settings.dual_clip, counted)
        clipped = clipped | runaway
    return -counted * advantage, clipped


def policy_loss(
    logprobs: torch.Tensor,
    entropy: torch.Tensor,
    inputs: PolicyInputs,
    settings: AlgorithmSettings,
    kl_coef: float,
    users: Callable[[Mapping[str, torch.Tensor]], torch.Tensor] | None = None,
    gap_cap: float = 0.0,
) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """Returns the loss, and sums for the metrics. The teacher's term joins the advantage here, where `old` is known."""
    advantage = inputs.advantages
    mask = inputs.mask
    old = logprobs.detach() if inputs.old_logprobs is None else inputs.old_logprobs
    stats = {}
    if inputs.teacher_logprobs is not None and inputs.teacher_mask is not None:
        stats["teacher_kl"] = (old - inputs.teacher_logprobs) * inputs.teacher_mask
        advantage = advantage - settings.teacher_coef * stats["teacher_kl"]
    if users:
        tensors = {name: one for name, one in inputs._asdict().items() if "logprobs" in name and one is not None}
        tensors |= {"logprobs": logprobs, "old_logprobs": old, "advantages": advantage, "entropy": entropy}
        # Through log-probs that count for nothing, so that a loss that ignores them still has a backward.
        losses = torch.where(mask > 0, users(tensors | {"mask": mask}), 0) + 0 * logprobs
        clipped = torch.zeros_like(mask)
        stats["broken"] = ~losses.isfinite() & logprobs.isfinite()
    else:
        losses, clipped = _clipped(logprobs, old, advantage, inputs, settings)
    if settings.tis_cap:
        losses = losses * _exp(old - inputs.engine_logprobs).clamp(max=settings.tis_cap)

    kl = torch.zeros_like(mask)
    if inputs.reference_logprobs is not None:  # Schulman's k3 estimator
        distance = ((inputs.reference_logprobs - logprobs) * mask).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
        kl = distance.expm1() - distance
        if settings.kl_cap:
            kl = kl.clamp(max=settings.kl_cap)
        if settings.kl_in == "loss":
            losses = losses + kl_coef * kl
    if settings.entropy_coef:
        losses = losses - settings.entropy_coef * entropy

    loss = (losses * inputs.weight * mask).sum()
    gap = (old - inputs.engine_logprobs).abs() * inputs.is_fresh
    stats |= {"loss": loss, "tokens": mask, "gap": gap, "entropy": entropy * mask, "kl": kl, "clipped": clipped * mask}
    stats["fresh"] = inputs.is_fresh
    if gap_cap:
        stats["capped_gap"] = gap.clamp(max=gap_cap)
    sums_and_max = {name: values.detach().sum() for name, values in stats.items()}
    return loss, sums_and_max | {"max_gap": torch.cat([gap, gap.new_zeros(1)]).max()}


def value_loss(values: torch.Tensor, inputs: ValueInputs, clip: float) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    old, target, weight = inputs
    errors = (values - target).square()
    bounded = (values.clamp(old - clip, old + clip) - target).square() if clip else errors
    clipped = bounded > errors
    loss = (0.5 * torch.where(clipped, bounded, errors) * weight).sum()
    return loss, {"loss": loss.detach(), "tokens": (weight > 0).sum(), "clipped": clipped.sum()}
