"""What Gemma 4 has beyond the tests of every family: tensors that are carried between layers, and wide heads."""

import pytest
import torch
import transformers

from megarl.errors import UsageError
from megarl.families.model_weights import parameter_count
from megarl.families.registry import describe, read_config
from tests.support import gemma4, oracle, tiny
from tests.support.learn import learn
from tests.support.ranks import ROOT
from tests.training.test_gradients import BFLOAT16_NORM, SAMPLES, compare

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("size", "layout"),
    [
        # The second stage reads keys of the first, hands them on with its own, and is computed again only in part.
        (3, {"pp": 3, "stage_layers": [2, 3, 2], "recompute": "on", "recompute_layers": 2, "micro_batch_tokens": 24}),
        pytest.param(2, {"pp": 2, "virtual_stages": 3, "recompute": "on", "micro_batch_tokens": 24}, marks=slow),
        pytest.param(4, {"tp": 4, "tp_overlap": False, "recompute": "on", "rollout_tp": 2}, marks=slow),
    ],
)
def test_shared_keys_and_layer_inputs_reach_any_stage(model, size, layout):
    settings = {"temperature": 0.7, "entropy_coef": 0.1}
    outcome = learn(size, [SAMPLES], model=model("gemma4_small"), **layout, **settings)
    compare(outcome, oracle.Oracle(oracle.load(model("gemma4_small")), **settings))


@slow
def test_a_teacher_of_another_shape_has_its_own_soft_cap(model):
    teacher = model("gemma4_small", final_logit_softcapping=0.5)
    outcome = learn(2, [SAMPLES], model=model("gemma4"), teacher_model=teacher, pp=2)
    compare(outcome, oracle.Oracle(oracle.load(model("gemma4")), teacher=oracle.load(teacher)))


@slow
@pytest.mark.parametrize("family", ["gemma4", "gemma4_small"])
def test_bfloat16_is_close_to_the_oracle(model, family):
    outcome = learn(1, [SAMPLES], model=model(family), dtype="bfloat16")
    compare(outcome, oracle.Oracle(oracle.load(model(family))), tolerance=0.2, norm_tolerance=BFLOAT16_NORM)


@pytest.mark.parametrize("name", ["31B", "26B-A4B", "E2B"])
def test_a_published_config_has_transformers_parameters(name):
    config = read_config(ROOT / "tests/fixtures/shapes" / f"gemma-4-{name}-it")
    with torch.device("meta"):
        plain = transformers.Gemma4ForCausalLM(config.text_config)
    assert parameter_count(describe(config, name), trained_only=True) == plain.num_parameters()


def with_rope(kind, **changes):
    ropes = gemma4.VARIANTS["gemma4"][1]["rope_parameters"]
    return {"rope_parameters": ropes | {kind: ropes[kind] | changes}}


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        ("gemma4", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", with_rope(gemma4.FULL, factor=2.0), "proportional rope with a factor"),
        ("gemma4", with_rope(gemma4.SLIDING, partial_rotary_factor=0.5), "default rope with a partial_rotary_factor"),
        ("gemma4", {"per_layer_config": {"1": {"intermediate_size": 8}}}, "per_layer_config sets intermediate_size"),
        ("gemma4_moe", {"top_k_experts": 1}, "top_k_experts"),
        ("gemma4_small", {"num_kv_shared_layers": 5}, "num_kv_shared_layers must leave"),
        ("gemma4_small", {"vocab_size_per_layer_input": 100}, "vocab_size_per_layer_input"),
    ],
)
def test_fields_that_are_not_followed_are_refused(family, change, message):
    with pytest.raises(UsageError, match=message):
        describe(tiny.config(family, **change), "tiny")
