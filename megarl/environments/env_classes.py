"""The two kinds of environment: TRL's, whose methods are tools, and those with a `step`."""

import contextlib
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, get_origin

import cloudpickle

from megarl.environments.tools import FunctionTool, Tool
from megarl.errors import UsageError
from megarl.workers import user_code

_INSTALLED = (sys.prefix, sys.base_prefix)
MAX_COPY_BYTES = 1 << 24  # of one attribute
_NOT_TOOLS = ("reset", "get_reward", "close")


def load_factories(target: Any) -> dict[str | None, Callable[[], Any]]:
    """By the name in a row's `environment` column, or under None for every row."""
    found = user_code.load_object(target, "--environment") if isinstance(target, str) else target
    factories = dict(found) if isinstance(found, dict) else {None: found}
    if not factories or not all(map(callable, factories.values())):
        raise UsageError(
            f"--environment {target} must be a class, a function that makes an instance, or a dict of such."
        )
    return factories


def has_step(environment: Any) -> bool:
    """A method `step` that is declared to return something other than a tuple is one of TRL's tools."""
    if not callable(step := getattr(environment, "step", None)):
        return False
    returned = inspect.signature(step).return_annotation
    if returned is inspect.Signature.empty:
        return not (hasattr(environment, "get_reward") and "Args:" in (step.__doc__ or ""))
    return (get_origin(returned) or returned) not in (
        str,
        int,
        float,
        dict,
        list,
        "str",
        "int",
        "float",
        "dict",
        "list",
    )


def tools_of(environment: Any) -> list[Tool]:
    if has_step(environment):
        return []
    names = [name for name in dir(environment) if not name.startswith("_") and name not in _NOT_TOOLS]
    methods = [name for name in names if inspect.isfunction(inspect.getattr_static(environment, name, None))]
    return [FunctionTool(getattr(environment, name)) for name in methods]


def accepted(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in arguments.items() if takes_any or name in parameters}


def pickled_copy(environment: Any) -> bytes:
    """For a reward in another process. It lacks the attributes that cannot travel, such as connections."""
    kind = type(environment)
    # The user's files, and the neighbours that they import, can be found from this process only.
    bases, folders = {base.__module__ for base in kind.__mro__}, tuple(user_code.ADDED_PATHS)
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") or "" if isinstance(module, ModuleType) else ""
        is_users = name in bases or (file.startswith(folders) and name.partition(".")[0] != "megarl")
        if is_users and file.endswith(".py") and module.__name__ == name and not file.startswith(_INSTALLED):
            cloudpickle.register_pickle_by_value(module)
    state = {}
    for name, value in getattr(environment, "__dict__", {}).items():
        with contextlib.suppress(Exception):
            if len(cloudpickle.dumps(value)) <= MAX_COPY_BYTES:
                state[name] = value
    with contextlib.suppress(Exception):
        copy = object.__new__(kind)
        vars(copy).update(state)
        return cloudpickle.dumps(copy)
    return cloudpickle.dumps(type(kind.__name__, (), state)())  # its class cannot travel
