"""Gemma 4 with its towers, as it is published, in the roles and methods that other families' tests leave out."""

import pytest
import torch
from PIL import Image

from megarl.cli import main
from tests.run.test_lora_on_experts import assert_gives_the_engines_logprobs, in_peft
from tests.run.test_published_families import with_towers
from tests.support import oracle, tiny
from tests.support.offline_runs import assert_matches_the_oracle, offline_job
from tests.support.ranks import on_ranks
from tests.support.runs import Run, lines, refusal, weights

slow = pytest.mark.slow


def test_an_image_is_refused(job, tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    data = tiny.write_rows(tmp_path / "images.jsonl", [{"prompt": "<image>?", "images": ["a.png"], "answer": 1}])
    folder = with_towers(tmp_path / "model", "gemma4")
    assert f"has an image, and {folder} cannot be shown any" in refusal(job(model=str(folder), data=str(data)))


@slow
@pytest.mark.parametrize("family", ["gemma4_small", "gemma4_moe"])
def test_lora_with_a_critic_gives_an_adapter_for_the_whole_model(job, tmp_path, family):
    base = with_towers(tmp_path / "model", family)
    settings = job(model=str(base), algo="ppo", lora_rank=3, lr=2e-2, kl_coef=0.1, pp=2, recompute="on")
    run = Run(2, settings)
    adapted = in_peft(base, run.path / "adapter")
    before, after = weights(base), weights(run.path / "hf")
    changed = {key for key in before if not torch.equal(before[key], after[key])}
    assert "model.language_model.layers.1.self_attn.k_proj.weight" in changed
    assert all(".language_model.layers." in key for key in changed)
    assert_gives_the_engines_logprobs(adapted, Run(2, settings | {"steps": 3}).rollouts(3))


@slow
@pytest.mark.parametrize(("method", "family"), [("sft", "gemma4_small"), ("dpo", "gemma4_moe")])
def test_training_without_an_engine(tmp_path, method, family):
    base = with_towers(tmp_path / "model", family)
    assert_matches_the_oracle(Run(4, offline_job(tmp_path, method, base, tp=2, pp=2, adam_eps=1e-4)))


@slow
def test_an_evaluation_reads_the_files_into_the_engine(job, tmp_path):
    """Greedily, with the keys of one head as the values of two ranks."""
    base = with_towers(tmp_path / "model", "gemma4")
    settings = job(model=str(base))
    flags = ["--model", base, "--eval-data", settings["data"], "--reward", "length", "--out", tmp_path / "scored"]
    flags += ["--dtype", "float32", "--rollout-tp", 2, "--max-prompt-tokens", 40, "--max-new-tokens", 6]
    assert on_ranks(2, lambda: main(["eval", *map(str, flags)])) == [0, 0]
    plain, tokenizer = oracle.load(base), tiny.tokenizer()
    for sample in lines(tmp_path / "scored/eval/step_000000.jsonl"):
        ids = torch.tensor([tokenizer.encode(sample["prompt"], add_special_tokens=False)])
        wanted = plain.generate(ids, max_new_tokens=6, do_sample=False)[0, ids.shape[1] :]
        assert sample["response"] == tokenizer.decode(wanted[wanted < len(tokenizer)], skip_special_tokens=True)
