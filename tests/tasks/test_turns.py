"""The arithmetic of the mix: turns, carried groups and retired rows."""

from collections import Counter
from dataclasses import asdict
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megarl.algorithms.failure_rewards import with_floors
from megarl.checkpoint.manifest import Progress
from megarl.data.prompt_order import Epochs
from megarl.data.task_mix import TaskMix
from megarl.rl.pending_groups import PendingGroup, choose, open_turns
from megarl.rl.retirement import is_solved
from tests.support.samples import scored

WEIGHTS = st.lists(st.sampled_from([0.1, 0.5, 1, 1, 2, 3, 7]), min_size=1, max_size=4)


def mix_of(weights, per_step=4, progress=None, rows=(0, 2, 3, 9)):
    rows = np.array(rows)  # the others were overlong
    prompts = SimpleNamespace(rows=rows, drawn_rows=rows, all_rows=11, order=Epochs(range(len(rows)), True))
    names = {f"t{number}": weight for number, weight in enumerate(weights)}
    return TaskMix(dict.fromkeys(names, prompts), names, progress or Progress(), 0, per_step)


@given(WEIGHTS, st.integers(1, 9))
def test_no_task_is_ever_a_group_or_more_ahead_of_its_weight(weights, per_step):
    mix, trained = mix_of(weights, per_step), Counter()
    for _ in range(20):
        trained.update(turns := mix.upcoming(per_step))
        mix.use_turns(turns)
        for number, weight in enumerate(weights):
            share = Fraction(str(weight)) / sum(Fraction(str(one)) for one in weights)
            assert -2 < trained[f"t{number}"] - share * trained.total() < 1


@given(WEIGHTS, st.integers(1, 4), st.integers(0, 3), st.integers(1, 20), st.randoms())
def test_no_group_is_late_or_dropped_and_each_step_has_its_turns(weights, count, staleness, dry_at, random):
    mix, groups, begun = mix_of(weights, count), [], 0
    for step in range(1, 12):
        if step == dry_at and len(weights) > 1:
            mix.retire("t0", [0, 2, 3, 9])
        turns = mix.upcoming((staleness + 1) * count)
        while True:
            may_start = len(groups) < len(turns)
            has_enough = not may_start or not open_turns(turns[:count], (group.task for group in groups))
            if has_enough and (chosen := choose(groups, turns, count, step)) is not None:
                break
            running = [group for group in groups if not group.is_finished]
            if may_start and (random.random() < 0.7 or not running):
                task = open_turns(turns, (group.task for group in groups))[0]
                groups.append(PendingGroup(begun, step + staleness, [SimpleNamespace(result=None)], task))
                begun += 1
            else:
                random.choice(running[-2:]).submissions[0].result = "a header"
        groups = [group for group in groups if group not in chosen]
        assert len(chosen) == count and all(group.is_finished for group in chosen)
        assert all(group.due > step for group in groups)
        assert step >= dry_at or Counter(group.task for group in chosen) == Counter(turns[:count])
        mix.use_turns(group.task for group in chosen)


def test_a_task_that_begins_to_tie_always_stops_taking_the_others_turns():
    mix = mix_of([1, 1])
    mix.note_ties([("t0", False), ("t1", False)])
    for _ in range(4):
        mix.use_turns(["t1"] * 4)
    assert set(mix.upcoming(4)) == {"t0"}
    for _ in range(7):
        mix.note_ties([("t0", True)] * 8)
    assert set(mix.upcoming(4)) == {"t1"}


def test_retired_rows_are_passed_over_also_after_a_resume():
    mix = mix_of([1, 3])
    mix.retire("t1", [9, 2])
    again = mix_of([1, 3], progress=Progress.from_stored(asdict(mix.progress)))
    stream = again.streams["t1"]
    rows = [stream.prompts.rows[stream.prompts.order.at(stream.draw(), 0)] for _ in range(6)]
    assert Counter(rows) == {0: 3, 3: 3}
    again.retire("t1", [0, 3])
    assert set(again.upcoming(5)) == {"t0"} and not again.progress.is_dry
    again.retire("t0", [0, 2, 3, 9])
    assert again.progress.is_dry


@pytest.mark.parametrize(
    ("group", "solved"),
    [
        ([{"reward": 0.7}] * 3, True),  # whose mean rounds below 0.7
        ([{"reward": 1.0}, {"reward": 0.3}], False),
        ([{"reward": 1.0}], False),
        ([{"reward": 1.0}, {"reward": 1.0}, {}], False),
        ([{"reward": 1.0}, {"reward": 1.0, "errors": {"math": "slow"}}], False),
    ],
)
def test_which_groups_retire_a_prompt(group, solved):
    assert is_solved([scored(**fields) for fields in group], 0.7) == solved


def test_a_lone_failed_sample_takes_its_own_tasks_floor():
    failed = {"errors": {"r": "broke"}, "takes_floor": True}
    samples = [scored(0, task="a", reward=-9.0), scored(1, task="b", reward=-1.0), scored(2, task="b", **failed)]
    assert [one.reward for one in with_floors([*samples, scored(3, task="c", **failed)])] == [-9, -1, -1, -9]
