"""From rewards to advantages."""

import math

import torch


def group_advantages(rewards: list[float], kind: str) -> list[float]:
    """One group's advantages. A NaN reward stays out of the baseline and gets none."""
    known = [reward for reward in rewards if not math.isnan(reward)]
    if len(set(known)) < 2:  # exactly zero, which subtracting a rounded mean would not give
        return [0.0] * len(rewards)
    count = len(known)
    mean = math.fsum(known) / len(known)
    deviation = math.sqrt(math.fsum((reward - mean) ** 2 for reward in known) / (count - 1))
    scale = {"group_norm": 1 / (deviation + 1e-6), "group_mean": 1.0, "leave_one_out": count / (count - 1)}[kind]
    return [0.0 if math.isnan(reward) else (reward - mean) * scale for reward in rewards]


def discounted_sums(values: torch.Tensor, discount: float) -> torch.Tensor:
    """out[t] = values[t] + discount * out[t + 1], in a logarithmic number of passes."""
    out = values.clone()
    reach = 1
    while reach < len(out):
        out[:-reach] += discount**reach * out[reach:]
        reach *= 2
    return out


def gae(rewards: torch.Tensor, values: torch.Tensor, gamma: float, lam: float) -> torch.Tensor:
    """One response's advantages, from [tokens] rewards and the value before each token. Nothing follows the end."""
    following = torch.cat([values[1:], values.new_zeros(1)])
    return discounted_sums(rewards + gamma * following - values, gamma * lam)


def moments(values: torch.Tensor) -> torch.Tensor:
    """Count, sum and sum of squares, which add up over ranks."""
    values = values.double()
    return torch.stack([torch.ones_like(values).sum(), values.sum(), values.square().sum()])


def mean_and_variance(count: float, total: float, squares: float) -> tuple[float, float]:
    mean = total / max(count, 1)
    return mean, max(0.0, squares - total * mean) / max(count - 1, 1)


def overlong_penalty(length: int, limit: int, share: float) -> float:
    """DAPO's soft penalty: 0 until the last `share` of the limit, then rising to 1."""
    return max(0.0, 1 - (limit - length) / (share * limit)) if share else 0.0
