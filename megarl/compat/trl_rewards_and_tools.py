"""TRL's conventions: batched reward functions, tools described by docstrings, and environments of tool methods."""

import contextlib
import inspect
import pickle
import sys
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any, get_origin

import cloudpickle

from megarl.compat import import_shims
from megarl.compat.reward_images import image_arguments
from megarl.errors import UsageError, first_line
from megarl.reward_types import RewardCall, RewardContext, RewardInfo, RewardInput
from megarl.signatures import Parameters

MAX_COPY_BYTES = 1 << 24  # of one attribute of an environment
_INSTALLED = (sys.prefix, sys.base_prefix)
_ANSWER_NAMES = ("answer", "solution", "ground_truth")
# TRL's and ms-swift's own arguments. Any other parameter names a column.
_NOT_COLUMNS = (
    *("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra"),
    *("messages", "response_token_ids", "finish_reason", "environments", "images", "image"),
    *_ANSWER_NAMES,
)
_NOT_TOOLS = ("reset", "get_reward", "close")
_TOOL_RESULTS = (str, int, float, dict, list)


class TrlForm:
    """Calls a reward function once a step, with a list for each keyword."""

    def __init__(self, name: str, parameters: Parameters, required: list[str]) -> None:
        self.parameters = parameters
        needs_environments = parameters.takes_any or "environments" in parameters.names
        self.info = batch_info(name, parameters, required, needs_environments)

    def build_call(self, items: list[RewardInput], context: RewardContext) -> RewardCall:
        logged: list[dict[str, Any]] = [{} for _ in items]

        def log_extra(name: str, values: Any) -> None:
            for extras, value in zip(logged, values, strict=False):
                extras[name] = value

        arguments = batch_arguments(self.parameters, items, context)
        arguments["prompts"] = [item.prompt for item in items]
        arguments["completions"] = [item.text if isinstance(item.prompt, str) else item.replies for item in items]
        arguments["completion_ids"] = [item.ids for item in items]
        arguments["log_metric"] = lambda name, value: log_extra(name, [value] * len(items))
        arguments["log_extra"] = log_extra
        if self.info.needs_environments and any(item.environment for item in items):
            import_shims.install()
            arguments["environments"] = [pickle.loads(item.environment) for item in items]
        return RewardCall(arguments, logged=logged)


def batch_info(name: str, parameters: Parameters, required: list[str], needs_environments: bool = False) -> RewardInfo:
    """Return what a function in TRL's form needs, or one in ms-swift's, which derives from it."""
    return RewardInfo(
        name,
        batched=True,
        needs_answer=bool(set(required) & set(_ANSWER_NAMES)),
        needs_columns=tuple(column for column in required if column not in _NOT_COLUMNS),
        needs_ids=parameters.takes_any or bool({"completion_ids", "response_token_ids"} & set(parameters.names)),
        needs_environments=needs_environments,
        follows_text_flags=True,
    )


def batch_arguments(parameters: Parameters, items: list[RewardInput], context: RewardContext) -> dict[str, Any]:
    """Return the arguments that TRL and ms-swift share: the answers, each column, the images and `trainer_state`."""
    arguments: dict[str, Any] = {
        name: [item.answer for item in items] for name in _ANSWER_NAMES if name in parameters.names
    }
    arguments |= {name: [item.columns.get(name) for item in items] for name in context.columns if name != "prompt"}
    arguments |= image_arguments(parameters, items)
    arguments["trainer_state"] = SimpleNamespace(
        global_step=context.step, max_steps=context.total_steps, epoch=context.epoch
    )
    return arguments


def tool_schema(function: Callable[..., Any], name: str) -> dict[str, Any]:
    """Build a tool's JSON schema from its type hints and its docstring."""
    from transformers.utils import get_json_schema

    try:
        schema = get_json_schema(function)
    except Exception as error:
        for_step = " An environment's own step(reply) needs the return type `-> tuple`." if name == "step" else ""
        raise UsageError(
            f"The tool {name} cannot be described to the model: {first_line(error)} Give it type hints and a "
            f"docstring with `Args:`, or a name that starts with _ if it is no tool.{for_step}"
        ) from None
    schema["function"]["name"] = name
    return schema


def tool_methods(environment: Any) -> list[Callable[..., Any]]:
    """Return the environment's public methods, other than those that the trainer calls."""
    names = [name for name in dir(environment) if not name.startswith("_") and name not in _NOT_TOOLS]
    methods = [name for name in names if inspect.isfunction(inspect.getattr_static(environment, name, None))]
    return [getattr(environment, name) for name in methods]


def step_is_a_tool(environment: Any) -> bool:
    """Return whether the environment's method `step` is one of its tools, and not a Gym-style step.

    The return type decides. Without one it is a tool if it has the type hints that a tool needs, beside a `get_reward`.
    """
    signature = inspect.signature(environment.step)
    returned = signature.return_annotation
    if returned is signature.empty:
        is_typed = all(p.annotation is not p.empty for p in signature.parameters.values())
        return is_typed and hasattr(environment, "get_reward")
    return any((get_origin(returned) or returned) in (kind, kind.__name__) for kind in _TOOL_RESULTS)


def pickle_environment(environment: Any, user_folders: tuple[str, ...]) -> bytes:
    """Pickle a copy for a reward's argument `environments`, without the attributes that cannot be pickled."""
    kind = type(environment)
    # The user's files, and the neighbours that they import, can be found from this process only.
    bases = {base.__module__ for base in kind.__mro__}
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") or "" if isinstance(module, ModuleType) else ""
        is_users = name in bases or (file.startswith(user_folders) and name.partition(".")[0] != "megarl")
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
    return cloudpickle.dumps(type(kind.__name__, (), state)())  # its class cannot be pickled
