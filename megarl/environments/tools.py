"""From --tools to things that can be called: TRL's functions, and verl's classes and functions."""

import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol

import yaml

from megarl.environments.protocol import Schema
from megarl.errors import UsageError, first_line
from megarl.text import read_text
from megarl.workers import user_code

MAX_YAML_BYTES = 1 << 20

Wait = Callable[[Any], Any]  # gives the value of what may be awaitable
Result = tuple[Any, float | None]  # what the model is shown, and verl's reward for the call


class Tool(Protocol):
    @property
    def name(self) -> str: ...

    def schema(self) -> Schema: ...

    def call(self, arguments: dict[str, Any], row: dict[str, Any], wait: Wait) -> Result: ...


@dataclass
class FunctionTool:
    function: Any

    @property
    def name(self) -> str:
        return self.function.verl_tool[0] if self.is_verls else self.function.__name__

    @property
    def is_verls(self) -> bool:
        return hasattr(self.function, "verl_tool")

    def schema(self) -> Schema:
        from transformers.utils import get_json_schema

        if self.is_verls and (given := self.function.verl_tool[1]):
            return _plain(given)
        try:
            schema = get_json_schema(self.function)
        except Exception as error:
            raise UsageError(
                f"The tool {self.name} cannot be described to the model: {first_line(error)} Give it type hints and a "
                "docstring with `Args:`, or a name that starts with _ if it is no tool."
            ) from None
        schema["function"]["name"] = self.name
        return schema

    def call(self, arguments: dict[str, Any], row: dict[str, Any], wait: Wait) -> Result:
        result = wait(self.function(**arguments))
        return _verl_result(result) if self.is_verls else (result, None)


@dataclass
class VerlTool:
    """Created and released around each call, as verl's own loop does."""

    tool: Any

    @property
    def name(self) -> str:
        return self.schema()["function"]["name"]

    def schema(self) -> Schema:
        return _plain(self.tool.tool_schema)

    def call(self, arguments: dict[str, Any], row: dict[str, Any], wait: Wait) -> Result:
        by_tool = row.get("tools_kwargs") or (row.get("extra_info") or {}).get("tools_kwargs") or {}
        created = wait(self.tool.create(create_kwargs=(by_tool.get(self.name) or {}).get("create_kwargs") or {}))
        instance = created[0] if isinstance(created, tuple) else created
        try:
            return _verl_result(wait(self.tool.execute(instance, arguments)))
        finally:
            wait(self.tool.release(instance))


def _verl_result(result: Any) -> Result:
    shown, reward, *_ = (*result, None) if isinstance(result, tuple) else (result, None)
    if getattr(shown, "video", None):
        raise ValueError("The model cannot be shown video, only text and images.")
    if images := getattr(shown, "image", None):
        parts = [{"type": "image", "image": image} for image in images]
        return [*parts, {"type": "text", "text": getattr(shown, "text", None) or ""}], reward
    if isinstance(shown, dict):
        return json.dumps(shown, ensure_ascii=False), reward
    return getattr(shown, "text", shown) or "", reward


def _plain(schema: Any) -> Schema:
    return schema if isinstance(schema, dict) else schema.model_dump(exclude_unset=True, exclude_none=True)


def by_name(tools: list[Tool]) -> dict[str, Tool]:
    names = [tool.name for tool in tools]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UsageError(f"Two tools are called {repeated[0]}. Rename one, or give it only once.")
    return dict(zip(names, tools, strict=True))


def load_tools(target: Any) -> list[Tool]:
    if not isinstance(target, str):
        return [_tool(target, target)]
    if target.endswith((".yaml", ".yml")):
        return _from_yaml(Path(target).expanduser())
    place, name = user_code.split_spec(target)
    found = user_code.load_object(target, "--tools") if name or not place else _all_in(user_code.load_module(place))
    if not found:
        raise UsageError(f"--tools {target} holds no tool. Name a function, or a list of them, as file.py:name.")
    return [_tool(one, target) for one in (found if isinstance(found, list | tuple) else [found])]


def _all_in(module: Any) -> list[Any]:
    """Its list `tools`, or else what verl's decorator marks, or else the public functions that have a docstring."""
    for name in ("tools", "TOOLS"):
        if isinstance(listed := vars(module).get(name), list | tuple):
            return list(listed)
    own = [
        value for value in vars(module).values() if inspect.isfunction(value) and value.__module__ == module.__name__
    ]
    marked = [function for function in own if hasattr(function, "verl_tool")]
    return marked or [function for function in own if function.__doc__ and not function.__name__.startswith("_")]


def _tool(found: Any, target: Any) -> Tool:
    if callable(found) and not inspect.isroutine(found) and hasattr(found, "execute"):
        return VerlTool(found(config={}, tool_schema=None))
    if not inspect.isroutine(found):
        raise UsageError(
            f"--tools {target} is neither a function nor a verl tool class. A class with `reset` is an --environment."
        )
    return FunctionTool(found)


def _from_yaml(path: Path) -> list[Tool]:
    try:
        entries = yaml.safe_load(read_text(path, "--tools", MAX_YAML_BYTES))["tools"]
        names = [entry["class_name"].rpartition(".") for entry in entries]
    except (yaml.YAMLError, RecursionError, AttributeError, LookupError, TypeError) as error:
        raise UsageError(
            f"--tools {path} must hold a list `tools`, each with a class_name, as verl's do ({first_line(error)})."
        ) from None
    tools: list[Tool] = []
    for entry, (module, _, name) in zip(entries, names, strict=True):
        config = entry.get("config") or {}
        if config.get("type", "native") != "native":
            raise UsageError(f"--tools {path}: {name} has the type {config['type']}. Wrap it in a native tool.")
        kind = getattr(user_code.import_near(module, path.resolve().parent), name)
        schema = entry.get("tool_schema")
        if schema:
            schema = import_module("verl.tools.schemas").OpenAIFunctionToolSchema.model_validate(schema)
        tools.append(VerlTool(kind(config=config, tool_schema=schema)))
    return tools
