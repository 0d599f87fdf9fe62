"""Advantages for a whole step, whose tokens are spread over the data-parallel ranks."""

import math

import torch

from megarl.algorithms.advantages import discounted_sums, gae, group_advantages, mean_and_variance, moments
from megarl.config.algorithm import AlgorithmSettings
from megarl.runtime import world
from megarl.samples import Sample, groups_of
from megarl.training.batches import MicroBatch


def is_per_token(settings: AlgorithmSettings) -> bool:
    return settings.advantage in ("gae", "batch_norm")


def credit_groups(samples: list[Sample], kind: str, penalties: dict[Sample, float] | None = None) -> None:
    for group in groups_of(samples):
        rewards = [sample.reward - (penalties[sample] if penalties else 0.0) for sample in group]
        for sample, advantage in zip(group, group_advantages(rewards, kind), strict=True):
            sample.advantage = advantage


def credit(
    samples: list[Sample], batches: list[MicroBatch], settings: AlgorithmSettings, kl_coef: float, reports: bool
) -> dict[str, float]:
    """Collective. Sets `advantage`, and `return` for a critic, in `batches`: none except on the last stage.

    `kl_coef` is 0 unless KL goes in the reward. One rank of each pipeline `reports` its part of the sums.
    """
    penalties: dict[Sample, torch.Tensor] = {}
    for batch in batches:
        columns = batch.columns
        columns["penalty"] = columns["mask"] * (kl_coef * (columns["old"] - columns["reference"]) if kl_coef else 0.0)
        penalties |= batch.by_sample("penalty")
    if is_per_token(settings):
        return _credit_tokens(batches, penalties, settings, reports)
    if kl_coef:
        mine = [penalties[s].sum() if reports and s in penalties else torch.zeros(()) for s in samples]
        totals = world.total(torch.stack(mine)).tolist()
        credit_groups(samples, settings.advantage, dict(zip(samples, totals, strict=True)))
    for batch in batches:
        batch.set_column("advantage", lambda sample: sample.advantage)
    return {}


def _credit_tokens(
    batches: list[MicroBatch], penalties: dict[Sample, torch.Tensor], settings: AlgorithmSettings, reports: bool
) -> dict[str, float]:
    critic = settings.advantage == "gae"
    values = {sample: value for batch in batches if critic for sample, value in batch.by_sample("value").items()}
    advantages, returns, sums = {}, {}, torch.zeros(2, 3, dtype=torch.float64)
    for sample, penalty in penalties.items():
        if sample.scored:
            rewards = -penalty.double()
            rewards[-1] += sample.reward
            if critic:
                advantages[sample] = gae(rewards, values[sample].double(), settings.gamma, settings.gae_lambda)
            else:
                advantages[sample] = discounted_sums(rewards, settings.gamma)
            returns[sample] = advantages[sample] + values.get(sample, 0.0)
            sums += reports * torch.stack([moments(advantages[sample]), moments(returns[sample])])
    (mean, variance), (_, return_variance) = (mean_and_variance(*row) for row in world.total(sums).tolist())
    # Below this the spread is rounding, and equal rewards must give exactly no advantage.
    scale = 1 / math.sqrt(variance + 1e-8) if variance > 1e-12 * mean**2 else 0.0
    for sample in penalties:
        whitened = (advantages[sample] - mean) * scale if sample.scored else torch.zeros(sample.length)
        sample.token_advantages = whitened.float()
    for batch in batches:
        batch.set_column("advantage", lambda sample: sample.token_advantages)  # type: ignore[arg-type,return-value]
        batch.set_column("return", lambda sample: returns.get(sample, 0.0))
    if not critic:
        return {}
    return {"critic/explained_variance": 1 - variance / return_variance if return_variance > 0 else 0.0}
