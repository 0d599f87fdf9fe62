"""--dual-clip and --kl-cap against their published formulas, a token at a time in plain Python."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megarl.algorithms.losses import PolicyInputs, policy_loss
from megarl.config.algorithm import AlgorithmSettings
from megarl.config.loading import load_config


def loss_of(tokens, kl_coef, **settings):
    new, old, reference, advantage = torch.tensor(tokens, dtype=torch.float64).T
    new, ones = new.clone().requires_grad_(), torch.ones_like(old)
    inputs = PolicyInputs(ones, ones, advantage, ones.long(), old, ones, old, reference)
    loss, sums = policy_loss(new, ones, inputs, AlgorithmSettings(**settings), kl_coef)
    loss.backward()
    return loss.item(), new.grad.tolist(), sums


def by_the_formula(new, old, reference, advantage, dual_clip, kl_cap):
    ratio = math.exp(new - old)
    objective = min(ratio * advantage, min(max(ratio, 0.8), 1.2) * advantage)
    if advantage < 0 and dual_clip:
        objective = max(objective, dual_clip * advantage)
    k3 = math.exp(reference - new) - (reference - new) - 1
    return -objective + 0.1 * min(k3, kl_cap or math.inf)


LOGPROB = st.integers(-60, 0).map(lambda tenths: tenths / 10)
TOKENS = st.lists(st.tuples(LOGPROB, LOGPROB, LOGPROB, st.sampled_from([-2.0, -0.5, 0.0, 1.5])), min_size=1, max_size=8)


@given(TOKENS, st.sampled_from([0, 1.1, 3]), st.sampled_from([0, 0.5, 10]))
def test_the_loss_and_its_gradient(tokens, dual_clip, kl_cap):
    loss, gradient, _ = loss_of(tokens, 0.1, dual_clip=dual_clip, kl_cap=kl_cap)
    assert loss == pytest.approx(sum(by_the_formula(*token, dual_clip, kl_cap) for token in tokens))
    for (new, *rest), slope in zip(tokens, gradient, strict=True):
        above, below = (by_the_formula(new + step, *rest, dual_clip, kl_cap) for step in (1e-6, -1e-6))
        assert slope == pytest.approx((above - below) / 2e-6, rel=1e-4, abs=1e-6)


def test_one_bad_token_no_longer_owns_the_kl():
    token = [(-10.5, -10.5, -0.5, 0.0)]
    assert loss_of(token, 1.0)[2]["kl"] == pytest.approx(22015.47, abs=0.01)
    assert loss_of(token, 1.0, kl_cap=10)[2]["kl"] == 10


def test_a_dual_clip_inside_the_ordinary_one_is_refused():
    assert load_config({"dual_clip": 0.5})[1] == ["--dual-clip 0.5: Input should be above 1, such as 3, or 0 for none."]
