import pytest

from megarl.errors import RunError
from megarl.rewards.monitoring import FailureMonitor

GOOD, BAD = [""] * 4, ["it broke"] * 4


def step(watch, number, *rounds, evaluation=()):
    for errors in rounds:
        watch.record(errors, number - 1, held_out=False)
    watch.end_step()
    watch.record(list(evaluation), number, held_out=True)


def test_the_window_is_three_training_steps():
    watch = FailureMonitor("judge", 0.5)
    step(watch, 1, GOOD, evaluation=BAD)
    step(watch, 2, BAD, BAD, BAD, evaluation=BAD)  # one bad step, however many calls
    step(watch, 3, GOOD, GOOD, GOOD, evaluation=GOOD)  # which good calls do not push out of the window
    with pytest.raises(RunError, match="(?s)judge failed on 67%.*it broke"):
        step(watch, 4, BAD)


def test_a_reward_that_never_worked_stops_the_first_step():
    step(FailureMonitor("judge", 0.5), 1, BAD, GOOD)
    with pytest.raises(RunError, match="100%"):
        step(FailureMonitor("judge", 0.5), 1, BAD)
