"""The records that pass between the trainer and a reward's process. Nothing here imports torch."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from megarl.images import MARK, Source, with_marks
from megarl.process_settings import DEFAULT_PROCESS, ProcessSettings


@dataclass
class RewardInput:
    """One sample, with all that a reward of any kind may ask for."""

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
    # For multi-turn episodes. Their `text` is everything after the prompt; the response is the last turn.
    messages: list[dict[str, Any]] | None = None
    num_sampled_tokens: int | None = None
    tool_rewards: list[float] = field(default_factory=list)
    environment: bytes = b""
    images: tuple[Source, ...] = ()  # the prompt's
    observed_images: tuple[Source, ...] = ()  # those that tools or an environment returned
    raw_images: tuple[str, ...] = ()  # each of both, as its tokens read in `raw_prompt` and `raw_response`

    @property
    def response(self) -> str:
        """The last turn's text, without the prompt or special tokens."""
        return self.text if self.plain_response is None else self.plain_response

    @property
    def response_with_tags(self) -> str:
        """The response with its thinking and answer tags, even where the tokenizer calls them special."""
        return self.response if self.tagged_response is None else self.tagged_response

    @property
    def chat(self) -> list[dict[str, Any]]:
        """The prompt as messages of text."""
        return as_chat(self.prompt)

    @property
    def replies(self) -> list[dict[str, Any]]:
        """The conversation after the prompt."""
        return self.messages or [{"role": "assistant", "content": self.text}]

    @property
    def before_response(self) -> list[dict[str, Any]]:
        """The conversation up to the last turn."""
        return self.chat + _as_text(self._earlier_replies)

    @property
    def _earlier_replies(self) -> list[dict[str, Any]]:
        """What lies between the prompt and the last turn, without thinking that is kept apart from a reply's text."""
        return [{key: value for key, value in m.items() if key != "reasoning_content"} for m in self.replies[:-1]]

    @property
    def before_response_with_images(self) -> tuple[list[dict[str, Any]], list[Source]]:
        """The conversation up to the last turn, with {"type": "image"} in each image's place, and the images.

        An image that is not at hand stays a mark. A truncated prompt has lost its first ones.
        """
        prompt = self.chat if isinstance(self.prompt, str) else self.prompt
        lost = _count_images(prompt) - len(self.images)
        sources = [*[None] * lost, *self.images, *self.observed_images]
        left = iter(sources)
        shown: list[Source] = []

        def placed(part: dict[str, Any]) -> dict[str, Any]:
            if "text" in part:
                return part
            if (source := next(left, None)) is None:
                return {"type": "text", "text": MARK}
            shown.append(source)
            return {"type": "image"}

        chat = [
            m | {"content": list(map(placed, m["content"]))} if isinstance(m.get("content"), list) else m
            for m in (*prompt, *self._earlier_replies)
        ]
        return chat, shown

    @property
    def finish_reason(self) -> str:
        return "stop" if self.stopped else "length"


def as_chat(prompt: str | list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the prompt as messages of text, with <image> in place of each image."""
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else _as_text(prompt)


def last_user_message(prompt: str | list[dict[str, Any]]) -> str:
    asked = [message["content"] for message in as_chat(prompt) if message["role"] == "user"]
    return asked[-1] if asked and isinstance(asked[-1], str) else ""


def _count_images(messages: list[dict[str, Any]]) -> int:
    return sum("text" not in part for m in messages if isinstance(m.get("content"), list) for part in m["content"])


def _as_text(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [m | {"content": with_marks(m["content"])} if isinstance(m.get("content"), list) else m for m in messages]


@dataclass(frozen=True)
class RewardContext:
    """The state of the run when a reward is called."""

    step: int = 0  # steps finished so far
    total_steps: int = 0
    epoch: float = 0.0
    max_new_tokens: int = 1
    columns: tuple[str, ...] = ()  # of the whole data set


@dataclass
class Score:
    """One reward's result for one sample."""

    value: float | None = None  # None with no error: the reward does not apply to this sample
    extras: dict[str, float] = field(default_factory=dict)
    error: str = ""
    outage: bool = False  # the error is not this response's doing, so its sample is left out


@dataclass(frozen=True)
class RewardInfo:
    """What a loaded reward needs, and how it is to be scheduled."""

    name: str
    batched: bool = False
    needs_answer: bool = False
    needs_columns: tuple[str, ...] = ()
    needs_ids: bool = False
    needs_environments: bool = False
    concurrent: bool = False  # its calls wait rather than compute, so one process can have many in flight
    input_description: str = ""  # for a reward model, the text that it is given, in words
    follows_text_flags: bool = False  # --reward-text and --reward-special-tokens decide its text
    built_in: str = ""  # which of the built-in rewards it is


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
    swift_args: dict[str, Any] = field(default_factory=dict)  # for the `args` of an ms-swift class
    process: ProcessSettings = DEFAULT_PROCESS
    max_pixels: int = 0  # for a model that reads images


@dataclass(frozen=True)
class RewardCall:
    """The arguments on offer for one call of a reward function. It is passed the keywords that it accepts."""

    keywords: dict[str, Any]
    positional: tuple[Any, ...] = ()
    logged: list[dict[str, Any]] = field(default_factory=list)  # for each sample, what the function logs as it runs


class RewardForm(Protocol):
    """A calling convention for reward functions: one value of --reward-form."""

    info: RewardInfo

    def build_call(self, items: list[RewardInput], context: RewardContext) -> RewardCall: ...


class Reward(Protocol):
    """A loaded --reward of any kind."""

    info: RewardInfo

    def score(self, items: list[RewardInput], context: RewardContext) -> list[Score] | Awaitable[list[Score]]: ...
