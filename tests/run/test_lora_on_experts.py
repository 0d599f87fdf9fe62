"""Whole runs with LoRA on experts, against PEFT."""

import json
import warnings

import peft
import pytest
import torch

from megarl.checkpoint import checksums
from tests.support import oracle
from tests.support.commands import command
from tests.support.runs import Run, assert_identical, weights

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


def in_peft(base, adapter):
    """Loads the adapter, and checks that its file has exactly the tensors that PEFT itself would save."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="peft")
        adapted = peft.PeftModel.from_pretrained(oracle.load(base), adapter, is_trainable=True)
    assert_identical(peft.get_peft_model_state_dict(adapted), weights(adapter))
    return adapted


def assert_gives_the_engines_logprobs(model, samples):
    for sample in samples:
        got = oracle.Oracle(model).logprobs(model, sample)[0].detach()
        torch.testing.assert_close(got, torch.tensor(sample["logprobs"]), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "size", "layout"),
    [
        ("glm4_moe", 4, {"tp": 2, "ep": 2, "rollout_tp": 1, "weight_offload": "all"}),
        pytest.param("mixtral", 4, {"pp": 2, "ep": 2, "rollout_dp": 2}, marks=pytest.mark.slow),
        pytest.param("qwen3_5_moe", 4, {"tp": 2, "pp": 2, "weight_offload": "all"}, marks=pytest.mark.slow),
        pytest.param("gpt_oss", 4, {"tp": 2, "ep": 2}, marks=pytest.mark.slow),
        pytest.param("nemotron_h", 4, {"tp": 2, "ep": 2}, marks=pytest.mark.slow),
        pytest.param("gemma4_moe", 4, {"tp": 2, "ep": 2}, marks=pytest.mark.slow),
        pytest.param("qwen3_moe", 2, {"tp": 2, "lora_targets": ["gate_up_proj"]}, marks=pytest.mark.slow),
    ],
)
def test_the_adapter_the_export_and_the_engine_agree(job, model, tmp_path, family, size, layout):
    base = model(family)
    settings = job(model=str(base), lora_rank=3, lr=2e-2, kl_coef=0.1, **layout)
    run = Run(size, settings)
    adapted, merged = in_peft(base, run.path / "adapter"), oracle.load(run.path / "hf")
    before, after = weights(base), weights(run.path / "hf")
    first_projections = [key for key in before if "experts." in key and key.split(".")[-2] in ("up_proj", "w3")]
    first_projections += [key for key in before if key.endswith("experts.gate_up_proj")]
    moved = [key for key in first_projections if (after[key] - before[key]).abs().max() > 1e-3]
    assert len(moved) > len(first_projections) / 2  # a biased router leaves some experts without a token

    assert command("export", run.path, tmp_path / "again", "--adapter", "--verify")[0] == 0
    assert_identical(weights(tmp_path / "again"), weights(run.path / "adapter"))
    assert command("import", run.path / "adapter", tmp_path / "converted")[0] == 0
    for name, source in (("merged", run.path), ("imported", tmp_path / "converted")):
        assert command("export", source, tmp_path / name)[0] == 0
        oracle.assert_close(weights(tmp_path / name), after, 1e-6)

    longer = Run(2, settings | {"steps": 3, "tp": 1, "pp": 1, "ep": 2})  # it samples from the exported weights
    assert max(row["logprob_gap/max"] for row in longer.metrics) < 1e-3 and longer.metrics[-1]["kl"] > 0
    for one in (adapted, merged):
        assert_gives_the_engines_logprobs(one, longer.rollouts(3))
    plain = oracle.Oracle(adapted, reference=oracle.load(base), **settings)
    plain.step(longer.rollouts(3))
    assert longer.metrics[-1]["grad_norm"] == pytest.approx(plain.norms["policy"][0], rel=1e-3)


@pytest.mark.slow
def test_a_run_whose_default_was_attention_alone_keeps_those_targets(job, model, tmp_path):
    """Release 0.1.0 stored what this run does with these targets, but with none in its settings."""
    settings = job(model=str(model("glm4_moe")), lora_rank=2, lr=1e-2, steps=1)
    whole = Run(1, settings | {"steps": 3, "lora_targets": ATTENTION, "out": str(tmp_path / "whole")})
    run = Run(1, settings | {"lora_targets": ATTENTION})
    file = run.path / "checkpoints" / "step_000001" / "megarl.json"
    manifest = json.loads(file.read_text())
    manifest["settings"]["lora_targets"] = []
    manifest["adapters"]["policy"]["target_modules"] = ATTENTION
    file.write_text(json.dumps(manifest))
    (file.parent / checksums.NAME).unlink()
    checksums.write(file.parent)
    branch = Run(1, settings | {"steps": 3, "resume_from": str(run.path), "out": str(tmp_path / "branch")})
    Run(1, settings | {"steps": 2})
    for resumed in (branch, Run(1, settings | {"steps": 3})):
        assert_identical(weights(resumed.path / "adapter"), weights(whole.path / "adapter"))
        in_peft(model("glm4_moe"), resumed.path / "adapter")
