"""What a recipe's tasks inherit, how they are stored, and which are refused."""

import json

import pytest
import yaml

from megarl import UsageError
from megarl.checkpoint.manifest import Manifest, Progress, TaskProgress
from megarl.cli import main
from megarl.config import credentials
from megarl.config.loading import load_config
from megarl.run.length import RunLength
from megarl.startup.resume_checks import check_continues, keep_unchanged_tasks
from tests.support import tiny
from tests.support.runs import refusal

RECIPE = """
reward: [math, format]
reward_weights: [1, 0.1]
tools: calculator.py
max_turns: 3
system_prompt: Be brief.
retire_above: 1
tasks:
  - {name: maths, data: maths.jsonl, eval_data: aime.jsonl, weight: 3, tools: []}
  - {name: 2024, data: code.parquet, reward: "judge:http://me:hunter22@localhost/v1", max-new-tokens: 4096}
  - {name: game, environment: game.py:Game, max_turns: 6, reward: [], system_prompt: 1.10, retire_above: null}
  - {name: agent, agent: agent.py}
"""


@pytest.fixture
def recipe(tmp_path):
    (tmp_path / "recipe.yaml").write_text(RECIPE)
    return tmp_path / "recipe.yaml"


def test_a_task_inherits_what_it_does_not_set(recipe):
    config, problems = load_config({"config": recipe, "max_new_tokens": "77"}, required=("data", "reward"))
    assert not problems and config.task_weights == {"maths": 3, "2024": 1, "game": 1, "agent": 1}
    maths, code, game, agent = config.by_task.values()
    assert (maths.reward, maths.reward_weights, maths.max_new_tokens) == (["math", "format"], [1, 0.1], 77)
    assert (code.reward_weights, code.eval_data, code.tools, code.max_turns) == ([1], [], ["calculator.py"], 3)
    assert (game.reward, game.reward_weights, game.system_prompt, game.retire_above) == ([], [], "1.10", None)
    assert (agent.tools, agent.environment, agent.system_prompt, agent.retire_above) == ([], "", "Be brief.", 1)
    assert config.sequence_tokens == 1024 + 4096


def test_stored_tasks_hold_no_credential_and_read_back(recipe):
    config = load_config({"config": recipe})[0]
    assert "hunter22" not in credentials.censor_for(dict(config))("It said hunter22.")
    recipe.write_text(yaml.safe_dump(config.plain()))
    assert "hunter22" not in recipe.read_text()
    again, (problem,) = load_config({"config": recipe})
    assert again.plain() == config.plain() and problem.startswith("Task 2024: --reward has <hidden>")


def test_a_resume_names_the_task_that_changed():
    def job(**changes):
        return load_config({"tasks": [{"name": "a", "data": "a.jsonl", "reward": "math"} | changes]})[0]

    manifest = Manifest(progress={"updates": {}}, settings=job().plain(), fingerprints={"data/a": "1"})
    assert check_continues(job(data="moved.jsonl", reward_timeout=5), {"data/a": "1"}, manifest) == []
    for config, fingerprint, message in (
        (job(weight=2), "1", "weight of the task a .1.0, now 2.0"),
        (job(max_new_tokens=9), "1", "max_new_tokens of the task a .1024, now 9"),
        (job(name="b"), "1", "its tasks .a, now b"),
        (job(), "2", "content of --data of the task a"),
    ):
        with pytest.raises(UsageError, match=message):
            check_continues(config, {"data/a": fingerprint}, manifest)


A = {"name": "a", "data": "a.jsonl", "reward": "math"}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"tasks": {"a": A}}, "tasks takes a list"),
        ({"tasks": [A, A]}, "2 tasks are named a"),
        ({"tasks": [A, {"data": "b"}]}, "Task 2 has no name"),
        ({"tasks": [A | {"name": "../x"}]}, "Task 1 has the name '../x'"),
        ({"tasks": [A | {"weight": -1}]}, "Task a: its weight"),
        ({"tasks": [A | {"weight": 0}]}, "Every task has the weight 0"),
        ({"tasks": [A | {"lr": 1}]}, "Task a: lr is a setting of the whole run"),
        ({"tasks": [A | {"rewrd": 1}]}, "Did you mean reward?"),
        ({"tasks": [A | {"max_new_tokens": 0}]}, "Task a: --max-new-tokens 0"),
        ({"tasks": [A | {"max_turns": 2}]}, "Task a: --max-turns needs"),
        ({"tasks": [A | {"reward": []}]}, "Task a: it needs a reward"),
        ({"tasks": [A, {"name": "b", "reward": "math"}]}, "Task b: it needs data."),
        ({"tasks": [{"name": "b", "agent": "a.py"}]}, "Task b: it needs data, or --steps"),
        ({"tasks": [A], "data": "b.jsonl"}, "Move --data into a task"),
        ({"tasks": [A], "eval_every": 2}, "--eval-every needs"),
        ({"tasks": [A], "retire_above": 1, "algo": "ppo"}, "--retire-above judges a prompt by a group"),
    ],
)
def test_bad_tasks_are_refused(given, message):
    (problem,) = load_config(given, required=("data", "reward"))[1]
    assert message in problem


def test_each_tasks_rows_are_checked_against_its_own_rewards(job, tmp_path):
    unanswered = str(tiny.write_rows(tmp_path / "open.jsonl", [{"question": "Why?"}]))
    settings = job(reward_kwargs={"lenght": {}})
    tasks = [{"name": "sums", "data": settings.pop("data"), "reward": "math"}, {"name": "open", "data": unanswered}]
    message = refusal(settings | {"tasks": [*tasks, {"name": "wrong", "data": unanswered, "reward": "math"}]})
    assert message.startswith("2 problems") and "Task wrong: --reward math needs an answer" in message
    assert "--reward-kwargs has lenght" in message


def test_score_goes_by_task(tmp_path, capfd):
    data = str(tiny.write_rows(tmp_path / "rows.jsonl", [{"question": "1 + 1?", "answer": "2"}]))
    tasks = [{"name": name, "data": data, "reward": name} for name in ("math", "format")]
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump({"tasks": [*tasks, {"name": "game", "agent": "a.py"}]}))
    assert main(["score", "--config", str(tmp_path / "recipe.yaml"), "--json"]) == 0
    out, errors = capfd.readouterr()
    scores = [(row["task"], row["scores"]) for row in map(json.loads, out.splitlines())]
    assert scores == [("math", {"math": 1}), ("format", {"format": 0})] and "game" in errors


@pytest.mark.parametrize(("other", "left"), [({"weight": 0, "eval_data": "b"}, 100), ({"data": "b"}, 70)])
def test_new_data_in_one_task_gets_its_epoch(other, left):
    config = load_config({"reward": "math", "tasks": [{"name": "a", "data": "a"}, {"name": "b"} | other]})[0]
    progress = Progress(position=100, tasks={"a": TaskProgress(75, drawn=70), "b": TaskProgress(30, drawn=30)})
    manifest = Manifest(settings=config.plain(), fingerprints={"data/a": "old", "data/b": "same"})
    keep_unchanged_tasks(progress, config, {"data/a": "new", "data/b": "same"}, manifest)
    assert list(progress.tasks) == ["b"] and RunLength(config, progress, 100, 10).prompts_left == left
