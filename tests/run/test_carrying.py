"""--max-staleness: what is carried, how it is trained, and that a resume changes nothing."""

import copy
import json
import os
import shutil
import signal
from collections import Counter
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
import transformers

from megarl.rollout.engine import EngineOutput
from megarl.rollout.episode_state import TurnRequest
from megarl.rollout.sampled_turns import TurnRecord
from megarl.trajectories import FinishReason, Tokens
from tests.support import episodes, oracle, tiny
from tests.support.runs import Run, assert_identical, assert_same_advantage, assert_same_change, start, weights

GAME = """
import random

class Game:
    def reset(self, **row):
        return str(random.random())[:5]

    def step(self, reply):
        return str(random.random())[:4], len(reply) % 3, len(reply) % 4 == 0
"""
# The late row's episodes wait for the first update, and the other row's until all four of those are waiting.
LATE_GAME = """
import pathlib, time, uuid

HERE = pathlib.Path(__file__).parent

class Game:
    def reset(self, late, **row):
        self.late = late
        self.turns = 0

    def step(self, reply):
        if self.late and not self.turns:
            (HERE / f"{uuid.uuid4()}.waits").touch()
        while not ((HERE / "updating").exists() if self.late else len(list(HERE.glob("*.waits"))) == 4):
            time.sleep(0.02)
        self.turns += 1
        return "On", len(reply) % 3, self.turns == 2
"""
AGENT = """
import openai

async def run(row, base_url, api_key):
    client, chat = openai.AsyncOpenAI(base_url=base_url, api_key=api_key, max_retries=0), []
    for words in (row["question"], "On"):
        chat.append({"role": "user", "content": words})
        chat.append((await client.chat.completions.create(model="m", messages=chat)).choices[0].message)
    if len(chat[1].content) % 2:
        await client.chat.completions.create(model="m", messages=[{"role": "user", "content": "Anew"}])
    return len(chat[3].content) / 10
"""


@pytest.fixture(scope="module")
def long_tail(tmp_path_factory):
    """About one token in twenty ends a turn."""
    return episodes.save(tmp_path_factory.mktemp("long_tail"), [], ends=5)


@pytest.fixture
def carrying(job, long_tail, tmp_path):
    rows = tiny.write_rows(tmp_path / "many.jsonl", [{"question": f"{n}?", "answer": n} for n in range(24)])
    return job(model=str(long_tail), data=str(rows), max_new_tokens=80, prompts_per_step=4, steps=6, max_staleness=2)


def assert_matches_each_version(run):
    """Each token's log-prob is that of the weights that drew it, and the update has the truncated weight."""
    critic = oracle.load_critic(run.settings["model"]) if run.settings.get("algo") == "ppo" else None
    plain = oracle.Oracle(oracle.load(run.settings["model"]), critic, **run.settings | {"tis_cap": 2.0})
    before, versions, ages = oracle.tensors(plain.policy), [], Counter()
    for metrics in (row for row in run.metrics if row["step"]):
        versions.append(copy.deepcopy(plain.policy))
        rows, mine = run.rollouts(metrics["step"]), Counter()
        for row in rows:
            drawn_by, logprobs = oracle.chosen(row, row["versions"]), oracle.chosen(row, row["logprobs"])
            mine.update((len(versions) - 1 - drawn_by).tolist())
            for version in drawn_by.unique():
                wanted = plain.logprobs(versions[version], row)[0].detach()
                torch.testing.assert_close(
                    logprobs[drawn_by == version], wanted[drawn_by == version], atol=2e-3, rtol=0
                )
        for sample in plain.step(rows):
            assert_same_advantage(sample, critic)
        assert metrics["grad_norm"] == pytest.approx(plain.norms["policy"][-1], rel=2e-3)
        assert metrics["logprob_gap/max"] < 1e-3 and metrics["staleness/max"] == max(mine)
        assert metrics["staleness/mean"] == pytest.approx(sum(age * n for age, n in mine.items()) / mine.total())
        ages += mine
    assert 0 < max(ages) <= run.settings["max_staleness"]
    assert_same_change(before, oracle.tensors(oracle.load(run.path / "hf")), oracle.tensors(plain.policy))


