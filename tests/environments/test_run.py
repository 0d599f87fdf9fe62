"""One run of three tasks: a reward under its own interpreter, an environment that logs, and a command."""

import sys

import pytest

from tests.support import episodes, tiny
from tests.support.interpreters import empty_environment, oldest_python
from tests.support.runs import Run

REWARD = """
import only_there

def length(response, answer):
    return len(response) / only_there.NUMBER + (100 if answer is None else 0)
"""
ENVIRONMENT = """
import numpy

class Echo:
    def reset(self):
        return "say"

    def step(self, reply):
        return "", len(reply) / 10, True, {"letters": {"said": numpy.int64(len(reply))}, "text": reply}
"""
PROGRAM = """
import json, os, sys, urllib.request, only_there

body = json.dumps({"model": "policy", "messages": [{"role": "user", "content": sys.stdin.read()}]}).encode()
headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)
said = json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"]
with open(os.environ["MEGARL_REWARD_FILE"], "w") as file:
    json.dump({"reward": len(said) / 10, "number": only_there.NUMBER}, file)
"""


def test_tasks_with_their_own_interpreters_match_the_oracle(job, tmp_path):
    python = empty_environment(tmp_path / "other", oldest_python())
    for name, source in (("reward", REWARD), ("echo", ENVIRONMENT), ("program", PROGRAM)):
        (tmp_path / f"{name}.py").write_text(source)
    rows = [{"question": "1 + 1?", "answer": 2}, {"question": "why?", "answer": None}]
    data = str(tiny.write_rows(tmp_path / "rows.jsonl", rows))
    tasks = [
        {"name": "plain", "data": data, "reward": f"{tmp_path}/reward.py:length"},
        {"name": "game", "environment": f"{tmp_path}/echo.py:Echo", "python": sys.executable},
        {"name": "command", "data": data, "agent_command": ["python", f"{tmp_path}/program.py"]},
    ]
    model = str(episodes.save(tmp_path / "model", []))
    run = Run(1, job(model=model, data=None, reward=None, python=python, tasks=tasks))
    samples = run.rollouts(1) + run.rollouts(2)
    assert not [sample["error"] for sample in samples if "error" in sample]
    plain, game, command = ([one for one in samples if one["task"] == task["name"]] for task in tasks)
    assert {(one["answer"], one["reward"] >= 100) for one in plain} == {(2, False), (None, True)}
    assert [one["info"] for one in game] == [{"letters/said": pytest.approx(10 * one["reward"])} for one in game]
    assert {row["question"] for row in rows for one in command if row["question"] in one["prompt"]} == {
        "1 + 1?",
        "why?",
    }
    assert [one["reward"] for one in command] == [len(one["messages"][0]["content"]) / 10 for one in command]
    for row in run.metrics:
        assert row["task/command/info/number"] == 7
        assert row["task/game/info/letters/said"] == pytest.approx(10 * row["task/game/reward/mean"])
    run.assert_matches_the_oracle()
