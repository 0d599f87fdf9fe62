"""The losses of supervised training, DPO and reward models. Each term is a sum, which the caller divides."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megarl.config.offline import OfflineSettings

Terms = dict[str, Tensor]
TERMS = ("nll", "pair_loss", "correct", "chosen_reward", "rejected_reward")


class Sides(NamedTuple):
    """Each is [pairs, 2]: the chosen side, and then the rejected."""

    outputs: Tensor  # the sum of the targets' log-probs, or a reward model's score
    targets: Tensor  # how many each side has
    offsets: Tensor  # the reference's log-probs, or for a reward model the margin and 0


def dpo_terms(sides: Sides, kind: str, beta: float) -> Terms:
    """Rafailov et al. (2023). IPO (Azar et al., 2023) and sigmoid_norm take each side's mean over its tokens."""
    ratios = sides.outputs - sides.offsets
    compared = ratios if kind == "sigmoid" else ratios / sides.targets
    difference = compared[:, 0] - compared[:, 1]
    losses = (difference - 1 / (2 * beta)).square() if kind == "ipo" else -F.logsigmoid(beta * difference)
    return {"pair_loss": losses.sum(), "nll": -sides.outputs[:, 0].sum()} | _rewards(beta * ratios)


def reward_model_terms(sides: Sides, center_coef: float) -> Terms:
    """Bradley-Terry, with the margin of Touvron et al. (2023) and the centring of Eisenstein et al. (2023)."""
    scores = sides.outputs
    losses = -F.logsigmoid(scores[:, 0] - scores[:, 1] - sides.offsets[:, 0]) + center_coef * scores.sum(1).square()
    return {"pair_loss": losses.sum()} | _rewards(scores)


def _rewards(rewards: Tensor) -> Terms:
    chosen, rejected = rewards.unbind(1)
    return {"correct": (chosen > rejected).sum(), "chosen_reward": chosen.sum(), "rejected_reward": rejected.sum()}


def loss_weights(method: str, settings: OfflineSettings, examples: int, targets: int) -> dict[str, float]:
    """Returns each term's weight in the loss of so many examples. For pairs, `targets` counts the chosen sides'."""
    if method == "sft":
        return {"nll": 1 / targets}
    return {"pair_loss": 1 / examples} | ({"nll": settings.sft_coef / targets} if settings.sft_coef else {})


def sequence_sums(values: Tensor, ends: Tensor) -> Tensor:
    """Returns the sum of each run of `values`, in float64. `ends` are the runs' last places.

    Adding by index is atomic on a GPU, so that a model's sums would differ from those of an equal reference.
    """
    totals = values.cumsum(0, dtype=torch.float64).index_select(0, ends)
    return totals - F.pad(totals, (1, 0))[:-1]
