"""The tokens of one episode as they grow, within its limits.

An episode's steps are a Python generator. It yields a `TurnRequest` and is sent what was sampled, or yields a future of
its process and is sent the result. The driver runs many of them at once.
"""

from collections.abc import Generator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from megarl.config.episodes import EpisodeSettings
from megarl.data.chat_template import Schema
from megarl.data.end_of_turn import after_closing, closing_text
from megarl.data.messages import Message
from megarl.data.multi_turn_tokenizer import MultiTurnTokenizer
from megarl.environments.process_messages import CallFailure, Seeds
from megarl.environments.process_pool import EnvironmentPool, EnvironmentProcess
from megarl.images import ImageInput
from megarl.trajectories import FinishReason, Prompt, RolloutRequest, Tokens, TokenSequence, Trajectory
from megarl.workers.worker import CallError

MALFORMED, UNKNOWN = "malformed", "unknown"  # in place of a tool's name, so that the model cannot name metrics
PIECE_CHARACTERS = 1 << 16  # a longer text is measured piece by piece before it is tokenized whole


class TurnRequest(NamedTuple):
    prompt_ids: list[int]
    seed: int
    max_tokens: int
    stop: list[str]
    routes_from: int | None = None  # the first position whose experts are wanted
    images: tuple[ImageInput, ...] = ()


class SampledTurn(NamedTuple):
    tokens: Tokens
    finish_reason: FinishReason
    routes: np.ndarray | None = None


type EpisodeSteps[T] = Generator[TurnRequest | Future[Any], Any, T]


@dataclass(frozen=True)
class EpisodeConfig:
    """What all episodes of a task share."""

    settings: EpisodeSettings
    chat_tokenizer: MultiTurnTokenizer
    max_prompt_tokens: int
    max_new_tokens: int
    copies_environments: bool = False  # for a reward that asks for them
    environments: EnvironmentPool | None = None  # on an engine's first rank, if there is code to run
    replays_routing: bool = False  # without it, the experts are kept for one sample of each group, to compare
    max_teacher_prompt_tokens: int = 0
    warned_of: set[str] = field(default_factory=set)  # the subjects of the warnings that an agent's requests have got

    @cached_property
    def closing(self) -> str:
        return closing_text(self.chat_tokenizer.template)

    def is_far_over(self, text: str, tokens: int) -> bool:
        """Whether a text has over twice so many tokens. The work is bounded by `tokens`, however long the text is."""
        counted = 0
        for start in range(0, len(text), PIECE_CHARACTERS) if len(text) > PIECE_CHARACTERS else ():
            piece = text[start : start + PIECE_CHARACTERS]
            counted += len(self.chat_tokenizer.tokenizer.encode(piece, add_special_tokens=False, verbose=False))
            if counted > 2 * tokens:
                return True
        return False


@dataclass
class SequenceBuilder:
    prompt: Prompt
    ids: list[int]  # the prompt's too
    parts: list[Tokens] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    routes: list[np.ndarray] = field(default_factory=list)  # each position's, from the first pass over it
    images: tuple[ImageInput, ...] = ()
    last_reply: str = ""  # kept only where the template has a closing text

    def reward_last_token(self, reward: float) -> None:
        rewards = self.parts[-1].rewards.copy()
        rewards[-1] = reward
        self.parts[-1] = replace(self.parts[-1], rewards=rewards)

    def build(self, with_messages: bool) -> TokenSequence:
        routes = None
        if self.routes:
            routes = np.concatenate(self.routes)
            routes = np.pad(routes, ((0, len(self.ids) - 1 - len(routes)), (0, 0), (0, 0)), constant_values=-1)
        messages = self.messages if with_messages else None
        return TokenSequence(self.prompt, Tokens.concatenate(self.parts), messages, self.images, routes)


