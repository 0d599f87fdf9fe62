"""Whole runs of several tasks."""

import os
import signal
from collections import Counter
from pathlib import Path

import pytest
import torch

from megarl.checkpoint.manifest import Manifest
from megarl.checkpoint.run_folder import RunFolder
from megarl.reporting import report
from tests.run.test_carrying import AGENT, assert_matches_each_version
from tests.support import episodes, tiny
from tests.support.ranks import Ranks
from tests.support.runs import REWARDS, Run, assert_identical, lines, start, weights

GAME = """
class Game:
    def reset(self, seed):
        return str(seed % 1000)

    def step(self, reply):
        return str(len(reply)), len(reply) % 3, len(reply) % 4 == 0, {"moves": 7, "note": "text"}
"""
# Whole tokens of the tiny model, so that some of its responses hold a right answer or a right program.
TOKENS = [rf"\boxed{{{n}}}" for n in range(2)] * 1 + [
    f"\n```python\ndef f(x): return x + {n} * 0\n```\n" for n in range(6)
]
TOKENS += [f"\n```python\ndef f(x): return {n}\n```\n" for n in range(2)]


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    return str(episodes.save(tmp_path_factory.mktemp("talker"), TOKENS, ends=5))


def rows_in(path, count, **columns):
    return str(tiny.write_rows(path, [{"question": f"{n}?", "answer": n % 2} | columns for n in range(count)]))


@pytest.fixture
def four_tasks(job, talker, tmp_path):
    (tmp_path / "game.py").write_text(GAME)
    (tmp_path / "agent.py").write_text(AGENT)
    sums = rows_in(tmp_path / "sums.jsonl", 12)
    code = rows_in(tmp_path / "code.jsonl", 6, answer=None, test_list=["assert f(7) == 7"])
    longer = {"max_prompt_tokens": 160, "max_new_tokens": 48}
    tasks = [
        {"name": "maths", "data": sums, "eval_data": rows_in(tmp_path / "test.jsonl", 2), "weight": 2},
        {"name": "code", "data": code, "reward": "code", "system_prompt": "Code."} | longer,
        {"name": "game", "environment": f"{tmp_path}/game.py:Game", "reward": [], "max_turns": 3},
        {"name": "agent", "data": sums, "agent": f"{tmp_path}/agent.py", "reward": [], "episode_concurrency": 2},
    ]
    rewards = {"reward": ["math", f"{REWARDS}:varies"], "reward_weights": [1, 0.1]}
    return job(model=talker, data=None, tasks=tasks, prompts_per_step=5, max_new_tokens=32, **rewards)


def trained_groups(run):
    """(task, row) for each group of each step."""
    steps = [row["step"] for row in run.metrics if row["step"]]
    return [list({row["group"]: (row["task"], row["row"]) for row in run.rollouts(n)}.values()) for n in steps]


def killed_and_resumed(size, settings, step):
    def die():
        from megarl.run.callbacks import Callbacks

        Callbacks.before_update = lambda _, samples, now: now == step and os.kill(os.getpid(), signal.SIGKILL)

    start(size, settings, die).wait(300)
    assert RunFolder(Path(settings["out"])).steps()[-1] == step - 1
    return Run(size, settings)


def test_maths_code_an_environment_and_an_agent_match_the_oracle(four_tasks):
    run = Run(4, four_tasks | {"tp": 2, "pp": 2})
    run.assert_matches_the_oracle()
    for groups in trained_groups(run):
        assert Counter(task for task, _ in groups) == {"maths": 2, "code": 1, "game": 1, "agent": 1}
    rows = run.rollouts(1) + run.rollouts(2)
    own = {"maths": {"math", "varies"}, "code": {"code"}, "game": {"environment"}, "agent": {"agent"}}
    assert all(row["scores"].keys() == own[row["task"]] and "error" not in row for row in rows)
    assert all(("Code." in row["prompt"]) == (row["task"] == "code") for row in rows)
    assert all(len(row["response_ids"]) <= (48 if row["task"] == "code" else 32) for row in rows)
    assert {row["reward"] for row in rows if row["task"] == "code"} == {0, 1}
    before, first, _ = run.metrics
    for task in own:
        rewards = {row["episode"]: row["reward"] for row in run.rollouts(1) if row["task"] == task}
        assert first[f"task/{task}/reward/mean"] == pytest.approx(sum(rewards.values()) / len(rewards))
    assert first["task/game/info/moves"] == 7 and not any("note" in name for name in first)
    assert before["eval/task/maths/reward/mean"] == before["eval/reward/mean"]
    page = report.page([report.Run.read(run.path)])
    assert "Reward by task" in page and all(f"{task}: Step 1" in page for task in own)


@pytest.mark.slow
@pytest.mark.parametrize("staleness", [0, 2])
def test_a_killed_run_of_tasks_resumes(four_tasks, tmp_path, staleness):
    settings = four_tasks | {"steps": 6, "save_every": 1, "max_staleness": staleness}
    resumed = killed_and_resumed(2, settings, step=4)
    groups = Counter(group for step in trained_groups(resumed) for group in step if group[0] != "game")
    if staleness:
        assert_matches_each_version(resumed)
        carried = resumed.path / "checkpoints" / "step_000006" / "carried.json"
        stored = lines(carried)[0] if carried.exists() else []
        for task, own in Manifest.read(carried.parent).progress["tasks"].items():  # every group that began is somewhere
            trained = sum(name == task for step in trained_groups(resumed) for name, _ in step)
            assert own["position"] == trained + sum(group["task"] == task for group in stored)
        assert max(count for (task, _), count in groups.items() if task == "agent") == 1
    else:
        whole = Run(2, settings | {"out": str(tmp_path / "whole")})
        assert_identical(weights(resumed.path / "hf"), weights(whole.path / "hf"))
        assert set(groups.values()) == {1}
    shares = Counter(task for step in trained_groups(resumed) for task, _ in step)
    assert shares == {"maths": 12, "code": 6, "game": 6, "agent": 6}


