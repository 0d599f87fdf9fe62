"""verl's conventions: `compute_score` functions, tool classes, `@function_tool` and the YAML file of tools."""

import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from megarl.compat.reward_images import image_arguments
from megarl.compat.tool_descriptions import FunctionDescription, describe
from megarl.errors import UsageError
from megarl.reward_types import RewardCall, RewardContext, RewardInfo, RewardInput
from megarl.signatures import Parameters

_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
_BATCH_ARGUMENTS = tuple(f"{name}s" for name in _ARGUMENTS)


class VerlForm:
    """Calls a reward function for each sample, or once a step if it takes `solution_strs`."""

    def __init__(self, name: str, parameters: Parameters, required: list[str]) -> None:
        self.parameters = parameters
        batched = "solution_strs" in parameters.names
        self.names = _BATCH_ARGUMENTS if batched else _ARGUMENTS
        # verl's own scorers get the text by position, whatever their first parameter is called.
        self.by_position = [one for one in parameters.names[:1] if one not in (*_ARGUMENTS, *_BATCH_ARGUMENTS)]
        required = [one for one in required if one not in self.by_position]
        offered = (*self.names, "images")
        if unknown := [one for one in required if one not in offered]:
            raise UsageError(
                f"--reward {name} requires {unknown[0]}, but gets only {', '.join(offered)}. "
                "Give the others with --reward-kwargs."
            )
        needs_answer = bool({"ground_truth", "ground_truths"} & set(required))
        self.info = RewardInfo(name, batched, needs_answer, concurrent=parameters.is_async, follows_text_flags=True)

    def build_call(self, items: list[RewardInput], context: RewardContext) -> RewardCall:
        rows = [(item.source, item.text, item.answer, _extra_info(item)) for item in items]
        arguments: dict[str, Any] = dict(zip(self.names, map(list, zip(*rows, strict=True)), strict=True))
        arguments |= image_arguments(self.parameters, items)
        if not self.info.batched:
            arguments = {name: values[0] for name, values in arguments.items()}
        text = arguments["solution_strs" if self.info.batched else "solution_str"]
        return RewardCall(arguments, positional=(text,) if self.by_position else ())


def _extra_info(item: RewardInput) -> dict[str, Any]:
    given = item.columns.get("extra_info") or {}
    if not item.messages or not isinstance(given, dict):
        return given
    # verl counts the prompt, each reply and each round of observations.
    turns = 2 * sum(message["role"] == "assistant" for message in item.messages)
    return given | {"num_turns": turns, "tool_rewards": item.tool_rewards}


@dataclass
class DecoratedTool:
    """A function under `@function_tool`."""

    function: Any

    @property
    def name(self) -> str:
        return self.function.verl_tool.name

    def schema(self) -> dict[str, Any] | FunctionDescription:
        given = self.function.verl_tool.schema
        return _as_dict(given) if given else describe(self.function, self.name)

    def call(self, arguments: dict[str, Any], row: dict[str, Any], wait: Callable[[Any], Any]) -> tuple[Any, Any]:
        return _read_result(wait(self.function(**arguments)))


@dataclass
class ClassTool:
    """A `BaseTool`. It is created and released around each call, as in verl's own loop."""

    tool: Any

    @property
    def name(self) -> str:
        return self.schema()["function"]["name"]

    def schema(self) -> dict[str, Any]:
        return _as_dict(self.tool.tool_schema)

    def call(self, arguments: dict[str, Any], row: dict[str, Any], wait: Callable[[Any], Any]) -> tuple[Any, Any]:
        by_tool = row.get("tools_kwargs") or (row.get("extra_info") or {}).get("tools_kwargs") or {}
        created = wait(self.tool.create(create_kwargs=(by_tool.get(self.name) or {}).get("create_kwargs") or {}))
        instance = created[0] if isinstance(created, tuple) else created
        try:
            return _read_result(wait(self.tool.execute(instance, arguments)))
        finally:
            wait(self.tool.release(instance))


def is_decorated_tool(function: Any) -> bool:
    return inspect.isroutine(function) and hasattr(function, "verl_tool")


def as_tool(found: Any) -> DecoratedTool | ClassTool | None:
    """Wrap a verl tool function or class. Return None for anything else."""
    if is_decorated_tool(found):
        return DecoratedTool(found)
    if callable(found) and not inspect.isroutine(found) and hasattr(found, "execute"):
        return ClassTool(found(config={}, tool_schema=None))
    return None


@dataclass(frozen=True)
class ListedTool:
    """An entry of a YAML file of tools."""

    module: str
    class_name: str
    folder: Path  # the file's
    config: dict[str, Any]
    schema: Any

    def build(self, import_near: Callable[[str, Path], ModuleType]) -> ClassTool:
        """Build the tool. `import_near` imports a module by its name, from near a folder."""
        kind = getattr(import_near(self.module, self.folder), self.class_name)
        schema = self.schema
        if schema:
            schema = import_module("verl.tools.schemas").OpenAIFunctionToolSchema.model_validate(schema)
        return ClassTool(kind(config=self.config, tool_schema=schema))


def _read_result(result: Any) -> tuple[Any, Any]:
    """Split what a tool returned into the content for the model and the call's reward."""
    response, reward, *_ = (*result, None) if isinstance(result, tuple) else (result, None)
    if getattr(response, "video", None):
        raise ValueError("The model cannot be shown video, only text and images.")
    if images := getattr(response, "image", None):
        parts = [{"type": "image", "image": image} for image in images]
        return [*parts, {"type": "text", "text": getattr(response, "text", None) or ""}], reward
    if isinstance(response, dict):
        return json.dumps(response, ensure_ascii=False), reward
    return getattr(response, "text", response) or "", reward


def _as_dict(schema: Any) -> dict[str, Any]:
    return schema if isinstance(schema, dict) else schema.model_dump(exclude_unset=True, exclude_none=True)
