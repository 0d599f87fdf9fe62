"""--rollout-dp: attention replicas with their own requests, which step together because they share the experts."""

import pytest
import torch

import megarl
from tests.run.test_carrying import assert_matches_each_version
from tests.run.test_images import replayed
from tests.support import episodes, oracle, tiny, vision
from tests.support.ranks import Ranks
from tests.support.runs import Run, lines, refusal

slow = pytest.mark.slow

# The first row's episodes wait until the second's have ended, which they can only with both replicas' experts.
WAITING_GAME = """
import pathlib, random, time

ENDED = pathlib.Path(__file__).with_name("ended")

class Game:
    def reset(self, waits, **row):
        self.waits = waits
        self.turns = 0
        return str(random.random())[:5]

    def step(self, reply):
        while self.waits and not ENDED.exists():
            time.sleep(0.05)
        self.turns += 1
        if self.turns == 3:
            ENDED.touch()
        return str(random.random())[:4], len(reply) % 3, self.turns == 3
"""


@pytest.mark.parametrize(
    ("family", "size", "layout"),
    [
        ("deepseek_v3", 4, {"tp": 2, "ep": 2, "routing_replay": True}),
        pytest.param("deepseek_v3", 4, {"pp": 2, "routing_replay": True}, marks=slow, id="two engines"),
        pytest.param("qwen3_moe", 4, {"pp": 2, "ep": 2, "rollout_tp": 2, "routing_replay": True}, marks=slow),
        pytest.param("qwen3_moe", 4, {"tp": 2, "rollout_tp": 1, "rollout_dp": 4}, marks=slow),
        pytest.param("qwen3_5_moe", 4, {"tp": 2, "adam_eps": 1e-4}, marks=slow),
        pytest.param("glm4_moe", 2, {"ep": 2, "engine_options": {"async_scheduling": False}}, marks=slow),
        pytest.param("mixtral", 2, {"weight_offload": "all"}, marks=slow),
        pytest.param("glm4_moe_lite", 4, {"rollout_tp": 2}, marks=slow),
        pytest.param("minimax_m2", 4, {"tp": 2}, marks=slow),
    ],
)
def test_a_run_matches_the_oracle(job, model, tmp_path, family, size, layout):
    """One held-out prompt leaves a replica with nothing to do, and the other with one token a step."""
    held_out = tiny.write_rows(tmp_path / "held_out.jsonl", [{"question": "1 + 1?"}])
    run = Run(size, job(model=str(model(family)), eval_data=str(held_out), **{"rollout_dp": 2} | layout))
    run.assert_matches_the_oracle()
    assert max(row["moe/routing_mismatch"] for row in run.metrics if row["step"]) < 0.01
    assert_is_greedy(lines(run.path / "eval" / "step_000002.jsonl"), run.path / "hf")


def assert_is_greedy(rows, folder):
    (row,) = rows
    tokenizer = tiny.tokenizer()
    prompt = tokenizer(row["prompt"], add_special_tokens=False, return_tensors="pt")
    ids = oracle.load(folder).generate(**prompt, do_sample=False, max_new_tokens=12)[0, prompt.input_ids.shape[1] :]
    assert row["response"] and row["response"] == tokenizer.decode(ids, skip_special_tokens=True)


@pytest.fixture
def playing(job, tmp_path):
    (tmp_path / "game.py").write_text(WAITING_GAME)
    settings = {"environment": f"{tmp_path}/game.py:Game", "reward": None, "max_turns": 3, "max_new_tokens": 150}
    return job(model=str(episodes.save(tmp_path / "model", [], "qwen3_moe")), rollout_dp=2, lr=1e-4, **settings)


def test_a_replica_that_waits_for_its_environment_serves_the_other(playing, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"question": "?", "waits": waits} for waits in (True, False)])
    run = Run(2, playing | {"data": str(rows), "prompts_per_step": 2, "routing_replay": True})
    run.assert_matches_the_oracle()
    assert (tmp_path / "ended").exists() and not any("error" in row for row in run.rollouts(1))
    assert max(row["moe/routing_mismatch"] for row in run.metrics) < 0.01


@pytest.fixture
def carrying(playing, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"question": f"{n}?", "waits": False} for n in range(24)])
    return playing | {"data": str(rows), "max_staleness": 2}


