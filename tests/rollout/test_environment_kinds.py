"""Whether a method `step` is the environment's own or a tool depends on its signature alone."""

import pytest

from megarl.environments.env_classes import has_step, tools_of
from megarl.errors import UsageError


def environment(signature, doc, get_reward):
    names = {}
    exec(f"def step{signature}: ...", names)
    names["step"].__doc__ = doc
    return type("Game", (), {"step": names["step"]} | ({"get_reward": lambda self: 0} if get_reward else {}))()


@pytest.mark.parametrize("doc", [None, "Move.\n\nArgs:\n    move: Where to."])
@pytest.mark.parametrize(
    ("signature", "get_reward", "is_gym_style"),
    [
        ("(self, move)", True, True),
        ("(self, move: str)", False, True),
        ("(self, move: str) -> tuple[str, float, bool]", True, True),
        ("(self, move: str)", True, False),
        ("(self, move: str) -> str", False, False),
        ("(self, move: str) -> 'str'", False, False),
    ],
)
def test_the_docstring_does_not_decide(signature, get_reward, is_gym_style, doc):
    assert has_step(environment(signature, doc, get_reward)) is is_gym_style


def test_a_step_that_is_taken_for_a_tool_is_told_the_fix():
    (tool,) = tools_of(environment("(self, move: str)", None, True))
    with pytest.raises(UsageError, match="-> tuple"):
        tool.schema()