class Episode:
    def __init__(self, request: RolloutRequest, config: EpisodeConfig) -> None:
        self.request = request
        self.config = config
        self.sequences: list[SequenceBuilder] = []
        self.turns = 0
        self.max_new_tokens = request.max_new_tokens or config.max_new_tokens  # for each sequence
        self.new_tokens = 0  # after the prompts of all its sequences
        self.finish_reason = FinishReason.STOPPED
        self.has_stepped = False
        # These become the trajectory's fields of the same names.
        self.messages: list[Message] = []
        self.last_turn_ids: list[int] = []
        self.closing_text = ""
        self.reward: float | None = None
        self.error = ""
        self.cut_off = ""
        self.tool_calls: dict[str, tuple[int, int]] = {}
        self.tool_rewards: list[float] = []
        self.environment = b""
        self.info: dict[str, float] = {}

    def process(self, **columns: Any) -> EnvironmentProcess:
        """Returns the handle on a process for the user's code, which gets the row with these further columns."""
        assert self.config.environments
        prompt = self.request.prompt
        row = prompt.columns | {"prompt": prompt.columns.get("prompt") or prompt.content} | columns
        return EnvironmentProcess(
            self.config.environments, row, Seeds(self.request.environment_seed, self._seed(turn=-1))
        )

    @property
    def is_out_of_turns(self) -> bool:
        return 0 < self.config.settings.max_turns <= self.turns

    @property
    def tokens_left(self) -> int:
        """Of one sequence's budget, which is what progress is counted in."""
        return max(0, self.max_new_tokens - self.new_tokens)

    def room(self, sequence: SequenceBuilder) -> int:
        """Returns how many tokens may still follow: within its budget, the episode's and the engine's context."""
        return min(
            self.max_new_tokens - sum(map(len, sequence.parts)),
            self.config.settings.episode_tokens(self.max_new_tokens) - self.new_tokens,
            self.config.max_prompt_tokens + self.config.max_new_tokens - len(sequence.ids),
        )

    def begin_sequence(self, prompt: Prompt) -> SequenceBuilder:
        if not self.sequences and len(prompt.ids) > self.config.max_prompt_tokens:
            raise CallError(
                f"its prompt has {len(prompt.ids)} tokens, above --max-prompt-tokens {self.config.max_prompt_tokens}"
            )
        if prompt.teacher and len(prompt.teacher.ids) > (limit := self.config.max_teacher_prompt_tokens):
            raise CallError(
                f"its teacher's prompt has {len(prompt.teacher.ids)} tokens, above --max-teacher-prompt-tokens {limit}"
            )
        self.sequences.append(SequenceBuilder(prompt, prompt.ids, images=prompt.images))
        return self.sequences[-1]

    def sample_turn(
        self,
        sequence: SequenceBuilder,
        limit: int | None = None,
        stop: tuple[str, ...] = (),
        forced: Sequence[int] = (),
    ) -> EpisodeSteps[SampledTurn]:
        """Samples at most `limit` tokens after the `forced` ones, which begin the turn and have no loss."""
        room = self.room(sequence) - len(forced)
        keeps_routes = self.config.replays_routing or self.request.key.number == 0
        known = sum(map(len, sequence.routes)) if keeps_routes else None
        closing = "" if isinstance(sequence.prompt.content, str) else self.config.closing  # plain text has no template
        stops = [*self.config.settings.stop, *stop, *filter(None, [closing])]
        ids = [*sequence.ids, *forced] if forced else sequence.ids
        request = TurnRequest(ids, self._seed(self.turns), min(room, limit or room), stops, known, sequence.images)
        turn: SampledTurn = yield request
        if forced:
            self._extend(sequence, Tokens.observed(forced, int(turn.tokens.versions[0])))
        if known is not None and turn.routes is not None:
            sequence.routes.append(turn.routes[: len(sequence.ids) + len(turn.tokens) - 1 - known])
        self.last_turn_ids = [*forced, *turn.tokens.ids.tolist()]
        self._extend(sequence, turn.tokens)
        sequence.last_reply = self.config.chat_tokenizer.text_of(self.last_turn_ids) if closing else ""
        self.closing_text = closing if closing in sequence.last_reply else ""
        self.turns += 1
        self.finish_reason = turn.finish_reason
        return turn

    def reply(self) -> str:
        """Returns the last turn's text, without the token or the template's text that ended it."""
        text = self.config.chat_tokenizer.text_of(self.last_turn_ids)
        return text.partition(self.closing_text)[0].rstrip() if self.closing_text else text

    def between(
        self, sequence: SequenceBuilder, messages: list[Message], variables: dict[str, Any]
    ) -> list[int] | None:
        """Returns the tokens up to the next turn, or None if they are far from fitting."""
        chat_tokenizer = self.config.chat_tokenizer
        room = self.room(sequence)
        text = "".join(str(value) for message in messages for value in message.values())
        if len(messages) > room or self.config.is_far_over(text, room):
            self.finish_reason = FinishReason.TRUNCATED
            return None
        ids = chat_tokenizer.between(sequence.ids[-1], messages, sequence.prompt.columns, **variables)
        return after_closing(ids, self.config.closing, sequence.last_reply, chat_tokenizer.tokenizer)

    def add_observation(
        self, sequence: SequenceBuilder, ids: list[int], messages: list[Message], images: tuple[ImageInput, ...] = ()
    ) -> bool:
        """Returns whether the tokens fit, with room to reply. If not, they are dropped and the sequence is over."""
        if len(ids) >= self.room(sequence):
            self.finish_reason = FinishReason.TRUNCATED
            return False
        sequence.images += tuple(image.moved(len(sequence.ids)) for image in images)
        self._extend(sequence, Tokens.observed(ids, int(sequence.parts[-1].versions[-1])))
        self.add_messages(sequence, messages)
        return True

    def add_messages(self, sequence: SequenceBuilder, messages: list[Message]) -> None:
        sequence.messages += messages
        self.messages += messages

    def count_call(self, name: str, tools: list[Schema], failed: bool) -> None:
        if not name:
            name = MALFORMED
        elif not any(tool.get("function", tool).get("name") == name for tool in tools):
            name = UNKNOWN
            failed = True
        calls, failures = self.tool_calls.get(name, (0, 0))
        self.tool_calls[name] = (calls + 1, failures + failed)

    def add_reward(self, reward: float | None) -> None:
        if reward is not None:
            self.reward = (self.reward or 0.0) + reward

    def fail(self, reason: str) -> None:
        self.error = self.error or reason

    def trajectory(self) -> Trajectory:
        has_turns = self.config.settings.has_episodes
        builders = self.sequences or [SequenceBuilder(self.request.prompt, [])]
        return Trajectory(
            self.request,
            tuple(builder.build(with_messages=has_turns) for builder in builders),
            FinishReason.FAILED if self.error else self.finish_reason,
            text=self.reply(),
            closing_text=self.closing_text,
            turns=self.turns,
            messages=self.messages if has_turns else None,
            last_turn_ids=self.last_turn_ids if has_turns else None,
            reward=self.reward,
            error=self.error,
            cut_off=self.cut_off,
            tool_calls=self.tool_calls,
            tool_rewards=self.tool_rewards,
            environment=self.environment,
            info=self.info,
        )

    def _seed(self, turn: int) -> int:
        return self.request.key.seed(self.request.seed or 0, turn)

    def _extend(self, sequence: SequenceBuilder, tokens: Tokens) -> None:
        sequence.parts.append(tokens)
        sequence.ids = sequence.ids + tokens.ids.tolist()  # a new list, since the first is the prompt's own
        self.new_tokens += len(tokens)


def answer(future: Future[Any]) -> EpisodeSteps[Any]:
    """Returns the reply of the episode's process. Raises `CallError` if the user's code failed."""
    result = yield future
    if isinstance(result, CallFailure):
        raise CallError(result.text)
    return result
