"""The numbers that an environment logs."""

from contextlib import closing

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from megarl.environments.results import MAX_NAME_CHARACTERS, MAX_NUMBERS, read_info
from megarl.reporting.metrics import MAX_INFO_NAMES, reward_metrics
from tests.rollout.test_environment_contract import Game, Players
from tests.support.samples import scored

CODE = """
class Walk:
    def reset(self, form):
        self.form, self.steps = form, 0
        return "go", {"at_reset": 1}

    def step(self, reply):
        self.steps += 1
        info = {"steps": self.steps} | ({"first": True} if self.steps == 1 else {})
        return {3: ("on", 1, False), 4: ("on", 1, False, info), 5: ("on", 1, False, False, info)}[self.form]
"""


def test_each_name_keeps_its_last_value(tmp_path):
    (tmp_path / "walk.py").write_text(CODE)
    with closing(Players(environment=f"{tmp_path}/walk.py:Walk")) as players:
        infos = [Game(players, form=form).finish().info for form in (3, 4, 5)]
    assert infos == [{}, {"steps": 2, "first": 1}, {"steps": 2, "first": 1}]


def test_only_finite_numbers_are_kept():
    numbers = {"a": np.float32(0.5), "b": np.bool_(True), "c": torch.tensor(3), 4: {"d": {"e": -2}}}
    others = {"f": "1", "g": None, "h": [1], "i": np.ones(1), "j": float("nan"), "k": 10**400, "l": np.str_("1")}
    names = {"": 1, "a\nb": 1, "\x1b[2J": 1, "m" * 101: 1}
    assert read_info(others | names | numbers) == (("a", 0.5), ("b", 1), ("c", 3), ("4/d/e", -2))
    assert read_info(None) == read_info("text") == ()


def test_a_dict_that_holds_itself_is_read_in_part():
    info = {}
    info |= {"a": info, "b": info, "n": 1}
    assert len(read_info(info)) == MAX_NUMBERS


def test_a_step_logs_the_commonest_names():
    metrics = reward_metrics([scored(info={f"said {number}": 1.0, "won": number % 2}) for number in range(300)])
    assert metrics["info/won"] == 0.5 and sum(name.startswith("info/") for name in metrics) == MAX_INFO_NAMES


@given(st.recursive(st.floats() | st.integers() | st.text(), lambda inner: st.dictionaries(st.text(), inner)))
def test_whatever_is_logged_can_be_a_metric(info):
    for name, value in read_info(info):
        assert 0 < len(name.encode()) <= 4 * MAX_NAME_CHARACTERS and type(value) is float
        assert np.isfinite(np.float32(value))
