"""Load --tools into objects that have a schema and can be called."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from megarl.compat import verl_rewards_and_tools
from megarl.compat.tool_descriptions import FunctionDescription, describe
from megarl.environments import python_tool
from megarl.environments.process_messages import Schema
from megarl.errors import UsageError
from megarl.workers import user_code

Wait = Callable[[Any], Any]  # returns the value of what may be awaitable
Result = tuple[Any, float | None]  # the content for the model, and a verl tool's reward for the call


class Tool(Protocol):
    @property
    def name(self) -> str: ...

    def schema(self) -> Schema | FunctionDescription: ...

    def call(self, arguments: dict[str, Any], row: dict[str, Any], wait: Wait) -> Result: ...


@dataclass
class FunctionTool:
    """A plain or async function."""

    function: Any

    @property
    def name(self) -> str:
        return self.function.__name__

    def schema(self) -> FunctionDescription:
        return describe(self.function, self.name)

    def call(self, arguments: dict[str, Any], row: dict[str, Any], wait: Wait) -> Result:
        return wait(self.function(**arguments)), None


def function_tool(function: Callable[..., Any]) -> Tool:
    return verl_rewards_and_tools.as_tool(function) or FunctionTool(function)


def by_name(tools: list[Tool]) -> dict[str, Tool]:
    names = [tool.name for tool in tools]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UsageError(f"Two tools are called {repeated[0]}. Rename one, or give it only once.")
    return dict(zip(names, tools, strict=True))


def load_tools(target: Any, timeout: float) -> list[Tool]:
    """Return the tools of one value of --tools. `timeout` is --tool-timeout."""
    if target == python_tool.NAME:
        return [python_tool.PythonTool(timeout)]
    if isinstance(target, verl_rewards_and_tools.ListedTool):
        return [target.build(user_code.import_near)]
    if not isinstance(target, str):
        return [_as_tool(target, target)]
    place, name = user_code.split_spec(target)
    found = user_code.load_object(target, "--tools") if name or not place else _tools_in(user_code.load_module(place))
    if not found:
        raise UsageError(f"--tools {target} holds no tool. Name a function, or a list of them, as file.py:name.")
    return [_as_tool(one, target) for one in (found if isinstance(found, list | tuple) else [found])]


def _tools_in(module: Any) -> list[Any]:
    """Return the module's list `tools`, or else its functions under verl's decorator, or else the documented ones."""
    for name in ("tools", "TOOLS"):
        if isinstance(listed := vars(module).get(name), list | tuple):
            return list(listed)
    own = [
        value for value in vars(module).values() if inspect.isfunction(value) and value.__module__ == module.__name__
    ]
    marked = [function for function in own if verl_rewards_and_tools.is_decorated_tool(function)]
    return marked or [function for function in own if function.__doc__ and not function.__name__.startswith("_")]


def _as_tool(found: Any, target: Any) -> Tool:
    if inspect.isroutine(found):
        return function_tool(found)
    if tool := verl_rewards_and_tools.as_tool(found):
        return tool
    raise UsageError(
        f"--tools {target} is neither a function nor a verl tool class. A class with `reset` is an --environment."
    )
