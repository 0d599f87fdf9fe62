"""A step's advantages, whose tokens are spread over the data-parallel ranks. algorithms/ has the formulas."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch

from megarl.algorithms.advantages import discounted_sums, gae, group_advantages, mean_and_variance, moments
from megarl.algorithms.failure_rewards import with_floors
from megarl.algorithms.user_functions import UserFunction
from megarl.config.algorithm import AlgorithmSettings
from megarl.rl.train_batch import TrainBatch
from megarl.runtime.ranks import RankGroup
from megarl.training.train_sequence import TrainSequence
from megarl.trajectories import ScoredTrajectory, Tokens, groups_of

BySequence = dict[int, torch.Tensor]  # [tokens after the prompt], for this rank's sequences, on the last stage alone


@dataclass(frozen=True)
class Advantages:
    samples: list[ScoredTrajectory]  # a failed one's reward follows the others' less their KL penalties
    values: dict[int, float] | BySequence  # by sequence
    reported: dict[int, float] | BySequence  # this rank's part of what --save-rollouts writes
    returns: BySequence = field(default_factory=dict)  # the critic's targets
    metrics: dict[str, float] = field(default_factory=dict)


def is_by_group(settings: AlgorithmSettings) -> bool:
    """Whether rewards alone decide the advantages, before any forward pass."""
    return settings.advantage in ("group_norm", "group_mean", "leave_one_out")


def by_group(samples: list[ScoredTrajectory], kind: str, penalties: list[float] | None = None) -> list[float]:
    """Returns each sample's advantage within its group."""
    totals = dict(zip(samples, _totals(samples, penalties), strict=True))
    found: dict[ScoredTrajectory, float] = {}
    for group in groups_of(samples):
        found.update(zip(group, group_advantages([totals[sample] for sample in group], kind), strict=True))
    return [found[sample] for sample in samples]


def compute_advantages(
    batch: TrainBatch,
    kl_penalties: BySequence | None,
    values: BySequence,
    settings: AlgorithmSettings,
    users: UserFunction | None,
    ranks: RankGroup,
    *,
    is_last_stage: bool,
    reports: bool,
) -> Advantages:
    """Collective. `kl_penalties` is None unless KL goes in the reward. One rank of each pipeline `reports` its sums."""
    penalties = None
    if kl_penalties is not None:
        nothing = torch.zeros(())
        mine = [
            kl_penalties[n].sum() if reports and n in kl_penalties else nothing for n in range(len(batch.sample_of))
        ]
        penalties = batch.sum_by_sample(ranks.all_reduce(torch.stack(mine)).tolist())
    samples = with_floors(batch.samples, penalties)
    if users:
        found = _by_users_function(users, samples, _totals(samples, penalties), ranks)
        return Advantages(samples, found, found if ranks.rank == 0 else {})
    if is_by_group(settings):
        of_samples = by_group(samples, str(settings.advantage), penalties)
        of_sequences = {index: of_samples[number] for index, number in enumerate(batch.sample_of)}
        return Advantages(samples, of_sequences, of_sequences if ranks.rank == 0 else {})
    sequences = {one: samples[batch.sample_of[one.index]] for one in batch.sequences if is_last_stage}
    return _by_token(samples, sequences, kl_penalties or {}, values, settings, ranks, reports)


def _totals(samples: list[ScoredTrajectory], penalties: list[float] | None) -> list[float]:
    """Returns each sample's reward less its penalty. A failed sample's reward is its total already."""
    penalties = penalties or [0.0] * len(samples)
    pairs = zip(with_floors(samples, penalties), penalties, strict=True)
    return [sample.reward if sample.failed else sample.reward - penalty for sample, penalty in pairs]


