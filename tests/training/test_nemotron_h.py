"""Nemotron-H's Mamba2, MLPs and latent experts, against plain Transformers and the recurrence itself."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megarl.errors import UsageError
from megarl.families.model_weights import parameter_count
from megarl.families.registry import describe, read_config
from tests.support import oracle, tiny
from tests.support.learn import learn, make_samples
from tests.support.ranks import ROOT
from tests.training.test_gradients import BFLOAT16_NORM, SAMPLES, compare

slow = pytest.mark.slow
LATENT = {"moe_latent_size": 20, "n_group": 2, "topk_group": 1, "norm_topk_prob": False}
DENSE = {"hybrid_override_pattern": "M-M*-", "use_conv_bias": False, "conv_kernel": 3}


def long_samples():
    """Responses of several chunks, and prompts of several chunks and of fewer tokens than the convolution reads."""
    samples = make_samples(groups=2, size=2, longest=100)
    return samples + [
        sample | {"group": 9 + length, "prompt_ids": list(range(4, 4 + length))}
        for length in (1, 2, 70)
        for sample in make_samples(groups=1, size=2)
    ]


@pytest.mark.parametrize(
    ("size", "shape", "layout"),
    [
        # Two groups over four ranks, so that two context-parallel ranks share each one's keys and queries.
        (4, LATENT | {"n_groups": 2}, {"tp": 2, "cp": 2, "ep": 2, "recompute": "on"}),
        pytest.param(8, LATENT, {"tp": 2, "pp": 2, "ep": 2, "recompute_layers": 2, "recompute": "on"}, marks=slow),
        pytest.param(4, DENSE, {"tp": 2, "pp": 2, "tp_overlap": False}, marks=slow),
        pytest.param(3, {}, {"pp": 3, "stage_layers": [1, 5, 1], "moe_balance_coef": 1e-9}, marks=slow),
        pytest.param(2, {"n_groups": 3, "mamba_num_heads": 6}, {"cp": 2}, marks=slow),
    ],
)
def test_a_prompts_state_reaches_its_own_responses_and_no_others(model, size, shape, layout):
    folder, samples = model("nemotron_h", **shape), long_samples()
    compare(learn(size, [samples], model=folder, **layout), oracle.Oracle(oracle.load(folder)), samples)


@slow
def test_bfloat16_is_close_to_the_oracle(model):
    """On a GPU this is the case that runs flash-linear-attention."""
    folder = model("nemotron_h", hybrid_override_pattern="M-M*-", mamba_head_dim=32, ssm_state_size=32)
    outcome = learn(1, [SAMPLES], model=folder, dtype="bfloat16")
    compare(outcome, oracle.Oracle(oracle.load(folder)), tolerance=0.2, norm_tolerance=BFLOAT16_NORM)


@given(st.lists(st.integers(1, 140), min_size=1, max_size=3), st.sampled_from([0.01, 1.0, 30.0]))
def test_the_scan_in_chunks_is_the_recurrence(lengths, rate):
    from megarl.models import mamba_scan
    from megarl.models.recurrence import Runs

    torch.manual_seed(0)
    tokens, begun = sum(lengths), torch.randn(len(lengths), 4, 3, 5)
    steps = mamba_scan.Steps(*torch.randn(2, tokens, 2, 3), torch.randn(tokens, 4, 5), -rate * torch.rand(tokens, 4))
    outputs, states, inputs = [], [], zip(*steps, strict=True)
    for state, length in zip(begun, lengths, strict=True):
        for _, (query, key, value, decay) in zip(range(length), inputs, strict=False):
            state = decay.exp()[:, None, None] * state + key.repeat_interleave(2, 0)[..., None] * value[:, None]
            outputs.append((query.repeat_interleave(2, 0)[..., None] * state).sum(1))
        states.append(state)
    got = mamba_scan.scan(steps, Runs(lengths, None, None), begun)
    torch.testing.assert_close(got, (torch.stack(outputs), torch.stack(states)), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("Nemotron-H-8B", 8.1),
        ("NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", 31.6),
        pytest.param("Nemotron-3-Super", 120.7, marks=slow),
    ],
)
def test_published_configs_give_the_published_sizes_with_none_of_their_code(name, billions):
    arch = describe(read_config(ROOT / "tests/fixtures/shapes" / name), name)
    assert round(parameter_count(arch) / 1e9, 1) == billions


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"time_step_limit": [0.0, 0.1]}, "time_step_limit must be"),
        ({"sliding_window": 8}, "sliding_window: 8"),
        ({"n_shared_experts": 2}, "n_shared_experts: 2"),
        ({"tie_word_embeddings": True}, "tie_word_embeddings: true"),
        ({"residual_in_fp32": True}, "residual_in_fp32: true"),
        ({"conv_kernel": 8}, "conv_kernel must be from 2 to 7"),
        ({"attention_bias": True}, "attention_bias: true"),
        ({"hybrid_override_pattern": "M-M-"}, "needs a Mamba2 layer and an attention layer"),
    ],
)
def test_fields_on_which_the_libraries_disagree_are_refused(change, message):
    with pytest.raises(UsageError, match=message):
        describe(tiny.config("nemotron_h", **change), "tiny")
