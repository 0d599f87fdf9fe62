"""Resuming, and one stage's run folder as the next one's model."""

import json
import shutil
import time

import pytest
import torch

from megarl import UsageError
from megarl.config.loading import load_config
from megarl.roles import CRITIC
from megarl.startup.branch import with_inherited_settings
from megarl.weights.model_files import ModelFiles
from tests.support import tiny
from tests.support.offline_oracle import load_reward_model
from tests.support.offline_runs import assert_matches_the_oracle, batch, offline_job
from tests.support.runs import Run, assert_identical, jobs_in, refusal, weights

slow = pytest.mark.slow


def figures(run):
    return [{name: row[name] for name in ("step", "loss", "grad_norm")} for row in run.metrics if row["step"]]


@pytest.mark.parametrize(
    ("method", "more"),
    [
        ("dpo", {}),
        pytest.param("sft", {"dtype": "bfloat16", "weight_offload": "all"}, marks=slow),
        pytest.param("rm", {"weight_offload": "all"}, marks=slow),
        pytest.param("dpo", {"lora_rank": 2, "optimizer_offload": "on"}, marks=slow),
    ],
)
def test_a_resumed_run_is_bit_identical(tmp_path, model, method, more):
    """DPO's second start needs reference log-probs that its first did not, and finds one record half written."""
    settings = offline_job(tmp_path, method, model(), steps=0, epochs=1.5, **more)
    whole = Run(1, settings | {"out": str(tmp_path / "whole")})
    assert [len({one["row"] for one in batch(whole, step)}) for step in (1, 2)] == [5, 5]
    assert len(whole.metrics) == 4
    first = Run(1, settings | {"steps": 1, "epochs": 0})
    for file in first.path.glob("reference/data/*"):
        stored = bytearray(file.read_bytes())
        assert 0 < sum(any(stored[at : at + 24]) for at in range(0, len(stored), 24)) <= 5
        at = 24 * batch(whole, 2)[0]["row"]
        stored[at + 12 : at + 24] = b"\x01" * 12
        file.write_bytes(stored)
    resumed = Run(1, settings)
    assert figures(resumed) == figures(whole)
    assert_identical(weights(resumed.path / "hf"), weights(whole.path / "hf"))


@slow
@pytest.mark.parametrize("method", ["sft", "dpo", "rm"])
def test_a_run_resumes_in_another_layout(tmp_path, model, method):
    start = model("llama", "SequenceClassification", num_labels=1) if method == "rm" else model()
    settings = offline_job(tmp_path, method, start)
    first = Run(2, settings | {"steps": 2, "tp": 2, "save_every": 0, "save_minutes": 1e-9})
    assert (first.path / "checkpoints" / "step_000001" / "interim").exists()
    assert_matches_the_oracle(Run(4, settings | {"pp": 2}))


@slow
def test_dpo_stops_for_the_deadline_while_it_computes_the_reference(tmp_path, model):
    settings = offline_job(tmp_path, "dpo", model(), reference_model=str(model("qwen2")))
    paused = Run(1, settings | {"deadline": time.time()})
    assert (paused.path / "status").read_text() == "paused\n" and not (paused.path / "metrics.jsonl").exists()
    (kept,) = paused.path.glob("reference/data/*")
    assert any(kept.read_bytes())
    assert_matches_the_oracle(Run(2, settings | {"tp": 2}))


def test_each_stage_takes_the_last_ones_run_folder(tmp_path, model):
    sft = Run(1, offline_job(tmp_path, "sft", model(), out="sft", steps=1))
    rm = offline_job(tmp_path, "rm", sft.path, out="rm", steps=1, system_prompt="Be kind.")
    del rm["chat_template"]  # the export has it
    rm = Run(1, rm)
    ppo = jobs_in(tmp_path, sft.path)(algo="ppo", steps=1, reward=f"model:{rm.path}", critic_model=str(rm.path))
    ppo = Run(1, ppo)
    plain, tokenizer = load_reward_model(rm.path / "hf"), ModelFiles.find(str(rm.path)).tokenizer
    questions = [json.loads(line)["question"] for line in (tmp_path / "train.jsonl").read_text().splitlines()]
    for sample in ppo.rollouts(1):
        said = tokenizer.decode(sample["response_ids"], skip_special_tokens=True)
        ids = tokenizer.encode(f"<s>s:Be kind.<end>|u:{questions[sample['row']]}<end>|a:{said}<end>|")[1:]
        assert sample["reward"] == pytest.approx(plain(input_ids=torch.tensor([ids])).logits.item(), abs=1e-4)

    assert ModelFiles.find(str(ppo.path), role=CRITIC).role == CRITIC
    with pytest.raises(UsageError, match="megarl rm, which megarl dpo cannot carry on"):
        with_inherited_settings({"method": "dpo", "resume_from": str(rm.path), "out": str(tmp_path / "branch")})
    assert "megarl sft, which megarl dpo cannot carry on" in str(
        Run(1, offline_job(tmp_path, "dpo", model(), out="sft"), refused=True).error
    )
    (sft.path / "status").write_text("paused\n")
    with pytest.raises(UsageError, match=r"no finished model.*step_000001"):
        ModelFiles.find(str(sft.path))


