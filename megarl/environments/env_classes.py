"""Load --environment, and tell its two kinds apart: those with a Gym-style `step`, and TRL's, with tool methods."""

from collections.abc import Callable
from typing import Any

from megarl.compat import trl_rewards_and_tools
from megarl.environments.tools import Tool, function_tool
from megarl.errors import UsageError
from megarl.workers import user_code


def load_factories(target: Any) -> dict[str | None, Callable[[], Any]]:
    """Return the environment classes, by the name in a row's `environment` column, or under None for every row."""
    found = user_code.load_object(target, "--environment") if isinstance(target, str) else target
    factories = dict(found) if isinstance(found, dict) else {None: found}
    if not factories or not all(map(callable, factories.values())):
        raise UsageError(
            f"--environment {target} must be a class, a function that makes an instance, or a dict of such."
        )
    return factories


def has_step(environment: Any) -> bool:
    """Return whether the environment has a Gym-style `step`."""
    return callable(getattr(environment, "step", None)) and not trl_rewards_and_tools.step_is_a_tool(environment)


def tools_of(environment: Any) -> list[Tool]:
    """Return the tools that the environment's own methods make. One with a Gym-style `step` has none."""
    return (
        []
        if has_step(environment)
        else [function_tool(method) for method in trl_rewards_and_tools.tool_methods(environment)]
    )
