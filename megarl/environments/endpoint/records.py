"""What the endpoint and the trainer send each other."""

from typing import Any, NamedTuple

Message = dict[str, Any]
Schema = dict[str, Any]


class ToolChoice(NamedTuple):
    """Which calls a reply may or must have."""

    allowed: bool = True
    required: bool = False
    name: str = ""  # of the tool that must be called
    parallel: bool = True


class ChatRequest(NamedTuple):
    """A request to any of the APIs, with its messages and tools as chat templates take them."""

    messages: list[Message]
    images: list[bytes]  # a file's content for each part {"type": "image"} in the messages
    tools: list[Schema]
    tool_choice: ToolChoice
    max_tokens: int | None
    stop: list[str]
    variables: dict[str, Any]  # for the chat template
    wants_logprobs: bool
    warnings: dict[str, str]  # by subject, about what it asked for that has no effect
    size: int  # of all but its images, in bytes


class Refusal(NamedTuple):
    """A request that was answered with an error: by the endpoint, which then tells the trainer, or by the trainer."""

    text: str
    status: int = 400
    parameter: str | None = None


class Completion(NamedTuple):
    message: Message
    is_truncated: bool
    prompt_tokens: int = 0  # with those that were forced
    completion_tokens: int = 0
    stop_text: str | None = None  # the request's that ended it
    logprobs: tuple[tuple[str, float], ...] = ()  # with each sampled token's text, if the request wants them
