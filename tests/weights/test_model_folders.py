"""The model that trains is the one in the folder, and the export behaves as it was trained."""

import json
import shutil

import peft
import pytest
import torch
import transformers

from megarl.errors import UsageError
from megarl.weights.model_files import ModelFiles
from megarl.weights.sources import read_whole
from tests.support import oracle, tiny
from tests.support.commands import command
from tests.support.runs import Run


def adapt(base, folder, config, beside=False):
    """Saves a trained-looking adapter, and returns the model that PEFT makes of it."""
    torch.manual_seed(1)
    adapted = peft.get_peft_model(oracle.load(base), config)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    if beside:
        shutil.copytree(base, folder)
    adapted.save_pretrained(folder)
    return adapted


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "all-linear"},
        {"target_modules": ["up_proj", "v_proj"], "use_rslora": True, "rank_pattern": {"v_proj": 3}},
        {"target_modules": ["q_proj"], "alpha_pattern": {"layers.1.self_attn.q_proj": 50}, "bias": "lora_only"},
        {"target_modules": ["o_proj"], "modules_to_save": ["lm_head", "norm"]},
    ],
)
@pytest.mark.parametrize("beside", [True, False])
def test_an_adapter_is_merged_as_peft_merges_it(model, tmp_path, options, beside):
    adapted = adapt(model("qwen2"), tmp_path / "a", peft.LoraConfig(r=2, lora_alpha=5, **options), beside)
    source = ModelFiles.find(str(tmp_path / "a")).weights()
    wanted = oracle.tensors(adapted.merge_and_unload())
    oracle.assert_close({key: read_whole(source, key) for key in source.tensors}, wanted, 1e-6)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_moe", {"target_modules": "all-linear"}),  # PEFT doubles the rank of gate_up_proj, and adapts the router
        ("glm4_moe", {"target_modules": ["gate_proj", "up_proj", "down_proj"], "use_rslora": True}),
        ("mixtral", {"target_parameters": ["1.mlp.experts.gate_up_proj", "experts.down_proj"], "target_modules": []}),
        ("mixtral", {"target_parameters": ["gate_up_proj", "gate.weight"], "alpha_pattern": {"1.mlp.gate.weight": 50}}),
    ],
)
def test_an_adapter_of_experts_is_merged_as_peft_merges_it(model, tmp_path, family, options):
    adapted = adapt(model(family), tmp_path / "a", peft.LoraConfig(r=3, lora_alpha=5, **options))
    source = ModelFiles.find(str(tmp_path / "a")).weights()
    wanted = oracle.tensors(adapted.merge_and_unload())
    oracle.assert_close({key: read_whole(source, key) for key in wanted}, wanted, 1e-6)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (peft.LoraConfig(target_modules=["q_proj"], use_dora=True), "use_dora"),
        (peft.LoraConfig(target_modules=["q_proj"], init_lora_weights="pissa"), "pissa"),
        (peft.LoraConfig(target_modules=["embed_tokens"]), "embed_tokens"),
        (peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[]), "IA3"),
    ],
)
def test_other_adapters_are_refused_by_name(model, tmp_path, config, named):
    adapt(model("qwen2"), tmp_path / "a", config)
    with pytest.raises(UsageError, match=f"{named}.*merge_and_unload"):
        ModelFiles.find(str(tmp_path / "a")).weights()


def assert_the_adapter_loads(run):
    adapted, merged = peft.AutoPeftModelForCausalLM.from_pretrained(run.path / "adapter"), oracle.load(run.path / "hf")
    sample = run.rollouts(1)[0]
    torch.testing.assert_close(oracle.logits(adapted, sample), oracle.logits(merged, sample), atol=1e-4, rtol=0)


def test_training_starts_from_base_plus_adapter(job, model, tmp_path):
    adapted = adapt(model("qwen2"), tmp_path / "a", peft.LoraConfig(target_modules=["up_proj"]))
    tiny.tokenizer("{{ messages[0].content }}=").save_pretrained(tmp_path / "a")
    run = Run(1, job(model=str(tmp_path / "a"), steps=1, lora_rank=2, lr=1e-2))
    for sample in run.rollouts(1):
        wanted = oracle.Oracle(adapted).logprobs(adapted, sample)[0].detach()
        torch.testing.assert_close(torch.tensor(sample["logprobs"]), wanted, atol=1e-4, rtol=0)
        assert sample["prompt"].endswith("=")
    assert_the_adapter_loads(run)
    assert not (run.path / "hf" / "adapter_config.json").exists()


def test_an_adapter_on_a_converted_folder_names_a_base_that_peft_loads(job, model, tmp_path):
    source = shutil.copytree(model("qwen2"), tmp_path / "source")
    assert command("import", source, tmp_path / "megatron")[0] == 0
    run = Run(1, job(model=str(tmp_path / "megatron"), steps=1, lora_rank=2, lr=1e-2))
    assert_the_adapter_loads(run)
    assert not (run.path / "adapter" / "base").exists()
    shutil.rmtree(source)
    shutil.rmtree(run.path / "adapter")
    assert command("export", run.path, run.path / "adapter", "--adapter")[0] == 0
    assert_the_adapter_loads(run)


@pytest.mark.parametrize("original", [{"original_max_position_embeddings": 32}, {}])
def test_yarn_as_qwens_model_cards_set_it(job, model, tmp_path, original):
    folder = shutil.copytree(model("qwen2"), tmp_path / "yarn")
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"]
    config |= {"max_position_embeddings": 32, "rope_scaling": {"type": "yarn", "factor": 4.0} | original}
    (folder / "config.json").write_text(json.dumps(config))
    Run(1, job(model=str(folder), steps=1, max_new_tokens=40)).assert_matches_the_oracle()


def test_the_export_stops_where_training_stopped(job, model, tmp_path):
    folder = shutil.copytree(model(), tmp_path / "base")
    (folder / "generation_config.json").unlink()
    (tmp_path / "own.jinja").write_text("{% for m in messages %}{{ m.content }}<end>{% endfor %}")
    settings = {"chat_template": str(tmp_path / "own.jinja"), "sampling_options": {"stop_token_ids": [50]}}
    run = Run(1, job(model=str(folder), steps=1, max_new_tokens=80, prompts_per_step=6, **settings))
    assert {s["response_ids"][-1] for s in run.rollouts(1) if s["finish_reason"] == "stop"} == {2, 3, 50}
    assert command("export", run.path, tmp_path / "converted")[0] == 0
    for export in (run.path / "hf", tmp_path / "converted"):
        assert transformers.GenerationConfig.from_pretrained(export).eos_token_id == [2, 3, 50]
