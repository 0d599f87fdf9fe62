"""Stand-ins for what a tool imports from verl."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from uuid import uuid4

from pydantic import BaseModel, ConfigDict


class _AllowsExtra(BaseModel):
    model_config = ConfigDict(extra="allow")


class OpenAIFunctionPropertySchema(_AllowsExtra):
    type: str | list[str] | None = None
    description: str | None = None
    enum: list[Any] | None = None


class OpenAIFunctionParametersSchema(_AllowsExtra):
    type: str = "object"
    properties: dict[str, OpenAIFunctionPropertySchema] = {}
    required: list[str] = []


class OpenAIFunctionSchema(_AllowsExtra):
    name: str
    description: str = ""
    parameters: OpenAIFunctionParametersSchema = OpenAIFunctionParametersSchema()
    strict: bool = False


class OpenAIFunctionToolSchema(_AllowsExtra):
    type: str = "function"
    function: OpenAIFunctionSchema


class ToolResponse(BaseModel):
    text: str | None = None
    image: list[Any] | None = None
    video: list[Any] | None = None


class BaseTool:
    def __init__(self, config: dict[str, Any], tool_schema: OpenAIFunctionToolSchema | None) -> None:
        self.config = config
        self.tool_schema = tool_schema
        self.tool_schema = tool_schema or self.get_openai_tool_schema()
        if self.tool_schema is None:
            raise ValueError("The tool has no schema. Give it a tool_schema in a YAML file, and that file to --tools.")
        self.name = self.tool_schema.function.name

    def get_openai_tool_schema(self) -> OpenAIFunctionToolSchema | None:
        return self.tool_schema

    async def create(self, instance_id: str | None = None, **kwargs: Any) -> tuple[str, ToolResponse]:
        return instance_id or str(uuid4()), ToolResponse()

    async def execute(self, instance_id: str, parameters: dict[str, Any], **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} defines no execute")

    async def calc_reward(self, instance_id: str, **kwargs: Any) -> float:
        return 0.0

    async def release(self, instance_id: str, **kwargs: Any) -> None:
        pass


def function_tool(name: str | Callable[..., Any] | None = None, *, schema: Any = None) -> Any:
    def mark(function: Any) -> Any:
        function.verl_tool = SimpleNamespace(name=name if isinstance(name, str) else function.__name__, schema=schema)
        return function

    return mark(name) if callable(name) else mark


def rollout_trace_op(function: Any) -> Any:
    return function


_OFFERED: list[Any] = [BaseTool, ToolResponse, function_tool, rollout_trace_op, *_AllowsExtra.__subclasses__()]
NAMES = {offered.__name__: offered for offered in _OFFERED}
