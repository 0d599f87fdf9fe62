"""The families that bring their own blocks, against plain Transformers."""

import inspect
from itertools import pairwise

import pytest
import torch

from tests.support import lora, oracle, tiny
from tests.support.learn import learn, make_samples
from tests.training.test_gradients import BFLOAT16_NORM, SAMPLES, compare


def experts(family, size):
    return {"ep": size} if tiny.has_experts(family) else {}


@pytest.mark.parametrize("family", [*tiny.NEWER, *tiny.SLOW_NEWEST])
@pytest.mark.parametrize(
    "layout",
    [
        {"tp": 2, "pp": 2, "recompute": "on", "micro_batch_tokens": 24},
        {"tp": 2, "cp": 2},
        pytest.param({"tp": 4, "rollout_tp": 2}, marks=pytest.mark.slow),
        pytest.param({"cp": 2, "pp": 2, "virtual_stages": 2, "optimizer_offload": "on"}, marks=pytest.mark.slow),
    ],
)
def test_logits_and_gradients(model, family, layout):
    outcome = learn(4, [SAMPLES], model=model(family), **layout, **experts(family, layout.get("cp", 1)))
    compare(outcome, oracle.Oracle(oracle.load(model(family))))


def test_a_state_is_carried_over_many_chunks_and_never_to_another_sample(model):
    samples = make_samples(groups=3, size=2, longest=100)
    samples += [
        sample
        | {
            "group": 9,
            "prompt_ids": list(range(70)),
            "response_ids": sample["response_ids"][:3],
            "logprobs": sample["logprobs"][:3],
        }
        for sample in samples[:2]
    ]
    compare(learn(1, [samples], model=model("qwen3_5")), oracle.Oracle(oracle.load(model("qwen3_5"))), samples)


@pytest.mark.parametrize(
    "family",
    ["gemma3", "deepseek_v3", "qwen3_5_moe", *tiny.SLOW_NEWEST],
)
def test_lora_matches_peft(model, family):
    adapted = lora.adapted(oracle.load(model(family)), 3, 5)
    adapters = {key: value for key, value in oracle.tensors(adapted).items() if "lora" in key}
    settings = {"lora_rank": 3, "lora_alpha": 5, "kl_coef": 0.3}
    outcome = learn(4, [SAMPLES], {"policy": adapters}, model=model(family), tp=4, rollout_tp=2, **settings)
    compare(outcome, oracle.Oracle(adapted, reference=oracle.load(model(family)), **settings))


def test_bfloat16_is_close_to_the_oracle(model):
    """On a GPU this is the case that runs flash-linear-attention, and flash attention with padded values.

    On the CPU the worst tensor is off by 9.7%.
    """
    shapes = {"qwen3_5": {"linear_key_head_dim": 32, "linear_value_head_dim": 32}}
    shapes["deepseek_v3"] = {"qk_nope_head_dim": 16, "v_head_dim": 16, "first_k_dense_replace": 4}
    for family, shape in shapes.items():
        outcome = learn(1, [SAMPLES], model=model(family, **shape), dtype="bfloat16")
        compare(
            outcome, oracle.Oracle(oracle.load(model(family, **shape))), tolerance=0.2, norm_tolerance=BFLOAT16_NORM
        )


def test_the_kernel_is_called_with_arguments_that_it_has(monkeypatch):
    """Its own plain form stands in for the Triton kernel, which only a GPU can run."""
    import fla.ops.gated_delta_rule as fla

    from megarl.models import delta_rule

    signature = inspect.signature(fla.chunk_gated_delta_rule)

    def plain(*args, **kwargs):
        given = signature.bind(*args, **kwargs).arguments
        assert given["use_qk_l2norm_in_kernel"] and "kwargs" not in given
        q, k = (torch.nn.functional.normalize(given[name], dim=-1).repeat_interleave(2, 2) for name in "qk")
        runs = []
        for number, (start, stop) in enumerate(pairwise(given["cu_seqlens"].tolist())):
            inputs = {"q": q, "k": k} | {name: given[name] for name in ("v", "g", "beta")}
            inputs = {name: x[:, start:stop] for name, x in inputs.items()}
            runs.append(
                fla.naive_recurrent_gated_delta_rule(**inputs, initial_state=given["initial_state"][number, None])[0]
            )
        return torch.cat(runs, 1), None

    monkeypatch.setattr(fla, "chunk_gated_delta_rule", plain)
    torch.manual_seed(0)
    steps = delta_rule.Steps(
        *torch.randn(2, 90, 2, 6), torch.randn(90, 4, 5), -torch.rand(90, 4) / 9, torch.rand(90, 4)
    )
    arguments = steps, delta_rule.Runs([70, 20], *[torch.tensor([0, 70, 90])] * 2), torch.randn(2, 4, 6, 5)
    torch.testing.assert_close(delta_rule.kernel(*arguments)[0], delta_rule.in_chunks(*arguments)[0], atol=1e-4, rtol=0)
