"""GRPO's advantage and loss, as a start for your own: --advantage examples/research.py:advantage, and so --loss."""

import torch


def advantage(rewards, groups):
    """Both are [samples]. A sample that is left out has the reward NaN."""
    advantages = torch.zeros_like(rewards)
    for group in groups.unique():
        scored = (groups == group) & rewards.isfinite()
        own = rewards[scored]
        if len(own.unique()) > 1:
            advantages[scored] = (own - own.mean()) / (own.std() + 1e-6)
    return advantages


def loss(logprobs, old_logprobs, advantages):
    """One sample's tokens. Those that the policy did not choose are masked afterwards."""
    ratio = (logprobs - old_logprobs).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