@slow
def test_carried_episodes_resume_in_other_layouts(carrying):
    Run(2, carrying | {"steps": 1, "rollout_dp": 1, "tp": 2})
    Run(4, carrying | {"steps": 3, "tp": 2, "rollout_tp": 2})
    run = Run(4, carrying | {"steps": 5, "tp": 1, "rollout_tp": 1})
    assert_matches_each_version(run)
    assert any(min(row["versions"]) < 3 <= max(row["versions"]) for step in (4, 5) for row in run.rollouts(step))


@slow
def test_carried_episodes_keep_their_experts(carrying):
    """The oracle replays nothing, so here the weights stand still, and the trainer must choose as the engine did."""
    for steps in (1, 3):
        run = Run(2, carrying | {"steps": steps, "lr": 0, "routing_replay": True})
    assert any(len(set(row["versions"])) > 1 for step in (2, 3) for row in run.rollouts(step))
    assert all(row["moe/routing_mismatch"] < 1e-3 and row["logprob_gap/max"] < 1e-3 for row in run.metrics)


@slow
def test_images(job, tmp_path):
    data = vision.write_rows(tmp_path)
    folder = vision.save(tmp_path / "model", "qwen3_vl_moe")
    run = Run(2, job(model=str(folder), data=str(data), max_prompt_tokens=96, rollout_dp=2, eval_data=str(data)))
    replayed(run, data)


@slow
def test_eval_reads_each_ranks_experts_from_the_files(job, model, tmp_path):
    folder = model("deepseek_v3")
    held_out = tiny.write_rows(tmp_path / "held_out.jsonl", [{"question": "1 + 1?"}])
    words = ["eval", "--model", folder, "--eval-data", held_out, "--reward", *job()["reward"], "--max-new-tokens", 12]
    words += ["--max-prompt-tokens", 40, "--rollout-tp", 2, "--rollout-dp", 2, "--out", tmp_path / "scored"]

    def on_rank():
        from megarl.cli import main

        return main([str(word) for word in words])

    ranks = Ranks(4, on_rank)
    assert ranks.results() == 4 * [0], ranks.output
    assert_is_greedy(lines(tmp_path / "scored" / "eval" / "step_000000.jsonl"), folder)


@slow
def test_a_script_with_lora(model, tmp_path):
    settings = {"model": str(model("deepseek_v3")), "rollout_dp": 2, "lora_rank": 2, "dtype": "float32"}

    def script():
        with megarl.setup(settings | {"max_prompt_tokens": 20, "max_new_tokens": 8}) as (trainer, generator):
            assert generator.generate([]) == []
            (first,) = generator.generate([megarl.RolloutRequest([5], seed=0)])[0].sequences
            trainer.forward_backward([megarl.Datum(first.ids, first.loss_mask)], lambda logprobs, _: -logprobs)
            trainer.optim_step(lr=0.05)
            generator.update_weights(trainer)
            trainer.export(tmp_path / "hf")
            later = generator.generate([megarl.RolloutRequest([5] * (n + 1), seed=n) for n in range(3)])
            return [(one.ids, one.loss_mask, one.logprobs) for one in (first, *(t.sequences[0] for t in later))]

    def gap(folder, ids, mask, logprobs):
        wanted = oracle.load(folder)(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
        return ((torch.tensor(logprobs[1:]) - wanted) * torch.tensor(mask[1:])).abs().max()

    first, *later = Ranks(2, script).results()[0]
    assert gap(settings["model"], *first) < 1e-3 < gap(tmp_path / "hf", *first)
    assert max(gap(tmp_path / "hf", *sequence) for sequence in later) < 1e-3


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("llama", {"rollout_dp": 2}, "--rollout-dp 2 needs an MoE model"),
        ("qwen3_moe", {"rollout_dp": 3}, "4 experts. With that --rollout-tp, --rollout-dp can be: 1, 2, 4."),
        ("qwen3_moe", {"rollout_tp": 4, "rollout_dp": 2}, "= 8 ranks do not divide"),
        ("qwen3_moe", {"rollout_dp": 2}, "--rollout-dp 2 needs a multiple of 2 processes, and this job has 1"),
        ("qwen3_moe", {"engine_options": {"data_parallel_size": 2}}, "use --rollout-dp"),
    ],
)
def test_a_layout_that_cannot_run_is_refused(job, model, family, changes, words):
    assert words in refusal(job(model=str(model(family)), **changes))
