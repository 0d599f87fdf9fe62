"""What a failed sample gets, in training and in an evaluation's figures."""

import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megarl.algorithms.failure_rewards import with_floors
from megarl.checkpoint.manifest import Progress
from megarl.config.loading import load_config
from megarl.reporting.errors import by_kind
from megarl.reporting.eval_metrics import eval_metrics
from megarl.rl.advantages import by_group
from megarl.run import best_checkpoint
from megarl.trajectories import FinishReason
from tests.support.samples import scored

NUMBERS = st.integers(-8, 8).map(lambda number: number / 4)


def make(groups, held_out=False):
    """Each entry is a reward, "failed", or "out" for a sample that is left out."""
    samples = []
    for group, entries in enumerate(groups):
        for entry in entries:
            if isinstance(entry, str):
                fields = {
                    "errors": {"tests": "it broke"},
                    "takes_floor": entry == "failed",
                    "scores": {"tests/failed": 1.0},
                }
            else:
                fields = {"reward": entry, "scores": {"tests/failed": 0.0, "tests/mean": entry, "tests/acc": 1.0}}
            samples.append(scored(group, held_out=held_out, **fields))
    return samples


@given(st.integers(1, 4), st.integers(1, 4), st.data())
def test_a_failure_never_ranks_above_a_scored_sample(count, size, data):
    entries = st.lists(NUMBERS | st.sampled_from(["failed", "out"]), min_size=size, max_size=size)
    samples = make([data.draw(entries) for _ in range(count)])
    penalties = [data.draw(NUMBERS) for _ in samples]
    samples = with_floors(with_floors(samples), penalties)  # first as when they are scored, before any penalty
    advantages = by_group(samples, "group_norm", penalties)
    for sample, advantage in zip(samples, advantages, strict=True):
        peers = [n for n, s in enumerate(samples) if not s.errors and (size == 1 or s.key.group == sample.key.group)]
        if sample.takes_floor and peers:
            assert sample.reward == min([0] + [samples[n].reward - penalties[n] for n in peers])
            assert all(advantage <= advantages[n] for n in peers)
        elif sample.errors:
            assert math.isnan(sample.reward) and advantage == 0


def test_every_held_out_response_counts():
    samples = make([[1.0]] + [["failed"]] * 9, held_out=True)
    samples[1] = replace(
        samples[1], finish_reason=FinishReason.FAILED, errors={"agent": "no"}, scores={"tests/failed": 0.0}
    )
    samples = with_floors(samples)
    metrics = eval_metrics(samples, 1, {"": 0.0})
    for name in ("reward/mean", "reward/tests/mean", "reward/tests/acc", "pass@1"):
        assert metrics[f"eval/{name}"] == pytest.approx(0.1)
    assert metrics["eval/reward/failures"] == 9


@pytest.mark.parametrize(
    ("groups", "mean"), [([[-1.0, "failed"], [-3.0, -3.0], ["failed", "failed"]], -14 / 6), ([["failed"] * 2], 0)]
)
def test_a_held_out_group_that_all_failed_gains_nothing(groups, mean):
    samples = with_floors(make(groups, held_out=True))
    metrics = eval_metrics(samples, 2, {"": 1.0})
    assert metrics["eval/reward/mean"] == pytest.approx(mean) == metrics["eval/reward/tests/mean"]


def test_an_evaluation_with_too_many_failures_is_never_the_best():
    progress = Progress()
    for progress.step, (value, too_many) in enumerate([(0.5, 1), (0.2, 0), (0.9, 1)], 1):
        best_checkpoint.note(
            "eval/reward/mean", {"eval/reward/mean": value, "eval/too_many_failures": too_many}, progress
        )
    assert progress.best["step"] == 2


def test_errors_are_sorted_into_kinds():
    def raised(line, last):
        return f'Traceback (most recent call last):\n  File "a.py", line {line}, in step\n    go()\n    ^^^^\n{last}'

    errors = [raised(3, f"ValueError: bad move {word}") for word in "abcdefg"]
    errors += [raised(3, f"KeyError: '{word}'") for word in "ab"] + [raised(9, "KeyError: 'a'")]
    errors += [raised(5, "OSError: disk full"), raised(5, "OSError: no route"), "it gave no answer in 2 s"]
    assert [len(alike) for alike in by_kind(errors).values()] == [7, 2, 1, 1, 1, 1]


def test_the_flag():
    values = [load_config({"failure_reward": given})[0].failure_reward for given in (None, "skip", "-1", 0)]
    assert values == ["lowest", "skip", -1, 0]
    for wrong in ("worst", "nan", "1e39", [1]):
        assert "should be lowest, skip or a finite number" in load_config({"failure_reward": wrong})[1][0]
