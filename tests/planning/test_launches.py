"""What a GPU would be asked to do, as far as it can be told without one."""

import pytest
import torch

from megarl.planning.kernel_launches import count
from tests.planning.test_planner import rehearsal
from tests.support.ranks import CONTEXT

SETTINGS = {"tp": 2, "pp": 2, "dtype": "bfloat16", "kl_coef": 0.1, "entropy_coef": 0.1, "tis_cap": 2}


@pytest.mark.parametrize(("algo", "stage"), [("gspo", 0), ("gspo", 1), ("ppo", 1)])
def test_a_micro_batch_never_waits_for_the_device(model, algo, stage):
    with CONTEXT.Pool(1) as pool:
        found = pool.apply(count, (*rehearsal(model, 4, algo=algo, **SETTINGS), stage))
    assert found["waits"] == {} and found["kernels"]["_varlen_attn"] == 2
    assert found["kernels"]["rotate_queries"] == found["kernels"]["fused_bias_swiglu.swiglu"] == 2
    assert not {"slice_backward", "constant_pad_nd", "roll"} & found["kernels"].keys()


def test_a_wait_is_noticed(model):
    with CONTEXT.Pool(1) as pool:
        assert pool.apply(_count_with_a_wait, rehearsal(model, 4, **SETTINGS))["waits"] == {"_local_scalar_dense": 1}


def _count_with_a_wait(config, grid, models):
    from megarl.algorithms import losses

    loss = losses.policy_loss
    losses.policy_loss = lambda logprobs, *rest: (logprobs[0].item(), loss(logprobs, *rest))[1]
    return count(config, grid, models, 1)


@pytest.mark.slow
def test_fused_functions_compile_to_what_they_say():
    """With the compiler's CPU back end here, and Triton on a GPU. A second length must give the same."""
    from megarl.models.packed_attention import pair_keys, rotate_queries
    from megarl.training.logprobs import _gradient, _summarize

    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        for tokens in (5, 11):
            key, value, cos, sin = (torch.randn(tokens, heads, 8) for heads in (2, 2, 1, 1))
            logits, targets = torch.randn(tokens, 17), torch.randint(-5, 22, (tokens,))
            normalizer, d_logprob, *entropy = torch.randn(4, tokens)
            for fused, args in (
                (rotate_queries, (key, cos, sin)),
                (pair_keys, (key, value, cos, sin)),
                (_summarize, (logits, targets, 0.7, True)),
                (_gradient, (logits, 0.7, normalizer, targets, d_logprob, tuple(entropy), 0.7, torch.float32)),
            ):
                got, wanted = (function(args[0].clone(), *args[1:]) for function in (fused.compiled, fused.function))
                torch.testing.assert_close(got, wanted)
            weights, key = torch.randn(tokens, 2, 2, 8), key.requires_grad_()
            outputs = (function(key, value, cos, sin) for function in (pair_keys.compiled, pair_keys.function))
            torch.testing.assert_close(*(torch.autograd.grad(output, key, weights) for output in outputs))
