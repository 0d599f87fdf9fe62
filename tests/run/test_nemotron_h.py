"""Whole runs of Nemotron-H, from files in the form in which it is published."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file

from tests.commands.test_convert import round_trip
from tests.run.test_published_families import in_bfloat16, logprobs_in_a_fresh_vllm
from tests.support import oracle, tiny
from tests.support.commands import command
from tests.support.ranks import ROOT, on_ranks
from tests.support.runs import Run, assert_identical, weights
from tests.training.test_nemotron_h import DENSE, LATENT

slow = pytest.mark.slow
IN_FLOAT32 = ("A_log", ".D", "dt_bias", "mixer.norm.weight", "gate.weight", "correction_bias")


def published(model, folder, shape, like="Nemotron-3-Super"):
    """With a real config's keys, code that must not run, and a head that predicts several tokens."""
    shutil.copytree(model("nemotron_h", **shape), folder)
    config = json.loads((ROOT / "tests/fixtures/shapes" / like / "config.json").read_text())
    small = tiny.config("nemotron_h", **shape)
    config |= {name: getattr(small, name) for name in (*config, *shape, "head_dim") if hasattr(small, name)} | {
        name: config[name] for name in ("architectures", "torch_dtype")
    }
    (folder / "config.json").write_text(json.dumps(config | {"time_step_limit": [0.0, float("inf")]}))
    for name in ("configuration_nemotron_h.py", "modeling_nemotron_h.py"):
        (folder / name).write_text("raise SystemExit('the code of the model was run')")
    tiny.add_tensors(folder, {"mtp.layers.0.eh_proj.weight": torch.randn(48, 96)})
    tiny.add_tensors(folder, {"mtp.layers.1.mixer.experts.0.up_proj.weight": torch.randn(16, 20)})
    return folder


def long_prompts(tmp_path):
    """As many as a step takes, so that each comes again after an update. Each fills several of vLLM's cache blocks."""
    rows = [{"question": f"{n} + 1?" + "so, what is it" * (2 + n), "answer": n + 1} for n in range(3)]
    return {"data": str(tiny.write_rows(tmp_path / "long.jsonl", rows)), "max_prompt_tokens": 80}


@pytest.mark.parametrize(
    ("size", "shape", "layout"),
    [
        (2, LATENT, {"tp": 1, "pp": 2, "rollout_tp": 2, "routing_replay": True}),
        pytest.param(8, {}, {"ep": 2, "rollout_tp": 4, "recompute": "on"}, marks=slow),
        pytest.param(8, LATENT, {"ep": 2, "rollout_dp": 2, "routing_replay": True}, marks=slow),
        pytest.param(4, DENSE, {"rollout_tp": 1, "kl_coef": 0.1}, marks=slow),
    ],
)
def test_a_run_that_reuses_its_prompts_states_matches_the_oracle(job, model, tmp_path, size, shape, layout):
    folder = published(model, tmp_path / "model", shape, "Nemotron-H-8B" if shape is DENSE else "Nemotron-3-Super")
    settings = job(model=str(folder), adam_eps=1e-4, **{"tp": 2, "pp": 2} | long_prompts(tmp_path) | layout)
    run = Run(size, settings, lambda: note_the_cached_tokens(tmp_path / "cached"))
    run.assert_matches_the_oracle()
    assert weights(run.path / "hf").keys() == weights(folder).keys()
    assert transformers.AutoConfig.from_pretrained(run.path / "hf", trust_remote_code=True).model_type == "nemotron_h"
    assert max(map(int, (tmp_path / "cached").read_text().split())) > 30
    assert all(row.get("moe/routing_mismatch", 0) < 0.01 for row in run.metrics)


def note_the_cached_tokens(path):
    from megarl.rollout.engine import Engine

    step = Engine.step

    def noting(engine):
        outputs = step(engine)
        with path.open("a") as file:
            file.write("".join(f"{output.cached}\n" for output in outputs))
        return outputs

    Engine.step = noting


