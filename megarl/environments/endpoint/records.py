"""What the endpoint and the trainer send each other."""

from typing import Any, NamedTuple

Message = dict[str, Any]
Schema = dict[str, Any]


class ChatRequest(NamedTuple):
    messages: list[Message]
    tools: list[Schema]
    max_tokens: int | None
    stop: list[str]
    variables: dict[str, Any]
    size: int = 0  # of its body, in bytes


class Refusal(NamedTuple):
    """A request that was answered with an error: by the endpoint, which then tells the trainer, or by the trainer."""

    text: str
    status: int = 400


class Completion(NamedTuple):
    message: Message
    finish_reason: str
    prompt_tokens: int = 0
    completion_tokens: int = 0
