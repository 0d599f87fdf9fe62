"""Environments and agents in whole runs with --max-staleness."""

import json
import random
import time

import pytest

from megarl.checkpoint.manifest import Manifest
from megarl.trajectories import SampleKey
from tests.support import episodes
from tests.support.runs import Run

GAME = """
import pathlib, random

LOG = pathlib.Path(__file__).with_name("log")

class Game:
    def reset(self):
        self.log = LOG.open("a", buffering=1)
        print("reset", file=self.log)
        return str(random.random())[:7]

    def step(self, reply):
        assert "|" not in reply
        return str(random.random())[:4], len(reply) % 3, len(reply) % 4 == 0

    def close(self):
        print("close", file=self.log)
"""
AGENT = """
import openai

async def run(row, base_url, api_key):
    client = openai.AsyncOpenAI(base_url=base_url, api_key=api_key, timeout=3, max_retries=0)
    reply = await client.chat.completions.create(model="m", messages=[{"role": "user", "content": "Go"}])
    return len(reply.choices[0].message.content) / 100
"""


@pytest.fixture
def settings(job, tmp_path):
    (tmp_path / "mine.py").write_text(GAME)
    (tmp_path / "agent.py").write_text(AGENT)
    (tmp_path / "own.jinja").write_text("{% for m in messages %}{{ m.content }}|{% endfor %}")
    model = str(episodes.save(tmp_path / "model", [], ends=2))
    changes = {"environment": f"{tmp_path}/mine.py:Game", "chat_template": f"{tmp_path}/own.jinja", "max_turns": 3}
    return job(model=model, data=None, reward=None, max_new_tokens=90, max_staleness=2, **changes)


def test_groups_start_alike_end_at_the_closing_text_and_are_all_closed(settings, tmp_path):
    run = Run(1, settings)
    rows = [(step, row) for step in (1, 2) for row in run.rollouts(step)]
    assert len({(step, row["group"], row["prompt"]) for step, row in rows}) == len({r["prompt"] for _, r in rows}) == 6
    bar = next(row["prompt_ids"][-1] for _, row in rows)
    drawn = [(row, at) for _, row in rows for at, token in enumerate(row["response_ids"]) if token == bar]
    drawn = [(row, at) for row, at in drawn if row["loss_mask"][at]]
    assert drawn and not any("error" in row for _, row in rows)
    for row, at in drawn:
        assert row["loss_mask"][at + 1 : at + 2] != [1] and row["response_ids"][at + 1 : at + 2] != [bar]
    calls = (tmp_path / "log").read_text().split()
    assert calls.count("reset") == calls.count("close") > len(rows)


@pytest.mark.slow
def test_episodes_that_an_older_checkpoint_carries_replay_as_they_began(settings):
    def seed_each_sample_alone():
        SampleKey.group_seed = lambda *_: None

    folder = Run(1, settings | {"steps": 1}, seed_each_sample_alone).path / "checkpoints" / "step_000001"
    groups, manifest = json.loads((folder / "carried.json").read_text()), Manifest.read(folder)
    older = [{name: group[name] for name in ("position", "due", "screened", "samples")} for group in groups]
    (folder / "carried.json").write_text(json.dumps(older))
    del manifest.settings["failure_reward"]
    for name in ("megarl.json", "checksums"):
        (folder / name).unlink()
    manifest.write(folder)
    Run(1, settings | {"steps": 2, "failure_reward": "skip"})
    run = Run(1, settings | {"steps": 3, "failure_reward": "skip"})
    rows = run.rollouts(2) + run.rollouts(3)
    for group in groups:
        step, place = divmod(group["position"], 3)
        for number, sample in enumerate(group["samples"]):
            keys = [SampleKey(step + 1, place, row, number) for row in range(3)]
            starts = [str(random.Random(key.seed(0, turn=-1)).random())[:7] + "|" for key in keys]
            (row,) = (row for row in rows if row["prompt"] in starts)
            drawn = [token for token, chosen in zip(row["response_ids"], row["loss_mask"], strict=True) if chosen]
            stored = [token for turn in sample["turns"] for token in turn["ids"]]
            assert drawn[: len(stored)] == stored and set(row["versions"][: len(stored)]) <= {0}


@pytest.mark.slow
def test_a_carried_agent_outlasts_a_long_training_phase(settings, tmp_path):
    def train_slowly():
        from megarl.training.trainer import Trainer

        pack = Trainer.pack
        Trainer.pack = lambda *args, **options: time.sleep(5) or pack(*args, **options)

    changes = {"environment": None, "agent": f"{tmp_path}/agent.py:run"}
    run = Run(1, settings | changes, train_slowly)
    assert any(set(row["versions"]) == {0, 1} for row in run.rollouts(2))
    assert [row["reward/agent/failed"] for row in run.metrics] == [0, 0]