TIES = """
def ties(response_ids, row, level=0.0):
    return level if row["ties"] else sum(response_ids) % 1009 / 2000
"""


def tying(job, tmp_path, shares, rows=200, **settings):
    """A job with a task for each of these shares of rows whose groups tie."""
    (tmp_path / "ties.py").write_text(TIES)
    tasks = []
    for name, share in shares.items():
        data = [{"question": f"{n}?", "ties": n < share * rows} for n in range(rows)]
        tasks.append({"name": name, "data": str(tiny.write_rows(tmp_path / f"{name}.jsonl", data))})
    base = job(data=None, tasks=tasks, reward=f"{tmp_path}/ties.py:ties", max_new_tokens=3, samples_per_prompt=2)
    return base | {"prompts_per_step": 8, "resample_rounds": 2, "lr": 1e-5} | settings


@pytest.mark.parametrize("staleness", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_dynamic_sampling_keeps_to_the_weights(job, tmp_path, staleness):
    run = Run(1, tying(job, tmp_path, {"easy": 0.1, "hard": 0.7}, steps=12, max_staleness=staleness))
    trained = Counter(task for step in trained_groups(run) for task, _ in step)
    print(trained)
    assert trained["hard"] / trained.total() == pytest.approx(0.5, abs=0.05) and trained.total() > 0.9 * 12 * 8
    assert trained["hard"] == sum(row["task/hard/groups/trained"] for row in run.metrics)


@pytest.mark.slow
@pytest.mark.parametrize("staleness", [0, 1])
def test_a_task_that_always_ties_stalls_no_step(job, tmp_path, staleness):
    run = Run(1, tying(job, tmp_path, {"flat": 1, "easy": 0}, steps=5, max_staleness=staleness, resample_rounds=4))
    assert [[task for task, _ in step] for step in trained_groups(run)] == [["easy"] * 8] * 5
    assert sum("task/flat/reward/mean" in row for row in run.metrics) > 1  # it is still tried


def test_solved_prompts_retire_for_good_and_an_advantage_sees_the_task(job, tmp_path):
    def advantage(tasks, scores):
        return scores["ties"] * torch.tensor([2.0 if task == "some" else -1.0 for task in tasks])

    settings = tying(job, tmp_path, {"all": 1, "some": 0.5}, rows=4, prompts_per_step=4, resample_rounds=0)
    settings |= {"reward_kwargs": {"ties": {"level": 1.0}}, "retire_above": 1, "advantage": advantage}
    assert "The task all has run dry" in Run(1, settings | {"steps": 2}).output
    run = Run(1, settings | {"steps": 3})
    first, second, third = trained_groups(run)
    assert Counter(first + second) == {(task, row): 1 for task in ("all", "some") for row in range(4)}
    assert Counter(third) == {("some", 2): 2, ("some", 3): 2}
    assert [run.metrics[-1][f"task/{task}/prompts/retired"] for task in ("all", "some")] == [4, 2]
    for row in run.rollouts(1):
        assert row["advantage"] == pytest.approx(row["reward"] * (2 if row["task"] == "some" else -1))


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, {"max_staleness": 1}, {"resample_rounds": 2}], ids=str)
def test_a_run_ends_when_every_prompt_has_retired(job, tmp_path, changes):
    settings = tying(job, tmp_path, {"a": 1, "b": 1}, rows=6, prompts_per_step=4, resample_rounds=0, steps=50)
    settings |= {"reward_kwargs": {"ties": {"level": 1.0}}, "retire_above": 1} | changes
    run = Run(1, settings)
    assert len(run.metrics) <= 5 and run.metrics[-1]["prompts/retired"] == 12 and weights(run.path / "hf")
    assert "so the run ends" in run.output and "Every prompt has retired" in Run(1, settings).output


@pytest.mark.slow
def test_tasks_share_a_reward_model_and_eval_and_scripts_go_by_task(job, model, tmp_path):
    judge = f"model:{model('llama', 'SequenceClassification', num_labels=1)}"
    data = rows_in(tmp_path / "rows.jsonl", 3)
    (tmp_path / "game.py").write_text(GAME)
    tasks = [
        {"name": "a", "data": data, "eval_data": data, "reward": ["length", judge], "max_new_tokens": 3},
        {"name": "b", "data": data, "reward": judge},
        {"name": "game", "environment": f"{tmp_path}/game.py:Game", "eval_data": data, "reward": [], "max_turns": 2},
    ]
    settings = job(data=None, tasks=tasks, steps=1)
    run = Run(1, settings)
    run.assert_matches_the_oracle()
    assert run.output.count("also reward 2\n") == 1

    def evaluate():
        from megarl.startup.eval_job import launch_eval

        launch_eval({"config": run.path / "config.yaml", "out": tmp_path / "eval"})

    def script():
        import megarl

        with megarl.setup(settings | {"out": ""}) as (_, generator):
            chat = [{"role": "user", "content": "1?"}]
            done = generator.generate([megarl.RolloutRequest(messages=chat, task=name) for name in ("a", "game")])
            return [(one.reward is not None, dict(one.info)) for one in done]

    Ranks(1, evaluate).results(300)
    (alone,) = lines(tmp_path / "eval" / "metrics.jsonl")
    for name in ("eval/task/a/reward/mean", "eval/task/game/reward/mean"):
        assert alone[name] == pytest.approx(run.metrics[0][name], abs=1e-4)
    assert Ranks(1, script).results(300) == [[(False, {}), (True, {"moves": 7})]]
