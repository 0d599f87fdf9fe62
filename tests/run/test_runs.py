"""Whole runs: real vLLM draws the samples, and a plain model replays them."""

import json
import math
import re
import statistics

import peft
import pytest
import torch
import transformers
import yaml

from tests.support import oracle, tiny
from tests.support.runs import REWARDS, Run, assert_identical, jobs_in, lines, weights


@pytest.mark.parametrize(
    ("family", "size", "settings"),
    [
        ("llama", 4, {"tp": 2, "pp": 2, "kl_coef": 0.1, "temperature": 0.7, "weight_offload": "all"}),
        ("mistral", 2, {"rollout_tp": 2, "temperature": 1.3, "sampling_options": {"top_p": 0.8, "top_k": 20}}),
        ("qwen2", 2, {"tp": 2, "rollout_tp": 1, "algo": "ppo", "updates_per_step": 2, "kl_coef": 0.1}),
        ("qwen3", 1, {"engine_options": {"max_num_batched_tokens": 16, "max_num_seqs": 4}}),
        ("qwen3_moe", 4, {"tp": 2, "ep": 2}),
        pytest.param("mixtral", 4, {"pp": 2, "ep": 2}, marks=pytest.mark.slow),
    ],
)
def test_a_run_is_the_oracles(job, model, family, size, settings):
    Run(size, job(model=str(model(family)), **settings)).assert_matches_the_oracle()


GSPO = {"algo": "gspo", "kl_coef": 0.1, "updates_per_step": 2}


