"""TRL's conventions: batched reward functions, and environments of tool methods."""

import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, get_origin

from megarl.compat.environment_copies import unpickle_environment
from megarl.compat.reward_images import image_arguments
from megarl.reward_types import RewardCall, RewardContext, RewardInfo, RewardInput
from megarl.signatures import Parameters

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
            arguments["environments"] = [unpickle_environment(item.environment) for item in items]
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
    arguments |= {name: [_cell(item, name) for item in items] for name in context.columns if name != "prompt"}
    arguments |= image_arguments(parameters, items)
    arguments["trainer_state"] = SimpleNamespace(
        global_step=context.step, max_steps=context.total_steps, epoch=context.epoch
    )
    return arguments


def _cell(item: RewardInput, column: str) -> Any:
    """Return a column's value. A missing answer is None, also where a table has it as an empty text or as NaN."""
    value = item.columns.get(column)
    return None if column in _ANSWER_NAMES and (value == "" or value != value) else value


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