@slow
def test_float32_tensors_keep_their_bits_train_finely_and_reach_a_fresh_vllm(job, model, tmp_path):
    folder = in_bfloat16(published(model, tmp_path / "model", LATENT), but=IN_FLOAT32)
    before = weights(folder)
    assert_identical(weights(round_trip(folder, tmp_path)[0]), before)
    run = Run(2, job(model=str(tmp_path / "megatron"), dtype="bfloat16", lr=1e-5, tp=2, weight_offload="all"))
    after = weights(run.path / "hf")
    assert {key: value.dtype for key, value in after.items()} == {key: value.dtype for key, value in before.items()}
    assert all(0 < (after[key] - before[key]).abs().max() < 3e-5 for key in before if key.endswith(IN_FLOAT32[:-1]))
    assert_identical(*({k: v for k, v in side.items() if "mtp." in k or "correction" in k} for side in (after, before)))
    assert max(row["logprob_gap/mean"] for row in run.metrics) < 0.05
    assert command("export", run.path, tmp_path / "again")[0] == 0
    assert_identical(weights(tmp_path / "again"), after)
    ids = list(range(4, 30))
    ((token, logprob),) = on_ranks(1, lambda: logprobs_in_a_fresh_vllm(run.path / "hf", ids))[0].items()
    wanted = oracle.load(run.path / "hf")(torch.tensor([ids])).logits[0, -1].log_softmax(-1)
    assert token == wanted.argmax() and logprob == pytest.approx(wanted.max().item(), abs=1e-3)


@slow
def test_files_with_the_names_and_stacks_of_transformers_modules_keep_them(job, model, tmp_path):
    folder = shutil.copytree(model("nemotron_h", **LATENT), tmp_path / "model")
    save_file(oracle.load(folder).state_dict(), folder / "model.safetensors", {"format": "pt"})
    assert weights(folder)["model.layers.1.mixer.experts.up_proj"].shape == (8, 16, 20)
    assert_identical(weights(round_trip(folder, tmp_path)[0]), weights(folder))
    run = Run(1, job(model=str(tmp_path / "megatron"), steps=1, lr=0))
    assert run.metrics[0]["logprob_gap/max"] < 1e-3
    assert_identical(weights(run.path / "hf"), weights(folder))


@slow
@pytest.mark.parametrize("shape", [LATENT, DENSE], ids=["latent", "dense"])
def test_an_adapter_loads_in_peft_and_equals_the_merged_export(job, model, tmp_path, shape):
    folder = published(model, tmp_path / "model", shape)
    run = Run(2, job(model=str(folder), lora_rank=2, tp=2, lr=0.02))
    assert max(row["logprob_gap/max"] for row in run.metrics) < 1e-3
    ids = torch.arange(4, 30)[None]
    before, merged = (oracle.load(path)(ids).logits for path in (folder, run.path / "hf"))
    adapted = peft.PeftModel.from_pretrained(oracle.load(folder), run.path / "adapter")
    torch.testing.assert_close(adapted(input_ids=ids).logits, merged, atol=1e-4, rtol=0)
    assert (merged - before).abs().max() > 0.01
    assert command("import", run.path / "adapter", tmp_path / "megatron")[0] == 0
    assert command("export", tmp_path / "megatron", tmp_path / "back")[0] == 0
    torch.testing.assert_close(oracle.load(tmp_path / "back")(ids).logits, merged, atol=1e-4, rtol=0)


@slow
def test_ppo_resumes_under_another_layout_and_a_dense_model_teaches(job, model, tmp_path):
    folder = published(model, tmp_path / "model", {})
    settings = job(model=str(folder), algo="ppo", steps=1, max_staleness=1, weight_offload="all")
    Run(2, settings | {"tp": 2})
    run = Run(2, settings | {"pp": 2, "rollout_tp": 2, "steps": 2})
    assert len(run.metrics) == 2 and run.metrics[0]["logprob_gap/max"] < 1e-3
    teacher = str(model("nemotron_h", **DENSE))
    Run(2, job("distil", model=str(folder), teacher_model=teacher, tp=2, adam_eps=1e-4)).assert_matches_the_oracle()
