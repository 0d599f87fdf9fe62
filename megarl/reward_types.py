"""What passes between the trainer and a reward's process. Nothing here imports torch."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from megarl.images import Source, with_marks


@dataclass
class RewardInput:
    """One response, as rewards see it."""

    text: str  # after --reward-text and --reward-special-tokens
    ids: list[int] = field(default_factory=list)
    stopped: bool = True
    prompt: str | list[dict[str, Any]] = ""  # before the template
    answer: Any = None
    source: str = ""
    columns: dict[str, Any] = field(default_factory=dict)
    raw_prompt: str = ""  # these two keep the template and every special token
    raw_response: str = ""
    plain_response: str | None = None  # where --reward-text or --reward-special-tokens has changed `text`
    tagged_response: str | None = None  # where the tokenizer strips tags such as <think> as special tokens
    # The rest is for episodes with turns. Their `text` is everything after the prompt; the response is the last turn.
    messages: list[dict[str, Any]] | None = None
    num_sampled_tokens: int | None = None
    tool_rewards: list[float] = field(default_factory=list)
    environment: bytes = b""
    images: tuple[Source, ...] = ()  # the prompt's

    @property
    def response(self) -> str:
        return self.text if self.plain_response is None else self.plain_response

    @property
    def response_with_tags(self) -> str:
        return self.response if self.tagged_response is None else self.tagged_response

    @property
    def chat(self) -> list[dict[str, Any]]:
        """With a mark in place of each image."""
        return [{"role": "user", "content": self.prompt}] if isinstance(self.prompt, str) else _as_text(self.prompt)

    @property
    def replies(self) -> list[dict[str, Any]]:
        """The conversation after the prompt."""
        return self.messages or [{"role": "assistant", "content": self.text}]

    @property
    def before_response(self) -> list[dict[str, Any]]:
        return self.chat + _as_text(self.replies[:-1])

    @property
    def question(self) -> str:
        """The user's last message."""
        asked = [message["content"] for message in self.chat if message["role"] == "user"]
        return asked[-1] if asked and isinstance(asked[-1], str) else ""

    @property
    def answers(self) -> list[Any]:
        return self.answer if isinstance(self.answer, list) else [self.answer]


def _as_text(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [m | {"content": with_marks(m["content"])} if isinstance(m.get("content"), list) else m for m in messages]


@dataclass(frozen=True)
class RewardContext:
    step: int = 0  # steps finished so far
    total_steps: int = 0
    epoch: float = 0.0
    max_new_tokens: int = 1
    columns: tuple[str, ...] = ()  # of the whole data set


@dataclass
class Score:
    value: float | None = None  # None with no error: the reward does not apply to this sample
    extras: dict[str, float] = field(default_factory=dict)
    error: str = ""
    outage: bool = False  # the error is not this response's doing, so its sample is left out


@dataclass(frozen=True)
class RewardInfo:
    name: str
    batched: bool = False
    needs_answer: bool = False
    needs_columns: tuple[str, ...] = ()
    needs_ids: bool = False
    needs_environments: bool = False
    concurrent: bool = False  # its calls wait rather than compute, so one process can have many in flight
    input_description: str = ""  # for a reward model, the text that it is given, in words
    is_custom: bool = False  # so that --reward-text and --reward-special-tokens decide its text


@dataclass(frozen=True)
class RewardSpec:
    """All that a process needs in order to load one reward."""

    name: str
    target: str | Callable[..., Any]
    form: str = "auto"
    timeout: float = 60.0
    kwargs: dict[str, Any] = field(default_factory=dict)
    label: str = ""  # these two are --reward-label and --reward-text full, for a model
    include_prompt: bool = False
    run_arguments: dict[str, Any] = field(default_factory=dict)  # as ms-swift names them, for a class's `args`


class Reward(Protocol):
    description: RewardInfo

    def score(self, items: list[RewardInput], context: RewardContext) -> list[Score] | Awaitable[list[Score]]: ...
