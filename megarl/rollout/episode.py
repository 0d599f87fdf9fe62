"""The tokens of one episode as they grow, within its limits.

An episode is played by a generator. It yields a `Turn` and is sent what was drawn, or yields a future of its process
and is sent the result. The driver runs many of them at once.
"""

from collections.abc import Generator
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from megarl.checkpoint.checksums import checksum
from megarl.config.episodes import EpisodeSettings
from megarl.data.chat_template import Schema
from megarl.data.end_of_turn import after_closing, closing_text
from megarl.data.messages import Message
from megarl.data.multi_turn_tokenizer import MultiTurnTokenizer
from megarl.environments.exchange import Failure, Seeds
from megarl.environments.host import Host, Process
from megarl.images import ImageInput
from megarl.samples import Prompt, Sample, Status, Tokens, Transcript
from megarl.workers.worker import CallError

MALFORMED, UNKNOWN = "malformed", "unknown"  # in place of a tool's name, so that the model cannot name metrics
PIECE_CHARACTERS = 1 << 16  # a longer text is measured piece by piece before it is tokenized whole


class Turn(NamedTuple):
    prompt_ids: list[int]
    seed: int
    max_tokens: int
    stop: list[str]
    routes_from: int | None = None  # the first position whose experts are wanted
    images: tuple[ImageInput, ...] = ()


class Drawn(NamedTuple):
    tokens: Tokens
    status: Status
    routes: torch.Tensor | None = None


type Play[T] = Generator[Turn | Future[Any], Any, T]


@dataclass(frozen=True)
class Rules:
    """What all episodes of a run share."""

    settings: EpisodeSettings
    dialogue: MultiTurnTokenizer
    seed: int
    max_prompt_tokens: int
    max_new_tokens: int
    copies_environments: bool = False  # for a reward that asks for them
    host: Host | None = None  # on an engine's first rank, if there is code to run
    replays_routing: bool = False  # without it, the experts are kept for one sample of each group, to compare

    @cached_property
    def closing(self) -> str:
        return closing_text(self.dialogue.template)

    def is_far_over(self, text: str, tokens: int) -> bool:
        """Whether a text has over twice so many tokens. The work is bounded by `tokens`, however long the text is."""
        counted = 0
        for start in range(0, len(text), PIECE_CHARACTERS) if len(text) > PIECE_CHARACTERS else ():
            piece = text[start : start + PIECE_CHARACTERS]
            counted += len(self.dialogue.tokenizer.encode(piece, add_special_tokens=False, verbose=False))
            if counted > 2 * tokens:
                return True
        return False


@dataclass
class Row:
    """One sequence."""

    prompt: Prompt
    ids: list[int]  # the prompt's too
    parts: list[Tokens] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    routes: list[torch.Tensor] = field(default_factory=list)  # each position's, from the first pass over it
    images: tuple[ImageInput, ...] = ()
    last_reply: str = ""  # kept only where the template has a closing text


