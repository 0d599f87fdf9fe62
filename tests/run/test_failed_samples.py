"""Whole runs in which rewards and environments fail, against a plain replay."""

import statistics

import pytest

from megarl.cli import main
from tests.support import episodes, tiny
from tests.support.runs import Run, lines

GRADERS = """
def grade(solution_str, ground_truth):
    kind = sum(map(ord, solution_str)) % 5
    if ground_truth == "broken" or kind == 0:
        raise KeyError(solution_str)
    return 1 // (kind - 1) * 0 + kind - 2.5

def once_down(completions, trainer_state):
    if trainer_state.global_step == 2:
        raise ConnectionError("the service is down")
    return [0.0] * len(completions)

def fragile(solution_str, ground_truth):
    '''Raises on a capital letter. Its scores are noise, so nothing else steers the policy away from those.'''
    if any(map(str.isupper, solution_str)):
        raise ValueError("cannot parse it")
    return sum(map(ord, solution_str)) % 7 / 6
"""
GAME = """
class Game:
    def reset(self, answer):
        assert answer != 0, "no such level"

    def step(self, reply):
        if len(reply) % 4 == 0:
            raise ValueError("illegal move")
        return "on", len(reply) % 3 - 1.5, False
"""


@pytest.fixture
def graders(tmp_path):
    (tmp_path / "graders.py").write_text(GRADERS)
    return f"{tmp_path}/graders.py"


def test_a_response_that_breaks_its_reward_gets_the_floor_and_is_reported(job, graders, tmp_path):
    held_out = [{"prompt": f"{n}?", "answer": "broken" if n else "fine"} for n in range(10)]
    settings = job(reward=[f"{graders}:grade", f"{graders}:once_down"], steps=3, kl_coef=0.5, kl_in="reward")
    settings |= {"overlong_share": 0.5, "overlong_penalty": 0.75, "max_reward_failures": 0.8, "pass_reward": -9}
    settings |= {"eval_data": str(tiny.write_rows(tmp_path / "test.jsonl", held_out)), "keep_best": "eval/pass@1"}
    run = Run(2, settings | {"steps": 2})
    run.assert_matches_the_oracle()
    for step in (1, 2):
        failed = [row for row in run.rollouts(step) if "error" in row]
        assert failed and run.metrics[step]["reward/failures"] == len(failed)
        assert f"({len(failed)} failed)" in run.output.partition(f"step {step}/2")[2].partition("\n")[0]
        assert all(row["advantage"] <= 0 and row["reward"] <= 0 and row["scores"]["grade"] is None for row in failed)
    assert any(row["advantage"] < -0.3 and row["reward"] < -1 for row in run.rollouts(2) if "error" in row)

    rows, start = lines(run.path / "eval" / "step_000000.jsonl"), run.metrics[0]
    scored = [row["reward"] for row in rows if "error" not in row]
    assert [row["reward"] for row in rows[1:]] == [min([0, *scored])] * 9 and not any(r["passed"] for r in rows[1:])
    assert start["eval/reward/mean"] == pytest.approx(statistics.mean(row["reward"] for row in rows))
    assert start["eval/pass@1"] == len(scored) / 10 and "held-out failed)" in run.output
    assert "The best" not in run.output and run.metrics[2]["eval/too_many_failures"] == 1

    assert main(["report", str(run.path)]) == 0
    saved = "".join(row.get("error", "") for row in run.rollouts(1) + run.rollouts(2))
    for kind in ("KeyError", "ZeroDivisionError"):
        assert run.output.count(f"{kind}:") == 1 and kind in saved
        assert all(kind in (run.path / name).read_text() for name in ("report.html", "logs/rank_0.log"))

    last = Run(1, settings | {"eval_data": None, "keep_best": None}).rollouts(3)  # nothing at all is scored
    assert all((row["reward"], row["advantage"]) == (None, 0) and "is down" in row["error"] for row in last)


@pytest.mark.parametrize("rule", ["lowest", pytest.param(-2.0, marks=pytest.mark.slow)])
def test_a_failed_step_gets_the_steps_floor_and_a_failed_reset_is_left_out(job, tmp_path, rule):
    (tmp_path / "game.py").write_text(GAME)
    settings = job(model=str(episodes.save(tmp_path / "model", [])), environment=f"{tmp_path}/game.py:Game")
    settings |= {"reward": None, "algo": "ppo", "samples_per_prompt": 1, "prompts_per_step": 10, "kl_coef": 0.5}
    settings |= {"max_turns": 3, "max_new_tokens": 60, "gamma": 0.9, "max_reward_failures": 1, "failure_reward": rule}
    run = Run(1, settings)
    run.assert_matches_the_oracle()
    rows = run.rollouts(1) + run.rollouts(2)
    assert [row["reward"] for row in rows if "no such level" in row.get("error", "")] == [None] * 2
    illegal = [row for row in rows if "illegal move" in row.get("error", "")]
    assert any(row["reward"] < 0 and "step_rewards" in row for row in illegal)


@pytest.mark.slow
def test_a_policy_learns_not_to_break_its_grader(job, model, graders):
    settings = {"model": str(model(num_hidden_layers=1)), "reward": f"{graders}:fragile", "max_reward_failures": 1}
    settings |= {"steps": 20, "prompts_per_step": 4, "samples_per_prompt": 16, "max_new_tokens": 4, "lr": 3e-3}
    shares = {}
    for rule in ("lowest", "skip"):
        metrics = Run(1, job(rule, failure_reward=rule, **settings)).metrics
        failed = [row["reward/fragile/failed"] / 64 for row in metrics]
        shares[rule] = statistics.mean(failed[:3]), statistics.mean(failed[-3:])
        print(f"--failure-reward {rule}: the grader raised on {shares[rule][0]:.0%}, then {shares[rule][1]:.0%}")
    assert shares["lowest"][1] < min(shares["lowest"][0], shares["skip"][1]) / 2
