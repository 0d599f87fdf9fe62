"""Whole runs of each method, in many layouts, against a plain Transformers loop."""

import json

import peft
import pytest
import torch

from tests.support import oracle, tiny
from tests.support.offline_oracle import load_reward_model
from tests.support.offline_runs import (
    assert_matches_the_oracle,
    assert_same_figures,
    batch,
    offline_job,
    plain_trainer,
)
from tests.support.runs import Run, assert_same_change, weights

slow = pytest.mark.slow
TP_PP = (4, {"tp": 2, "pp": 2})
CP = (4, {"cp": 2, "recompute": "on"})
EP = (2, {"ep": 2})
ADAM = {"adam_betas": [0.8, 0.95], "adam_eps": 1e-5, "weight_decay": 0.1}
# At Adam's usual epsilon, rounding decides the whole step of the tiny DeltaNet's weights with nearly no gradient.
DELTA = {"adam_eps": 1e-4}


def start_of(model, method, family):
    return model(family, "SequenceClassification", num_labels=1) if method == "rm" else model(family)


@pytest.mark.parametrize(
    ("method", "family", "layout", "more"),
    [
        ("sft", "llama", TP_PP, ADAM),
        ("dpo", "qwen3_moe", (2, {"cp": 2, "ep": 2}), ADAM | {"sft_coef": 0.3, "optimizer_offload": "on"}),
        ("rm", "qwen3", (2, {"tp": 2}), {"center_coef": 0.05}),
        pytest.param("dpo", "llama", TP_PP, {"loss": "ipo", "beta": 0.5}, marks=slow),
        pytest.param("rm", "llama", TP_PP, {"center_coef": 0.05}, marks=slow),
        pytest.param("sft", "qwen2", CP, {}, marks=slow),
        pytest.param("dpo", "mistral", CP, {"loss": "sigmoid_norm", "beta": 2.0}, marks=slow),
        pytest.param("rm", "qwen2", CP, {}, marks=slow),
        pytest.param("sft", "qwen3_moe", EP, {}, marks=slow),
        pytest.param("rm", "mixtral", EP, {}, marks=slow),
        pytest.param("sft", "gemma3", (2, {"pp": 2, "virtual_stages": 2}), {}, marks=slow),
        pytest.param("sft", "glm4_moe", EP, {}, marks=slow),
        pytest.param("sft", "gpt_oss", TP_PP, {}, marks=slow),
        pytest.param("dpo", "gpt_oss", (2, {"cp": 2, "ep": 2}), {}, marks=slow),
        pytest.param("rm", "gpt_oss", (2, {"tp": 2}), {}, marks=slow),
        pytest.param("dpo", "granite", (3, {}), {"batch_size": 2}, marks=slow),  # a rank with no pair
        pytest.param("dpo", "qwen3_5", (2, {"tp": 2}), DELTA, marks=slow),
        pytest.param("sft", "nemotron_h", EP, DELTA, marks=slow),
        pytest.param("dpo", "nemotron_h", TP_PP, DELTA, marks=slow),
        pytest.param("rm", "deepseek_v3", (2, {"pp": 2}), {}, marks=slow),
    ],
)
def test_three_steps_and_the_held_out_figures_are_the_oracles(tmp_path, model, method, family, layout, more):
    size, flags = layout
    settings = offline_job(tmp_path, method, start_of(model, method, family), **flags, **more)
    settings |= {"eval_data": settings["data"], "shuffle": False, "steps": 3 if size != 3 else 7}
    run = Run(size, settings)
    plain = assert_matches_the_oracle(run)
    seen = {(one["row"], one.get("side")): one for row in run.metrics[1:] for one in batch(run, row["step"])}
    assert len(seen) == 13 * (1 if method == "sft" else 2)
    with torch.no_grad():
        held_out = {name: value.item() for name, value in plain.figures(list(seen.values())).items()}
    assert_same_figures(run.metrics[-1], held_out, "eval/")
    if method != "sft":  # a pair's prompt goes through the model once
        assert run.metrics[1]["tokens/trained"] < 0.8 * run.metrics[1]["tokens/total"]


@pytest.mark.parametrize("method", ["dpo", pytest.param("sft", marks=slow), pytest.param("rm", marks=slow)])
def test_lora_is_pefts(tmp_path, model, method):
    start = start_of(model, method, "qwen3")
    settings = offline_job(tmp_path, method, start, lora_rank=4, lr=1e-2)
    untrained = Run(1, settings | {"lr": 0.0, "steps": 1, "out": str(tmp_path / "untrained")})
    run = Run(2, settings | {"pp": 2})
    load = load_reward_model if method == "rm" else oracle.load
    plain = plain_trainer(
        settings, peft.PeftModel.from_pretrained(load(start), untrained.path / "adapter", is_trainable=True)
    )
    plain.reference = load(start)
    for row in run.metrics:
        assert_same_figures(row, plain.step(batch(run, row["step"])))
    wanted = oracle.tensors(plain.policy.merge_and_unload())
    adapted = peft.PeftModel.from_pretrained(load(start), run.path / "adapter").merge_and_unload()
    for got in (adapted, load(run.path / "hf")):
        assert_same_change(oracle.tensors(load(start)), oracle.tensors(got), wanted)


@slow
def test_a_new_score_head_is_the_same_in_every_layout(tmp_path, model):
    settings = offline_job(tmp_path, "rm", model("llama"))
    first = Run(1, settings | {"lr": 0.0, "steps": 1, "out": str(tmp_path / "untrained")})
    assert weights(first.path / "hf")["score.weight"].std() > 0.05
    run = Run(4, settings | {"tp": 2, "pp": 2})
    assert_matches_the_oracle(run, plain_trainer(settings, load_reward_model(first.path / "hf")))
    assert json.loads((run.path / "hf" / "config.json").read_text())["pad_token_id"] == tiny.tokenizer().pad_token_id
