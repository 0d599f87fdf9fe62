"""gpt-oss in the form in which it is published: experts in MXFP4, and turns in the harmony format."""

import json
import shutil

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from megarl.config.root_config import Config
from megarl.errors import UsageError
from megarl.families.parallelism_checks import layout_problems
from megarl.families.registry import describe
from megarl.weights.layouts import Box
from megarl.weights.model_files import ModelFiles
from tests.commands.test_convert import round_trip
from tests.run.test_published_families import in_bfloat16, published
from tests.support import tiny
from tests.support.commands import command
from tests.support.runs import Run, assert_identical, weights

slow = pytest.mark.slow
QUANTISED = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router"],
}
QUANTISED["modules_to_not_convert"] += ["model.embed_tokens", "lm_head"]
HARMONY = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>", "<|constrain|>"]
TEMPLATE = (
    "{% for tool in tools or [] %}<|start|>developer<|message|>{{ tool.function.name }}<|end|>{% endfor %}"
    "{% for m in messages %}{% set is_last = loop.last and not add_generation_prompt %}"
    "{% if m.role == 'user' %}<|start|>user<|message|>{{ m.content }}<|end|>"
    "{% elif m.role == 'tool' %}<|start|>functions.{{ loop.previtem.tool_calls[0].function.name }} to=assistant"
    "<|channel|>commentary<|message|>{{ m.content | tojson }}<|end|>{% else %}"
    "{% if m.thinking and (is_last or m.tool_calls) %}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "{% if m.tool_calls %}{% set call = m.tool_calls[0].function %}<|start|>assistant to=functions.{{ call.name }}"
    "<|channel|>commentary json<|message|>{{ call.arguments | tojson }}<|call|>"
    "{% else %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}{{ '<|return|>' if is_last else '<|end|>' }}"
    "{% endif %}{% endif %}{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)


def in_mxfp4(model, folder, exponents=(120, 124)):
    """The tiny model in bfloat16, with random packed experts whose scales are within these powers."""
    stored = weights(in_bfloat16(published(model, folder, "gpt_oss")))
    generator = torch.Generator().manual_seed(0)
    for key in [key for key in stored if key.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = stored.pop(key).shape
        shape = (experts, outputs, inputs // 32)
        stored[f"{key}_blocks"] = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
        stored[f"{key}_scales"] = torch.randint(*exponents, shape, generator=generator, dtype=torch.uint8)
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    del config["dtype"]
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": QUANTISED}))
    return folder


def as_transformers_reads(folder):
    unpacking = transformers.Mxfp4Config(dequantize=True)
    plain = transformers.GptOssForCausalLM.from_pretrained(folder, quantization_config=unpacking, dtype=torch.bfloat16)
    return dict(plain.state_dict())


def test_any_box_of_an_expert_has_transformers_bits_at_every_scale(model, tmp_path):
    folder = in_mxfp4(model, tmp_path / "model", exponents=(0, 255))
    source, stored = ModelFiles.find(str(folder)).weights(), weights(folder)
    stack = "model.layers.1.mlp.experts.gate_up_proj"
    wanted = convert_moe_packed_tensors(stored[f"{stack}_blocks"], stored[f"{stack}_scales"]).mT

    def runs(size):
        return st.lists(st.integers(0, size), min_size=2, max_size=2, unique=True).map(sorted)

    @settings(max_examples=40)
    @given(st.integers(0, 3), runs(128) | st.just([0, 128]), runs(64) | st.just([0, 64]))
    def matches(expert, rows, cols):
        key = stack.replace("experts.", f"experts.{expert}.") + ".weight"
        got = source.read(Box(key, rows[0], cols[0], rows[1] - rows[0], cols[1] - cols[0]))
        assert torch.equal(got.view(torch.int16), wanted[expert, slice(*rows), slice(*cols)].view(torch.int16))

    matches()


@pytest.mark.parametrize("scales", [None, torch.zeros(4, 64, 1, dtype=torch.uint8), torch.ones(4, 64, 2)])
def test_experts_without_their_scales_are_refused(model, tmp_path, scales):
    folder = in_mxfp4(model, tmp_path / "model")
    stored = weights(folder) | {"model.layers.2.mlp.experts.down_proj_scales": scales}
    save_file({key: value for key, value in stored.items() if value is not None}, folder / "model.safetensors")
    with pytest.raises(UsageError, match=r"layers\.2\.mlp\.experts\.0\.down_proj.*do not match its config"):
        ModelFiles.find(str(folder)).weights()


@pytest.mark.parametrize(
    ("size", "layout"),
    [
        (2, {"tp": 2, "stop": ["abc"]}),
        pytest.param(8, {"tp": 2, "pp": 2, "ep": 2, "routing_replay": True}, marks=slow),
        pytest.param(4, {"tp": 4, "rollout_tp": 2, "rollout_dp": 2, "algo": "ppo", "kl_coef": 0.1}, marks=slow),
        pytest.param(3, {"optimizer_offload": "on", "weight_offload": "all"}, marks=slow),  # 3 divides no width
    ],
)
def test_a_run_from_mxfp4_matches_the_oracle(job, model, tmp_path, size, layout):
    folder = in_mxfp4(model, tmp_path / "model")
    run = Run(size, job(model=str(folder), adam_eps=1e-4, **layout))
    plain = shutil.copytree(model("gpt_oss"), tmp_path / "plain")
    save_file(as_transformers_reads(folder), plain / "model.safetensors", {"format": "pt"})
    run.settings["model"] = str(plain)
    run.assert_matches_the_oracle()
    assert weights(run.path / "hf").keys() == weights(plain).keys()
    assert "quantization_config" not in (run.path / "hf" / "config.json").read_text()


@slow
def test_import_and_export_give_what_transformers_reads(job, model, tmp_path):
    folder = in_mxfp4(model, tmp_path / "model")
    back, _ = round_trip(folder, tmp_path)
    run = Run(2, job(model=str(folder), dtype="bfloat16", lr=0, steps=1, tp=2, lora_rank=2))
    assert command("export", run.path, tmp_path / "again")[0] == 0
    for export in (back, run.path / "hf", tmp_path / "again"):
        assert_identical(weights(export), as_transformers_reads(folder))
        assert "quantization_config" not in (export / "config.json").read_text()


ADD = '''
def add(a: int) -> int:
    """Adds one.

    Args:
        a: A number.
    """
    return a + 1
'''


@slow
def test_a_model_that_was_taught_the_format_calls_its_tool_and_is_paid_for_its_final_channel(job, tmp_path):
    """It always thinks of the right answer, and gives it in half of the examples."""
    folder = tiny.save(
        tmp_path / "model",
        "gpt_oss",
        max_position_embeddings=512,
        num_hidden_layers=2,
        layer_types=None,
        sliding_window=32,
    )
    tokenizer = tiny.tokenizer(TEMPLATE)
    tokenizer.add_tokens(HARMONY, special_tokens=True)
    tokenizer.add_tokens(["assistant", "analysis", "commentary", "final", "functions.", " to=", " json", "developer"])
    tokenizer.save_pretrained(folder)
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 4}}}
    chat = [{"role": "user", "content": "?"}, {"role": "assistant", "thinking": "Hm", "tool_calls": [call]}]
    chat.append({"role": "tool", "content": "5"})
    rows = [{"messages": [*chat, {"role": "assistant", "thinking": "5", "content": said}]} for said in "5X"]
    data = tiny.write_rows(tmp_path / "sft.jsonl", [row | {"tools": [call]} for row in rows])
    taught = {"method": "sft", "model": str(folder), "data": str(data), "out": str(tmp_path / "sft")}
    taught = Run(1, taught | {"steps": 120, "batch_size": 2, "lr": 3e-3})
    (tmp_path / "tools.py").write_text(ADD)
    asked = tiny.write_rows(tmp_path / "rl.jsonl", [{"prompt": chat[:1], "answer": 5}])
    flags = {"data": str(asked), "tools": [str(tmp_path / "tools.py")], "reward": ["math"], "max_new_tokens": 80}
    flags |= {"steps": 1, "prompts_per_step": 1, "samples_per_prompt": 16, "adam_eps": 1e-4}
    run = Run(1, job(model=str(taught.path / "hf"), **flags))
    run.assert_matches_the_oracle()
    whole = tokenizer.apply_chat_template(chat, tools=[call], tokenize=False, add_generation_prompt=True)
    whole += "<|channel|>analysis<|message|>5<|end|><|start|>assistant<|channel|>final<|message|>"
    rewards = {sample["prompt"] + sample["response"]: sample["reward"] for sample in run.rollouts(1)}
    assert (rewards[f"{whole}5<|return|>"], rewards[f"{whole}X<|return|>"]) == (1, 0)
    ends = json.loads((run.path / "hf" / "generation_config.json").read_text())["eos_token_id"]
    assert tokenizer.convert_ids_to_tokens(ends[2:]) == ["<|return|>", "<|call|>"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"swiglu_limit": 3.0}, "swiglu_limit: 3.0 is not supported, only 7.0"),
        ({"layer_types": ["full_attention"] * 4}, "by turns"),
        ({"rope_scaling": {"rope_type": "default"}}, "only yarn"),
        ({"rope_scaling": tiny.YARN | {"attention_factor": 1.0}}, "attention_factor: 1.0"),
    ],
)
def test_what_vllms_class_cannot_follow_is_refused(change, message):
    with pytest.raises(UsageError, match=message):
        describe(tiny.config("gpt_oss", **change), "tiny")


def test_an_engine_with_more_ranks_than_kv_heads_is_refused():
    (problem,) = layout_problems(describe(tiny.config("gpt_oss"), "tiny"), Config(tp=4, rollout_tp=4), "tiny")
    assert problem.startswith("--rollout-tp 4") and problem.endswith("Sizes that do: 1, 2.")


@slow
def test_a_yarn_with_its_defaults_left_out_and_a_tied_head(job, tmp_path):
    folder = tiny.save(tmp_path / "model", "gpt_oss", tie_word_embeddings=True, rope_scaling=tiny.YARN)
    Run(1, job(model=str(folder), adam_eps=1e-4)).assert_matches_the_oracle()