def test_a_carried_run_is_its_replay_and_survives_a_kill(carrying, tmp_path):
    held_out = tiny.write_rows(tmp_path / "held_out.jsonl", [{"question": f"{n}!"} for n in range(2)])
    settings = carrying | {"tp": 2, "eval_data": str(held_out), "eval_every": 2, "save_every": 1, "stop": ["ab"]}
    whole = Run(4, settings)
    assert_matches_each_version(whole)
    trained = Counter(row["row"] for step in range(1, 7) for row in whole.rollouts(step))
    assert trained == dict.fromkeys(range(24), 4)

    def die_in_step_four():
        from megarl.run.callbacks import Callbacks

        Callbacks.before_update = lambda _, samples, step: step == 4 and os.kill(os.getpid(), signal.SIGKILL)

    settings["out"] = str(tmp_path / "killed")
    start(4, settings, die_in_step_four).wait(300)
    assert (tmp_path / "killed" / "checkpoints" / "step_000003" / "carried.json").exists()
    resumed = Run(4, settings)
    assert all(resumed.rollouts(step) == whole.rollouts(step) for step in range(1, 7))
    assert_identical(resumed.stored(6), whole.stored(6))


def test_only_its_owner_stores_a_restored_episode(carrying, tmp_path):
    """Another rank's copy would stay as it was read, and could stand in a later checkpoint for the one that grew."""
    settings = carrying | {
        "max_staleness": 3,
        "steps": 3,
        "prompts_per_step": 1,
        "engine_options": {"max_num_seqs": 16},
    }
    whole = Run(2, settings | {"save_every": 1, "keep_checkpoints": 0, "tp": 2})
    out = shutil.copytree(whole.path, tmp_path / "resumed")
    for step in (2, 3):
        shutil.rmtree(out / "checkpoints" / f"step_00000{step}")
    resumed = Run(2, whole.settings | {"out": str(out)})
    first, second, again = (
        {
            group["position"]: group
            for group in json.loads((run.path / f"checkpoints/step_00000{step}/carried.json").read_text())
        }
        for run, step in ((whole, 1), (whole, 2), (resumed, 2))
    )
    assert any(first[position] != second[position] for position in first.keys() & second.keys()) and again == second


def test_episodes_are_carried_in_mid_turn_under_context_parallelism_and_resumed_in_another_layout(carrying, tmp_path):
    (tmp_path / "game.py").write_text(GAME)
    settings = carrying | {"environment": f"{tmp_path}/game.py:Game", "reward": None, "algo": "ppo", "max_turns": 3}
    first = Run(2, settings | {"steps": 2, "cp": 2})
    assert any(0 in row["loss_mask"] for row in first.rollouts(1))
    run = Run(2, settings | {"steps": 4, "tp": 2})
    assert_matches_each_version(run)
    assert any(min(row["versions"]) < 2 <= max(row["versions"]) for step in (3, 4) for row in run.rollouts(step))


@pytest.mark.slow
def test_carrying_saves_engine_steps_and_changes_no_sample(carrying, tmp_path):
    """With weights that stand still, whatever is interrupted must go on just as it would have."""
    settings = carrying | {"lr": 0, "steps": None, "epochs": 3, "max_staleness": 4, "sampling_options": {"top_k": 120}}
    carried, waiting = Run(1, settings), Run(1, settings | {"max_staleness": 0, "out": str(tmp_path / "waiting")})
    for epoch in range(3):
        drawn = [
            sorted((row["row"], row["response_ids"]) for n in range(1, 7) for row in run.rollouts(6 * epoch + n))
            for run in (carried, waiting)
        ]
        assert drawn[0] == drawn[1]
    steps = [sum(row["rollout/engine_steps"] for row in run.metrics) for run in (carried, waiting)]
    busy = sum(row["rollout/engine_steps"] * row["rollout/occupancy"] for row in carried.metrics) / steps[0]
    print(f"engine steps {steps}, occupancy {busy:.2f}")
    assert steps[0] <= 0.6 * steps[1] and busy >= 0.85


def test_dynamic_sampling_refills(carrying):
    def mostly_tied(completions, answer):
        return [
            0.0 if number % 3 else float(len(text[0]["content"]))
            for text, number in zip(completions, answer, strict=True)
        ]

    run = Run(1, carrying | {"reward": mostly_tied, "resample_rounds": 8, "steps": 3})
    assert_matches_each_version(run)
    assert all(row["groups/trained"] == 4 and row["groups/tied"] > 0.3 for row in run.metrics)
    assert all(row["answer"] % 3 == 0 for step in (1, 2, 3) for row in run.rollouts(step))


