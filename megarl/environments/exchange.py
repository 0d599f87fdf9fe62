"""What passes between the trainer and an episode's process. Nothing here imports torch."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

Message = dict[str, Any]
Schema = dict[str, Any]
Pictures = tuple[tuple[int, bytes], ...]  # each one's place in a text, and its file's content


@dataclass(frozen=True)
class Plan:
    """All that a process needs in order to load the user's code and run it."""

    tools: list[Any] = field(default_factory=list)
    environment: Any = ""
    agent: Any = ""
    timeout: float = 60.0
    max_characters: int = 20_000


class Order(NamedTuple):
    """The name of a method of `Scene`, with its arguments."""

    method: str
    arguments: tuple[Any, ...] = ()


class Failure(NamedTuple):
    """The user's code raised, or took too long."""

    text: str


class Opening(NamedTuple):
    text: str  # to add to the prompt
    has_step: bool
    pictures: Pictures = ()


class Observation(NamedTuple):
    text: str
    reward: float | None = None
    done: bool = False
    failed: bool = False
    timed_out: bool = False
    pictures: Pictures = ()


class Ending(NamedTuple):
    reward: float | None
    environment: bytes = b""  # a pickled copy, for rewards


class ChatRequest(NamedTuple):
    messages: list[Message]
    tools: list[Schema]
    max_tokens: int | None
    stop: list[str]
    variables: dict[str, Any]


class Completion(NamedTuple):
    message: Message
    finish_reason: str
    prompt_tokens: int = 0
    completion_tokens: int = 0
