"""What changes from step to step."""

import math
from typing import NamedTuple

from megarl.config.algorithm import AlgorithmSettings
from megarl.config.optimizer import OptimizerSettings


def lr_share(settings: OptimizerSettings, step: int, total_steps: int) -> float:
    """The share of the full rate at `step`, counted from 1. Past `total_steps` it stays where the decay ended."""
    if step <= settings.warmup_steps:
        return step / settings.warmup_steps
    done = min(1.0, (step - 1 - settings.warmup_steps) / max(1, total_steps - settings.warmup_steps))
    left = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[settings.lr_schedule]
    return settings.min_lr_share + (1 - settings.min_lr_share) * left


class Rates(NamedTuple):
    policy: float | None  # None while only the critic learns
    critic: float


def learning_rates(settings: OptimizerSettings, step: int, total_steps: int, critic_warmup: int) -> Rates:
    """Each model's schedule starts with its own first update, and both end at `total_steps`."""
    critic = settings.critic_lr * lr_share(settings, step, total_steps)
    if step <= critic_warmup:
        return Rates(None, critic)
    return Rates(settings.lr * lr_share(settings, step - critic_warmup, total_steps - critic_warmup), critic)


def adapt_kl_coef(settings: AlgorithmSettings, coef: float, kl_per_response: float, samples: int) -> float:
    """The proportional controller of Ziegler et al. (2019)."""
    if not settings.kl_target:
        return coef
    error = min(0.2, max(-0.2, kl_per_response / settings.kl_target - 1))
    return coef * (1 + error * min(1.0, samples / settings.kl_horizon))
