import itertools
import math

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from megarl.algorithms.advantages import discounted_sums, group_advantages
from megarl.algorithms.losses import PolicyInputs, policy_loss
from megarl.algorithms.schedules import adapt_kl_coef, lr_share
from megarl.config.algorithm import AlgorithmSettings
from megarl.config.optimizer import OptimizerSettings
from megarl.reporting.eval_metrics import pass_at

NUMBERS = st.floats(-100, 100)


@given(NUMBERS, st.integers(1, 17), st.sampled_from(["group_norm", "group_mean", "leave_one_out"]))
def test_equal_rewards_give_exactly_zero(reward, count, kind):
    assert group_advantages([reward] * count + [math.nan], kind) == [0.0] * (count + 1)


@given(st.lists(NUMBERS, min_size=2, max_size=9))
def test_a_failed_reward_is_not_in_the_baseline(rewards):
    values = torch.tensor(rewards, dtype=torch.float64)
    wanted = [0.0, *((values - values.mean()) / (values.std() + 1e-6)).tolist()]
    assert group_advantages([math.nan, *rewards], "group_norm") == pytest.approx(wanted, abs=1e-6)


@given(st.lists(NUMBERS, min_size=1, max_size=40), st.floats(0, 1))
def test_discounted_sums(values, discount):
    wanted = [sum(discount**k * value for k, value in enumerate(values[t:])) for t in range(len(values))]
    assert discounted_sums(torch.tensor(values, dtype=torch.float64), discount).tolist() == pytest.approx(
        wanted, abs=1e-8
    )


@pytest.mark.parametrize(("ratio", "clipping"), itertools.product(["token", "sequence"], ["objective", "weight"]))
def test_extreme_and_masked_tokens_keep_the_gradient_finite(ratio, clipping):
    logprobs = torch.tensor([-1.0, -500.0, -1.0], requires_grad=True)
    far = torch.tensor([-500.0, -1.0, -900.0])
    mask, ones = torch.tensor([1.0, 1.0, 0.0]), torch.ones(3)
    inputs = PolicyInputs(mask, ones, -ones, torch.tensor([0, 1, 1]), logprobs.detach(), mask, far, far)
    loss, _ = policy_loss(
        logprobs, torch.zeros(3), inputs, AlgorithmSettings(ratio=ratio, clipping=clipping, tis_cap=2), 0.1
    )
    loss.backward()
    assert loss.isfinite() and logprobs.grad.isfinite().all() and logprobs.grad[2] == 0


@pytest.mark.parametrize("name", ["linear", "cosine"])
def test_decay_is_transformers_after_warm_up(name):
    theirs = transformers.get_scheduler(name, torch.optim.SGD([torch.zeros(1)]), 4, 20).lr_lambdas[0]
    ours = [lr_share(OptimizerSettings(lr_schedule=name, warmup_steps=4), step, 20) for step in range(1, 30)]
    assert ours == pytest.approx([0.25, 0.5, 0.75, 1] + [theirs(step) for step in range(4, 20)] + [0] * 9)


def test_the_kl_controller():
    settings = AlgorithmSettings(kl_target=6, kl_horizon=1000)
    assert [adapt_kl_coef(settings, 1.0, kl, 100) for kl in (0, 6, 6.6, 60)] == pytest.approx([0.98, 1, 1.01, 1.02])


@given(st.lists(st.booleans(), min_size=1, max_size=8), st.integers(1, 8))
def test_pass_at_k_is_the_share_of_subsets_with_a_pass(passes, k):
    subsets = list(itertools.combinations(passes, k := min(k, len(passes))))
    assert pass_at(k, len(passes), sum(passes)) == pytest.approx(sum(map(any, subsets)) / len(subsets))