def test_models_that_differ_in_any_one_kind_of_tensor_have_other_fingerprints(tmp_path, model):
    """LoRA changes only some kinds, and DPO's stored reference log-probs go by this."""
    original = ModelFiles.find(str(model("qwen2")))
    tensors = weights(original.folder)
    kinds = [key.removeprefix("model.layers.0.") for key in tensors if key.startswith("model.layers.0.")]
    found = {original.fingerprints("model")["model/every_kind"]}
    for kind in kinds:
        changed = shutil.copytree(original.folder, tmp_path / kind)
        tiny.add_tensors(changed, {key: value + 0.01 for key, value in tensors.items() if key.endswith(kind)})
        found.add(ModelFiles.find(str(changed)).fingerprints("model")["model/every_kind"])
    assert len(found) == 1 + len(kinds) == 13


@slow
def test_a_run_folder_means_its_last_export_and_a_resume_notices_that_it_changed(tmp_path, model):
    sft = offline_job(tmp_path, "sft", model(), out="sft", steps=1, lora_rank=2, lora_targets=["down_proj"])
    folder = Run(1, sft).path
    dpo = offline_job(tmp_path, "dpo", folder, out="dpo", steps=1)
    Run(1, dpo)
    assert "some may come twice" in Run(1, dpo | {"steps": 2, "seed": 1, "accept_changes": True}).output
    Run(1, sft | {"steps": 2, "lora_export": "adapter"})
    assert ModelFiles.find(str(folder)).adapter == folder / "adapter"
    assert "the weights of --model" in str(Run(1, dpo | {"steps": 3, "seed": 1}, refused=True).error)


@slow
@pytest.mark.parametrize("family", ["granite", "glm4_moe", "gemma3", "qwen3_5_moe", *tiny.SLOW_NEWEST])
def test_every_familys_reward_model_serves_on_megatron_and_on_the_cpu(tmp_path, model, family):
    """Transformers has no classifier for some of these. The score must be the one that training last computed."""
    from megarl.reward_types import RewardContext, RewardInput
    from megarl.rewards.models import CpuRewardModel
    from megarl.rewards.validation import reward_specs

    pair = {"prompt": [{"role": "user", "content": "1 + 1?"}], "chosen": "2", "rejected": "three"}
    held_out = str(tiny.write_rows(tmp_path / "one.jsonl", [pair]))
    rm = Run(1, offline_job(tmp_path, "rm", model(family), out="rm", eval_data=held_out))
    shutil.rmtree(rm.path / "checkpoints")
    (spec,) = reward_specs(load_config({"reward": f"model:{rm.path}"})[0])
    with torch.no_grad():
        on_cpu = CpuRewardModel(spec)
        (score,) = on_cpu.score([RewardInput("2", prompt=pair["prompt"])], RewardContext())
    assert score.value == pytest.approx(rm.metrics[-1]["eval/chosen_reward"], abs=1e-4)
    ppo = jobs_in(tmp_path, model())(algo="ppo", steps=1, reward=f"model:{rm.path}", critic_model=str(rm.path))
    questions = [json.loads(line)["question"] for line in (tmp_path / "train.jsonl").read_text().splitlines()]
    for sample in Run(1, ppo).rollouts(1):
        said = tiny.tokenizer().decode(sample["response_ids"], skip_special_tokens=True)
        item = RewardInput(said, prompt=[{"role": "user", "content": questions[sample["row"]]}])
        assert sample["reward"] == pytest.approx(on_cpu.score([item], RewardContext())[0].value, abs=1e-4)


@pytest.mark.parametrize(
    ("method", "given", "message"),
    [
        ("sft", {"samples_per_prompt": 4}, "--samples-per-prompt is a setting of megarl train, and not of megarl sft"),
        ("sft", {"max_new_tokens": 4}, "Use --max-tokens"),
        ("sft", {"beta": 0.2}, "--beta is a setting of megarl dpo"),
        ("rm", {"loss": "ipo"}, "--loss is a setting of megarl train and megarl dpo"),
        ("dpo", {"center_coef": 0.1}, "--center-coef is a setting of megarl rm"),
        ("dpo", {"loss": "hinge"}, "one of sigmoid, ipo, sigmoid_norm"),
        ("dpo", {"loss": "own.py:loss"}, "one of sigmoid, ipo, sigmoid_norm"),
        ("rl", {"loss": "ipo"}, "clipped, or file.py:name"),
        ("rl", {"batch_size": 8}, "Use --prompts-per-step"),
        ("sft", {"config": {"method": "dpo"}}, "Run it with megarl dpo"),
        ("sft", {"adam_betas": [0.9]}, "--adam-betas"),
        ("sft", {"adam_betas": [0.9, 1]}, "--adam-betas"),
    ],
)
def test_a_setting_of_another_method_is_refused_by_name(method, given, message):
    (problem,) = load_config({"method": method} | given)[1]
    assert message in problem


@pytest.mark.parametrize(("method", "lr"), [("sft", 1e-5), ("dpo", 1e-6), ("rm", 1e-5)])
def test_stored_settings_are_a_recipe(method, lr):
    config = load_config({"method": method, "lora_rank": 4})[0]
    assert (config.lr, config.batch_size, config.max_tokens) == (lr, 64, 4096)
    again, problems = load_config({"config": config.plain(), "lora_rank": 8})
    assert not problems and again.plain() == config.plain() | {"lora_rank": 8, "lora_alpha": 16}


def test_models_that_do_not_suit_are_refused(tmp_path, model):
    classifier = model("llama", "SequenceClassification", num_labels=2)
    assert "has 2 labels" in refusal(offline_job(tmp_path, "rm", classifier))
    assert "is a classifier" in refusal(offline_job(tmp_path, "dpo", classifier))
    assert "--max-tokens 200 is more than" in refusal(offline_job(tmp_path, "sft", model(), max_tokens=200))