def _by_users_function(
    users: UserFunction, samples: list[ScoredTrajectory], totals: list[float], ranks: RankGroup
) -> BySequence:
    """Collective. The function is called once, on rank 0, with the whole step. A sample's sequences lie end to end."""
    lengths = [[sequence.length for sequence in sample.sequences] for sample in samples]
    columns = torch.zeros(2, len(samples), max(map(sum, lengths)))
    for number, sample in enumerate(samples):
        if sample.trajectory:
            tokens = Tokens.concatenate([sequence.response for sequence in sample.trajectory.sequences])
            columns[:, number, : len(tokens)] = torch.from_numpy(np.stack([tokens.loss_mask, tokens.logprobs]))
    mask, logprobs = ranks.all_reduce(columns)
    tensors = {"rewards": torch.tensor(totals), "groups": torch.tensor([sample.key.group for sample in samples])}
    tensors |= {"mask": mask, "engine_logprobs": logprobs}
    scores = {
        name: torch.tensor([sample.scores.get(f"{name}/mean", math.nan) for sample in samples])
        for name in users.score_names
    }
    offered = {**tensors, "tasks": [sample.request.task for sample in samples], "scores": scores}
    found = ranks.run_on_first(lambda: users(offered, mask.shape[:1], mask.shape).detach())
    by_token = torch.where(mask > 0, found.view(len(samples), -1), 0)
    if broken := (~by_token.isfinite()).sum().item():
        hint = " A sample has the reward NaN if it got none, or if its reward failed and it is left out."
        raise users.not_finite(broken, "" if all(sample.has_reward for sample in samples) else hint)
    parts = [
        (part if whole.dim() else whole).clone()  # or each would be pickled with all the others
        for own, sizes, whole in zip(by_token, lengths, found, strict=True)
        for part in own[: sum(sizes)].split(sizes)
    ]
    return dict(enumerate(parts))


def _by_token(
    samples: list[ScoredTrajectory],
    sequences: dict[TrainSequence, ScoredTrajectory],
    penalties: BySequence,
    values: BySequence,
    settings: AlgorithmSettings,
    ranks: RankGroup,
    reports: bool,
) -> Advantages:
    """GAE or discounted returns, whitened over the step. Only sampled tokens are steps in time."""
    raw: BySequence = {}  # these two are [sampled tokens]
    returns: BySequence = {}
    sums = torch.zeros(2, 3, dtype=torch.float64)
    for sequence, sample in sequences.items():
        index = sequence.index
        if not sample.has_reward or not sequence.loss_mask.any():
            continue
        sampled = _sampled_places(sequence)
        earned = torch.from_numpy(sequence.inputs["step_rewards"])[sampled].double()  # part of the sample's reward
        rewards = earned - (penalties[index][sampled].double() if penalties else 0)
        rewards[-1] += sample.reward - earned.sum()
        if sample.failed:  # its reward is its whole total, and what it earned on the way is void
            rewards[:-1] = 0.0
            rewards[-1] = sample.reward
        if settings.has_critic:
            value = values[index][sampled].double()
            raw[index] = gae(rewards, value, settings.gamma, settings.gae_lambda)
            returns[index] = raw[index] + value
        else:
            raw[index] = returns[index] = discounted_sums(rewards, settings.gamma)
        if reports:
            sums += torch.stack([moments(raw[index]), moments(returns[index])])
    (mean, variance), (_, return_variance) = (mean_and_variance(*row) for row in ranks.all_reduce(sums).tolist())
    # Below this the spread is rounding, and equal rewards must give exactly no advantage.
    scale = 1 / math.sqrt(variance + 1e-8) if variance > 1e-12 * mean**2 else 0.0
    whitened = {index: (advantage - mean) * scale for index, advantage in raw.items()}
    advantages = {sequence.index: _scattered(whitened, sequence) for sequence in sequences}
    if not settings.has_critic:
        means = {one.index: advantages[one.index][_sampled_places(one)].mean() for one in sequences if reports}
        return Advantages(samples, advantages, means)
    targets = {sequence.index: _scattered(returns, sequence) for sequence in sequences}
    explained = 1 - variance / return_variance if return_variance > 0 else 0.0
    return Advantages(
        samples, advantages, advantages if reports else {}, targets, {"critic/explained_variance": explained}
    )


def _sampled_places(sequence: TrainSequence) -> torch.Tensor:
    return torch.from_numpy(sequence.loss_mask.nonzero()[0])


def _scattered(of_sampled: BySequence, sequence: TrainSequence) -> torch.Tensor:
    """From [sampled tokens] to [tokens], with 0 for the others."""
    values = torch.zeros(sequence.length)
    if sequence.index in of_sampled:
        values[_sampled_places(sequence)] = of_sampled[sequence.index].float()
    return values
