"""Advantages for a whole step, whose tokens are spread over the data-parallel ranks."""

import math
from functools import partial

import torch

from megarl.algorithms.advantages import discounted_sums, gae, group_advantages, mean_and_variance, moments
from megarl.algorithms.failures import apply_floors
from megarl.algorithms.users import UserFunction
from megarl.config.algorithm import AlgorithmSettings
from megarl.errors import RunError
from megarl.runtime import world
from megarl.samples import Sample, Tokens, groups_of, rows_of
from megarl.training.batches import MicroBatch


def is_per_token(settings: AlgorithmSettings) -> bool:
    return settings.advantage in ("gae", "batch_norm")


def credit_groups(samples: list[Sample], kind: str, penalties: dict[Sample, float] | None = None) -> None:
    totals = dict(zip(samples, apply_floors(samples, penalties), strict=True))
    for group in groups_of(samples):
        for sample, advantage in zip(group, group_advantages([totals[s] for s in group], kind), strict=True):
            for row in sample.rows:
                row.advantage = advantage


def credit(
    samples: list[Sample],
    batches: list[MicroBatch],
    settings: AlgorithmSettings,
    kl_coef: float,
    reports: bool,
    users: UserFunction | None = None,
) -> dict[str, float]:
    """Collective. Sets `advantage`, and `return` for a critic, in `batches`: none except on the last stage.

    `kl_coef` is 0 unless KL goes in the reward. One rank of each pipeline `reports` its part of the sums.
    """
    penalties: dict[Sample, torch.Tensor] = {}
    for batch in batches:
        columns = batch.columns
        columns["penalty"] = torch.zeros_like(columns["mask"])
        if kl_coef:
            columns["penalty"] = columns["mask"] * (kl_coef * (columns["old"] - columns["reference"]))
        penalties |= batch.by_sample("penalty")
    totals = None
    if kl_coef:
        rows = rows_of(samples)
        mine = [penalties[row].sum() if reports and row in penalties else torch.zeros(()) for row in rows]
        by_row = dict(zip(rows, world.total(torch.stack(mine)).tolist(), strict=True))
        totals = {sample: sum(by_row[row] for row in sample.rows) for sample in samples}
    if is_per_token(settings):
        apply_floors(samples, totals)
        return _credit_tokens(batches, penalties, settings, reports)
    if users:
        _credit_by(users, samples, totals)
    elif kl_coef:
        credit_groups(samples, str(settings.advantage), totals)
    for batch in batches:
        batch.set_column("advantage", lambda s: s.advantage if s.token_advantages is None else s.token_advantages)
    return {}


def _credit_by(users: UserFunction, samples: list[Sample], penalties: dict[Sample, float] | None) -> None:
    """Collective. The function is called once, on rank 0, with the whole step. A sample's rows lie end to end."""
    rewards = apply_floors(samples, penalties)
    lengths = [[row.length for row in sample.rows] for sample in samples]
    columns = torch.zeros(2, len(samples), max(map(sum, lengths)))
    for number, sample in enumerate(samples):
        if max(0, sample.owner) == world.rank() and sample.length:
            tokens = Tokens.joined([row.tokens for row in sample.rows])
            columns[:, number, : len(tokens)] = torch.stack([tokens.chosen, tokens.logprobs])
    mask, logprobs = world.total(columns)
    tensors = {"rewards": torch.tensor(rewards), "groups": torch.tensor([sample.group for sample in samples])}

    def call() -> torch.Tensor | RunError:
        try:
            return users(tensors | {"mask": mask, "engine_logprobs": logprobs}, mask.shape[:1], mask.shape).detach()
        except RunError as error:
            return error

    if isinstance(found := world.on_first(call), RunError):
        raise found
    by_token = torch.where(mask > 0, found.view(len(samples), -1), 0)
    if broken := (~by_token.isfinite()).sum().item():
        hint = " A sample has the reward NaN if it got none, or if its reward failed and it is left out."
        raise users.not_finite(broken, "" if all(sample.scored for sample in samples) else hint)
    for sample, own, sizes, whole in zip(samples, by_token, lengths, found, strict=True):
        for row, values in zip(sample.rows, own[: sum(sizes)].split(sizes), strict=True):
            row.advantage, row.token_advantages = (0.0, values) if whole.dim() else (whole.item(), None)


def _credit_tokens(
    batches: list[MicroBatch], penalties: dict[Sample, torch.Tensor], settings: AlgorithmSettings, reports: bool
) -> dict[str, float]:
    """Only chosen tokens are steps in time: discounting and GAE go from each straight to the next."""
    values: dict[Sample, torch.Tensor] = {}
    if settings.has_critic:
        values = {sample: value for batch in batches for sample, value in batch.by_sample("value").items()}
    advantages, returns = {}, {}  # [chosen tokens]
    sums = torch.zeros(2, 3, dtype=torch.float64)
    for sample, penalty in penalties.items():
        if not sample.scored or not sample.chosen:
            continue
        chosen = sample.chosen_places
        early = sample.tokens.rewards[chosen].double()  # these are part of the sample's reward
        rewards = early - penalty[chosen].double()
        rewards[-1] += sample.reward - early.sum()
        if sample.failed:  # its reward is its whole total, and what it earned on the way is void
            rewards[:-1], rewards[-1] = 0.0, sample.reward
        if settings.has_critic:
            value = values[sample][chosen].double()
            advantages[sample] = gae(rewards, value, settings.gamma, settings.gae_lambda)
            returns[sample] = advantages[sample] + value
        else:
            advantages[sample] = returns[sample] = discounted_sums(rewards, settings.gamma)
        if reports:
            sums += torch.stack([moments(advantages[sample]), moments(returns[sample])])
    (mean, variance), (_, return_variance) = (mean_and_variance(*row) for row in world.total(sums).tolist())
    # Below this the spread is rounding, and equal rewards must give exactly no advantage.
    scale = 1 / math.sqrt(variance + 1e-8) if variance > 1e-12 * mean**2 else 0.0
    whitened = {sample: (advantage - mean) * scale for sample, advantage in advantages.items()}
    for batch in batches:
        batch.set_column("advantage", partial(_spread, whitened))
        batch.set_column("return", partial(_spread, returns))
        for sample, advantage in batch.by_sample("advantage").items():
            sample.token_advantages = advantage
    if not settings.has_critic:
        return {}
    return {"critic/explained_variance": 1 - variance / return_variance if return_variance > 0 else 0.0}


def _spread(by_sample: dict[Sample, torch.Tensor], sample: Sample) -> torch.Tensor:
    """From [chosen tokens] to [tokens], with 0 for the others."""
    spread = torch.zeros(sample.length)
    if sample in by_sample:
        spread[sample.chosen_places] = by_sample[sample].float()
    return spread