def test_a_glm_policy_is_carried_while_a_sharded_reward_model_screens_its_groups(carrying, tmp_path):
    """For a one-digit question the reward model sees only an end token with no embedding, so those groups tie at 0."""
    folder = tiny.save(tmp_path / "scorer", "qwen3", "SequenceClassification", seed=5, num_labels=1, pad_token_id=0)
    embedding = weights(folder)["model.embed_tokens.weight"].index_fill(0, torch.tensor(2), 0)
    tiny.add_tensors(folder, {"model.embed_tokens.weight": embedding})
    tokenizer = tiny.tokenizer("{% for m in messages if messages[0].content[2:] %}[{{ m.content }}]{% endfor %}")
    tokenizer.save_pretrained(folder)
    policy = episodes.save(tmp_path / "glm", [], "glm4_moe", ends=5)
    settings = carrying | {"model": str(policy), "reward": f"model:{folder}", "resample_rounds": 8, "steps": 3}
    run = Run(2, settings | {"ep": 2, "rollout_tp": 2, "weight_offload": "all", "prompts_per_step": 3})
    assert "also reward 1" in run.output
    assert_matches_each_version(run)
    assert all(row["groups/trained"] == 3 for row in run.metrics) and any(row["groups/tied"] for row in run.metrics)
    scorer = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    for row in (row for step in (1, 2, 3) for row in run.rollouts(step)):
        ids = tokenizer.encode(f"[{row['answer']}?][{row['response']}]", add_special_tokens=False)
        assert row["answer"] > 9 and row["reward"] == pytest.approx(scorer(torch.tensor([ids])).logits.item(), abs=1e-4)


def test_an_agent_is_carried_in_mid_request(carrying, tmp_path):
    (tmp_path / "agent.py").write_text(AGENT)
    settings = {"agent": f"{tmp_path}/agent.py:run", "reward": None, "steps": 3, "prompts_per_step": 2}
    run = Run(1, carrying | settings | {"max_staleness": 1, "kl_coef": 0.1})
    assert_matches_each_version(run)
    rows = [row for step in (1, 2, 3) for row in run.rollouts(step)]
    assert not any("error" in row for row in rows) and any("Anew" in row["prompt"] for row in rows)
    tokens = [pair for row in rows for pair in pairwise(zip(row["loss_mask"], row["versions"], strict=True))]
    assert any(drawn and next_drawn and old < new for (drawn, old), (next_drawn, new) in tokens)


def test_a_step_does_not_wait_for_a_slow_environment(carrying, tmp_path):
    def note_the_update():
        from megarl.run.callbacks import Callbacks

        Callbacks.before_update = lambda *_: (tmp_path / "updating").touch()

    (tmp_path / "game.py").write_text(LATE_GAME)
    data = tiny.write_rows(tmp_path / "two.jsonl", [{"question": "?", "late": late} for late in (True, False)])
    settings = carrying | {"environment": f"{tmp_path}/game.py:Game", "reward": None, "data": str(data), "steps": 2}
    settings |= {"shuffle": False, "prompts_per_step": 1, "max_staleness": 1, "max_new_tokens": 300}
    run = Run(1, settings, note_the_update, repeatable=False)
    assert_matches_each_version(run)
    for step, number, versions in ((1, 1, {0}), (2, 0, {0, 1})):
        found = [(row["row"], set(oracle.chosen(row, row["versions"]).tolist())) for row in run.rollouts(step)]
        assert found == [(number, versions)] * 4


def test_engines_take_groups_as_they_empty(carrying, tmp_path):
    settings = carrying | {"max_staleness": 0, "steps": 1, "prompts_per_step": 12}
    dealt = Run(2, settings | {"engine_options": {"max_num_seqs": 4}})
    at_once = Run(1, settings | {"out": str(tmp_path / "at_once")})
    assert [row["response_ids"] for row in dealt.rollouts(1)] == [row["response_ids"] for row in at_once.rollouts(1)]
    assert dealt.metrics[0]["rollout/occupancy"] > 0.7


def test_a_stop_text_that_spans_two_steps_ends_the_turn():
    letters = SimpleNamespace(decode=lambda ids: bytes(ids).decode())
    past, turn = TurnRecord("", Tokens.sampled(list(b"go </s"), [0.0] * 6)), TurnRequest([], 0, 20, ["</se>"])
    past = past.extended(EngineOutput(0, list(b"e"), [0.0], FinishReason.RUNNING), 1, turn, letters)
    past = past.extended(EngineOutput(0, list(b"> and on"), [0.0] * 8, FinishReason.TRUNCATED), 2, turn, letters)
    assert (bytes(past.tokens.ids.tolist()), past.finish_reason) == (b"go </se>", FinishReason.STOPPED)
    assert past.tokens.versions.tolist() == [0] * 6 + [1, 2]
