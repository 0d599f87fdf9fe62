"""The messages between the trainer and an episode's process. Nothing here imports torch."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from megarl.process_settings import DEFAULT_PROCESS, ProcessSettings

Message = dict[str, Any]
Schema = dict[str, Any]
Images = tuple[tuple[int, bytes], ...]  # each one's place in a text, and its file's content
Info = tuple[tuple[str, float], ...]  # numbers to log, by name


@dataclass(frozen=True)
class EnvironmentSpec:
    """All that a process needs in order to load the user's code and run it."""

    tools: list[Any] = field(default_factory=list)
    environment: Any = ""
    agent: Any = ""
    agent_command: str | list[str] = ""
    timeout: float = 60.0
    max_characters: int = 20_000
    process: ProcessSettings = DEFAULT_PROCESS
    folder: str = ""  # for the files of --agent-command
    endpoint_host: str = "127.0.0.1"
    secrets: tuple[str, ...] = ()  # in --agent-command, longest first, to be kept out of the log

    @property
    def has_agent(self) -> bool:
        return bool(self.agent or self.agent_command)


class MethodCall(NamedTuple):
    """The name of a method of `EnvironmentRunner`, with its arguments."""

    method: str
    arguments: tuple[Any, ...] = ()


class CallFailure(NamedTuple):
    """The user's code raised, or took too long."""

    text: str


class Seeds(NamedTuple):
    group: int | None  # until `reset` returns, or an agent's first request; None to begin with the sample's
    sample: int


class ObservedMessage(NamedTuple):
    """A chat message from a tool or an environment, for the model to read."""

    header: Message  # all but its content
    text: str
    images: Images = ()


class ResetResult(NamedTuple):
    """What an environment's `reset` adds to the prompt."""

    text: str  # to add to the prompt
    has_step: bool
    images: Images = ()
    messages: tuple[ObservedMessage, ...] = ()  # in place of the text and the images


class Observation(NamedTuple):
    """The result of a tool call or of `step`."""

    text: str
    reward: float | None = None
    done: bool = False
    failed: bool = False
    timed_out: bool = False
    images: Images = ()
    messages: tuple[ObservedMessage, ...] = ()  # likewise
    info: Info = ()  # the numbers in `step`'s info


class EpisodeResult(NamedTuple):
    """What an environment or an agent gives at the end of its episode."""

    reward: float | None
    environment: bytes = b""  # a pickled copy, for rewards
    info: Info = ()  # the other numbers, if it gave a dict