@pytest.mark.parametrize(
    ("family", "labels", "label", "settings"),
    [
        ("granite", 1, "", {"tp": 2, "pp": 2, "temperature": 0.8, "recompute": "on"}),
        ("qwen2", 3, "LABEL_1", {"cp": 2, "pp": 2, "rollout_tp": 2, "weight_offload": "frozen", **GSPO}),
    ],
)
def test_a_run_with_a_sharded_reward_model_is_the_oracles(job, model, tmp_path, family, labels, label, settings):
    folder = tiny.save(tmp_path / "rm", "qwen3", "SequenceClassification", seed=5, num_labels=labels, pad_token_id=2)
    tiny.tokenizer("{% for m in messages %}[{{ m.content }}]</s>{% endfor %}").save_pretrained(folder)
    settings = job(model=str(model(family)), reward=f"model:{folder}", reward_label=label, **settings)
    run = Run(4, settings | {"eval_data": settings["data"]})
    run.assert_matches_the_oracle()
    plain = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    own = transformers.AutoTokenizer.from_pretrained(folder)
    rows = lines(tmp_path / "train.jsonl")
    for sample in run.rollouts(2):
        text = f"[{rows[sample['row']]['question']}]</s>[{sample['response']}]</s>"
        ids = torch.tensor([own.encode(text, add_special_tokens=False)])
        assert sample["reward"] == pytest.approx(plain(ids).logits[0, labels // 2].item(), abs=1e-4)


@pytest.mark.slow
def test_tp8_pp2_on_sixteen_processes(job, model):
    Run(16, job(model=str(model("qwen2")), tp=8, pp=2, kl_coef=0.1, reward_workers=1)).assert_matches_the_oracle()


def test_the_run_folder(job, tmp_path):
    held_out = tiny.write_rows(tmp_path / "test.jsonl", [{"prompt": p, "data_source": p} for p in ("x", "y")])
    run = Run(
        2, job(eval_data=str(held_out), eval_every=2, eval_samples=3, steps=3, pp=2, pass_reward=0.5, tensorboard=True)
    )
    start, *steps = run.metrics
    assert [row["step"] for row in run.metrics] == [0, 1, 2, 3]
    assert ["eval/reward/mean" in row for row in run.metrics] == [True, False, True, True]
    assert start["eval/reward/mean"] == pytest.approx(
        (start["eval/source/x/reward/mean"] + start["eval/source/y/reward/mean"]) / 2
    )
    assert start["eval/pass@3"] >= start["eval/pass@1"]
    assert {
        "time/step",
        "time/rollout",
        "time/train",
        "time/sync",
        "sync/bytes_received",
        "memory/predicted/policy_gib",
    } < steps[0].keys()
    samples = run.rollouts(1)
    assert steps[0]["reward/mean"] == pytest.approx(statistics.mean(sample["reward"] for sample in samples))
    assert steps[0]["tokens/response"] == sum(len(sample["response_ids"]) for sample in samples)
    everything = [sample for step in (1, 2, 3) for sample in run.rollouts(step)]
    assert len({tuple(sample["response_ids"]) for sample in everything if len(sample["response_ids"]) > 3}) > 25
    assert len({sample["response_ids"][0] for sample in samples[:4]}) > 2, "generation_config's top_k was applied"
    assert max(max(sample["response_ids"]) for sample in everything) > 101, "no id without a token was decoded"
    assert {sample["step"] for sample in lines(run.path / "samples.jsonl")} == {1, 2, 3}
    assert list((run.path / "tensorboard").iterdir())
    assert len(run.output.splitlines()) == 13 and "warn" not in run.output.lower()

    recipe = yaml.safe_load((run.path / "config.yaml").read_text())
    assert "auto" not in (recipe["dtype"], recipe["recompute"], recipe["optimizer_offload"])
    again = Run(2, {"config": run.path / "config.yaml", "out": str(tmp_path / "again")})
    assert_identical(weights(again.path / "hf"), weights(run.path / "hf"))


def test_every_end_token_stops_and_samples_do_not_depend_on_the_layout(job):
    settings = {"steps": 1, "prompts_per_step": 5, "samples_per_prompt": 7, "max_new_tokens": 60}
    one, three = (Run(size, job(f"run{size}", **settings)).rollouts(1) for size in (1, 3))
    assert [sample["response_ids"] for sample in one] == [sample["response_ids"] for sample in three]
    assert {sample["response_ids"][-1] for sample in one if sample["finish_reason"] == "stop"} == {2, 3}
    assert all(len(sample["response_ids"]) == 60 for sample in one if sample["finish_reason"] == "length")
    assert not any({2, 3} & set(sample["response_ids"][:-1]) for sample in one)
    other = Run(1, job("other", seed=1, shuffle=False, **settings)).rollouts(1)
    assert not {tuple(s["response_ids"]) for s in one if s["response_ids"][5:]} & {
        tuple(s["response_ids"]) for s in other
    }


@pytest.fixture(scope="module")
def watched(model, tmp_path_factory):
    """A step of PPO that shows its progress at every chance, and notes how many elements it reads of the model."""
    folder = tmp_path_factory.mktemp("watched")

    def watch():
        from megarl import console
        from megarl.weights.sources import Fresh

        read = Fresh.read

        def counting(source, box):
            with (folder / "read").open("a") as file:
                print(box.size * (box.key in source.base.tensors), file=file)
            return read(source, box)

        Fresh.read, console.LOG_LINE_SECONDS = counting, 0

    settings = {"algo": "ppo", "kl_coef": 0.1, "weight_offload": "all", "sampling_options": {"ignore_eos": True}}
    return Run(1, jobs_in(folder, model())(steps=1, **settings), watch)


def test_generation_shows_progress_before_any_sample_ends(watched):
    counts = [int(count) for count in re.findall(r"generating tokens: (\d+) of 144", watched.output)]
    assert sorted(set(counts)) == list(range(12, 144, 12))


def test_policy_critic_and_reference_read_each_weight_once(watched, model):
    elements = (watched.path.parent / "read").read_text().split()
    assert sum(map(int, elements)) == oracle.load(model()).num_parameters()


def test_the_engine_prefills_a_groups_prompt_once(job, tmp_path):
    """Of 129 tokens, the three later samples of a group compute only the last, with blocks of 4 or of 64."""
    data = tiny.write_rows(tmp_path / "long.jsonl", [{"prompt": letter * 128} for letter in "ab"])
    folder = tiny.save(tmp_path / "model", "llama", max_position_embeddings=256)
    sizes = {"prompts_per_step": 2, "max_prompt_tokens": 129, "max_new_tokens": 1}
    (metrics,) = Run(1, job(model=str(folder), data=str(data), steps=1, **sizes)).metrics
    assert metrics["rollout/cached_share"] == 3 * 128 / (4 * 129)


def test_by_default_a_run_is_one_pass(job):
    run = Run(1, job(steps=0, prompts_per_step=4, samples_per_prompt=2))
    assert len({sample["prompt"] for step in (1, 2, 3) for sample in run.rollouts(step)}) == 10
    assert [row["groups/trained"] for row in run.metrics] == [4, 4, 2]
    assert "--steps 0 leaves the length unset, so this run trains one whole epoch: 3 steps" in run.output


OTHER_PRESETS = ("dapo", "dr_grpo", "gspo", "rloo", "reinforce_pp", "cispo")


@pytest.mark.parametrize("algo", ["grpo", "ppo", *(pytest.param(one, marks=pytest.mark.slow) for one in OTHER_PRESETS)])
def test_every_preset_learns(job, model, algo):
    settings = {
        "steps": 16,
        "prompts_per_step": 4,
        "samples_per_prompt": 8,
        "max_new_tokens": 5,
        "lr": 5e-3,
        "critic_lr": 3e-3,
    }
    run = Run(1, job(model=str(model(num_hidden_layers=1)), algo=algo, reward=f"{REWARDS}:low_tokens", **settings))
    rewards = [row["reward/mean"] for row in run.metrics]
    assert rewards[0] < 0.5 and statistics.mean(rewards[-3:]) > 0.7, rewards


def test_dynamic_sampling_and_the_overlong_penalty(job):
    def odd_answers_vary(completion_ids, answer, prompts):
        return [sum(ids) % 97 / 97 * (len(p[0]["content"]) % 2) for ids, p in zip(completion_ids, prompts, strict=True)]

    run = Run(
        2, job(algo="dapo", reward=[odd_answers_vary], overlong_share=0.5, steps=1, prompts_per_step=4, shuffle=False)
    )
    samples = run.rollouts(1)
    assert sorted({sample["prompt"].count("!") for sample in samples}) == [1, 3, 5, 7]
    for sample in samples:
        penalty = max(0, len(sample["response_ids"]) - 6) / 6
        assert sample["reward"] == pytest.approx(sum(sample["response_ids"]) % 97 / 97 - penalty)


def test_each_round_of_dynamic_sampling_draws_anew_though_its_prompts_repeat(job, tmp_path):
    def always_tied(completion_ids):
        with (tmp_path / "drawn").open("a") as file:
            file.writelines(f"{ids}\n" for ids in completion_ids)
        return [0.0] * len(completion_ids)

    data = tiny.write_rows(tmp_path / "three.jsonl", [{"question": letter} for letter in "abc"])
    settings = {"data": str(data), "shuffle": False, "sampling_options": {"ignore_eos": True}, "overlong_share": 0}
    never = Run(1, job(algo="dapo", reward=[always_tied], steps=1, resample_rounds=2, **settings))
    assert len({tuple(ids) for ids in lines(tmp_path / "drawn") if len(ids) == 12}) == 3 * 3 * 4
    assert never.metrics[0]["tokens/response"] > 2 * sum(len(sample["response_ids"]) for sample in never.rollouts(1))
    assert "no learning signal" in never.output


def test_wrong_engine_weights_stop_the_run_even_when_rewards_tie(job):
    def break_the_bridge():
        from megarl.models.model_shard import ShardedModel

        read = ShardedModel.read
        ShardedModel.read = lambda self, piece, box: read(self, piece, box) * (-1 if "o_proj" in box.key else 1)

    run = Run(1, job(reward=[lambda completions: [1.0] * len(completions)]), break_the_bridge, refused=True)
    assert "different weights" in str(run.error) and (run.path / "status").read_text() == "failed\n"


def test_bfloat16_with_a_failing_tracker(job):
    def break_tensorboard():
        from megarl.reporting.trackers import TensorBoard

        TensorBoard.log = lambda *args: 1 / 0

    run = Run(2, job(tp=2, dtype="bfloat16", tensorboard=True), break_tensorboard)
    assert all(row["logprob_gap/mean"] < 0.05 for row in run.metrics)
    assert {tensor.dtype for tensor in weights(run.path / "hf").values()} == {torch.bfloat16}
    assert json.loads((run.path / "hf" / "config.json").read_text())["dtype"] == "bfloat16"
    assert run.output.count("TensorBoard failed") == 1


def test_a_lora_run_exports_what_it_trained(job, model):
    settings = job(model=str(model("qwen2")), tp=2, pp=2, lora_rank=4, lr=1e-2, kl_coef=0.1)
    run = Run(4, settings)
    assert all("lora_" in key for key in run.stored(2)) and "reference" not in run.output
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(run.path / "adapter")  # it finds the base by itself
    merged, base = oracle.load(run.path / "hf"), oracle.load(model("qwen2"))

    longer = Run(4, settings | {"steps": 3})  # its samples come from the weights that were exported
    assert longer.metrics[-1]["logprob_gap/max"] < 1e-3 and longer.metrics[-1]["kl"] > 0
    for sample in longer.rollouts(3):
        got = [oracle.Oracle(base).logprobs(m, sample)[0].detach() for m in (adapted, merged, base)]
        torch.testing.assert_close(got[0], torch.tensor(sample["logprobs"]), atol=1e-4, rtol=0)
        torch.testing.assert_close(oracle.logits(adapted, sample), oracle.logits(merged, sample), atol=1e-4, rtol=0)
        assert not math.isclose(got[0].sum(), got[2].sum(), abs_tol=1e-3)