class Episode:
    def __init__(self, sample: Sample, rules: Rules) -> None:
        self.sample, self.rules, self.transcript = sample, rules, Transcript()
        self.rows: list[Row] = []
        self.turns, self.tokens_left, self.status = 0, rules.max_new_tokens, Status.STOPPED
        self.has_stepped = False

    def process(self) -> Process:
        assert self.rules.host
        prompt = self.sample.prompt
        row = prompt.columns | {"prompt": prompt.columns.get("prompt") or prompt.content}
        key, seed = self.sample.key, self.rules.seed
        group = key.group_seed(seed) if self.sample.starts_with_group else None
        return Process(self.rules.host, row, Seeds(group, key.seed(seed, turn=-1)))

    @property
    def is_out_of_turns(self) -> bool:
        return 0 < self.rules.settings.max_turns <= self.turns

    def room(self, length: int) -> int:
        """How many tokens may still follow a sequence of this length."""
        return min(self.tokens_left, self.rules.max_prompt_tokens + self.rules.max_new_tokens - length)

    def begin_row(self, prompt: Prompt) -> Row:
        if not self.rows and len(prompt.ids) > self.rules.max_prompt_tokens:
            raise CallError(
                f"its prompt has {len(prompt.ids)} tokens, above --max-prompt-tokens {self.rules.max_prompt_tokens}"
            )
        self.rows.append(Row(prompt, prompt.ids, images=prompt.images))
        return self.rows[-1]

    def draw(self, row: Row, limit: int | None = None, stop: tuple[str, ...] = ()) -> Play[Drawn]:
        room, seed = self.room(len(row.ids)), self.sample.key.seed(self.rules.seed, self.turns)
        known = sum(map(len, row.routes)) if self.rules.replays_routing or self.sample.key.number == 0 else None
        closing = "" if isinstance(row.prompt.content, str) else self.rules.closing  # plain text has no template
        stops = [*self.rules.settings.stop, *stop, *filter(None, [closing])]
        drawn: Drawn = yield Turn(row.ids, seed, min(room, limit or room), stops, known, row.images)
        if known is not None and drawn.routes is not None:
            row.routes.append(drawn.routes[: len(row.ids) + len(drawn.tokens) - 1 - known])
        self.transcript.last_turn = drawn.tokens.ids.tolist()
        self._extend(row, drawn.tokens, self.transcript.last_turn)
        row.last_reply = self.rules.dialogue.text_of(self.transcript.last_turn) if closing else ""
        self.sample.closing = closing if closing in row.last_reply else ""
        self.turns += 1
        self.status = drawn.status
        return drawn

    def reply(self) -> str:
        """The last turn's text, without the token or the template's text that ended it."""
        text, closing = self.rules.dialogue.text_of(self.transcript.last_turn), self.sample.closing
        return text.partition(closing)[0].rstrip() if closing else text

    def between(self, row: Row, messages: list[Message], variables: dict[str, Any]) -> list[int] | None:
        """The tokens from a row's last turn to its next. None if they are far from fitting, which ends the episode."""
        dialogue, room = self.rules.dialogue, self.room(len(row.ids))
        text = "".join(str(value) for message in messages for value in message.values())
        if len(messages) > room or self.rules.is_far_over(text, room):
            self.status = Status.TRUNCATED
            return None
        ids = dialogue.between(row.ids[-1], messages, row.prompt.columns, **variables)
        return after_closing(ids, self.rules.closing, row.last_reply, dialogue.tokenizer)

    def show(self, row: Row, ids: list[int], messages: list[Message], images: tuple[ImageInput, ...] = ()) -> bool:
        """Returns whether they fit, with room to reply. If not, they are dropped and the episode is over."""
        if len(ids) >= self.room(len(row.ids)):
            self.status = Status.TRUNCATED
            return False
        row.images += tuple(image.moved(len(row.ids)) for image in images)
        self._extend(row, Tokens.given(ids, int(row.parts[-1].versions[-1])), ids)
        self.note(row, messages)
        return True

    def note(self, row: Row, messages: list[Message]) -> None:
        row.messages += messages
        self.transcript.messages += messages

    def count(self, name: str, tools: list[Schema], failed: bool) -> None:
        if not name:
            name = MALFORMED
        elif not any(tool.get("function", tool).get("name") == name for tool in tools):
            name, failed = UNKNOWN, True
        calls, failures = self.sample.calls.get(name, (0, 0))
        self.sample.calls[name] = (calls + 1, failures + failed)

    def earn(self, reward: float | None) -> None:
        if reward is not None:
            self.transcript.reward = (self.transcript.reward or 0.0) + reward

    def fail(self, reason: str) -> None:
        self.transcript.error = self.transcript.error or reason

    def finish(self) -> None:
        """Writes it all into the sample."""
        sample, has_turns = self.sample, self.rules.settings.has_episodes
        rows = self.rows or [Row(sample.prompt, [])]
        sample.later_rows = [Sample(sample.key, row.prompt, sample.owner) for row in rows[1:]]
        for target, row in zip(sample.rows, rows, strict=True):
            target.prompt, target.messages = row.prompt, row.messages if has_turns else None
            target.finish(Tokens.joined(row.parts), Status.FAILED if self.transcript.error else self.status)
            target.images, target.image_keys = row.images, tuple(image.key for image in row.prompt.images)
            if row.routes:
                routes = torch.cat(row.routes)
                target.routes = F.pad(routes, (0, 0, 0, 0, 0, len(row.ids) - 1 - len(routes)), value=-1)
                of_prompt = routes[: len(row.prompt.ids)].sort().values.contiguous()
                target.prompt_routing = checksum(of_prompt.numpy().tobytes()) if self.rules.replays_routing else ""
        sample.turns, sample.transcript = self.turns, self.transcript if has_turns else None

    def with_prompt(self, ids: list[int], content: Any) -> Prompt:
        return replace(self.sample.prompt, ids=ids, content=content)

    def _extend(self, row: Row, tokens: Tokens, ids: list[int]) -> None:
        row.parts.append(tokens)
        row.ids = row.ids + ids  # a new list, since the first is the prompt's own
        self.tokens_left -= len(ids)


def answer(future: Future[Any]) -> Play[Any]:
    """What the episode's process says. Raises `CallError` if the user's code failed."""
    result = yield future
    if isinstance(result, Failure):
        raise CallError(result.text)
    return result
