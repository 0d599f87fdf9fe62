"""One row to the sequences that supervised training, DPO or a reward model trains on.

A problem is raised as the rest of a sentence that starts with the row's place.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Literal

import numpy as np

from megarl.data.chat_renderer import THINKING_ON
from megarl.data.chat_template import Template
from megarl.data.conversations import LEFT_OUT, THINKING
from megarl.data.example_rows import Chats, Texts, common_length
from megarl.data.image_columns import is_image_part
from megarl.data.messages import Message
from megarl.data.piece_encoder import PieceEncoder
from megarl.data.reward_format import Form, scored_text, with_end_token, without_padding_tokens
from megarl.data.row_schemas import Row
from megarl.data.token_cache import MAX_CHARACTERS_PER_TOKEN
from megarl.data.transcripts import transcript_messages
from megarl.data.turns import Conversation, ThinkingRefused, TurnFinder
from megarl.datum import Datum
from megarl.errors import UsageError
from megarl.images import Source

OfflineMethod = Literal["sft", "dpo", "rm"]


class DropReason(Enum):
    TOO_LONG = 1
    NO_TARGET = 2
    IDENTICAL = 3


class Dropped(Exception):
    """The row is left out, and counted."""

    def __init__(self, reason: DropReason) -> None:
        self.reason = reason


@dataclass
class _Tokens:
    """A sequence in which each image is still one placeholder."""

    ids: list[int]
    targets: list[tuple[int, int]]  # where each run of them starts and stops
    images: Sequence[Source] = ()


class ExampleTokenizer:
    def __init__(
        self, template: Template, method: OfflineMethod, max_tokens: int, end_tokens: list[int], pad_token: int | None
    ) -> None:
        self.template = template
        self.method = method
        self.max_tokens = max_tokens
        self.pad_token = pad_token
        self.turns = TurnFinder(template, end_tokens)
        self.encoder = PieceEncoder(template, self.turns.end_texts)

    def form_of(self, row: Row) -> Form:
        if isinstance(row.answer, Chats) or (row.answer.is_transcript and self.template.source):
            return "chat"
        return "transcript" if row.answer.is_transcript else "text"

    def sequences(self, row: Row) -> tuple[Datum, ...]:
        """Returns the row's sequences, or raises `Dropped`."""
        self.encoder.forget()
        example: Texts | Chats = row.answer
        if isinstance(example, Texts) and self.form_of(row) == "chat":
            prompt = transcript_messages(example.prompt)
            sides = tuple([*prompt, {"role": "assistant", "content": text.strip()}] for text in example.completions)
            example = Chats(sides, len(prompt))
        if isinstance(example, Texts):
            self.template.variables_for("", row.columns)  # refuses tools, which plain text cannot show
            found = self._plain(example)
        else:
            found = self._chats(example, row)
        data = [self._datum(tokens) for tokens in found]
        return tuple(data) if self.method == "sft" else self._pair(*data)

    def _plain(self, example: Texts) -> list[_Tokens]:
        """Tokenizes as TRL does: each text whole, with the targets starting where it departs from the prompt's ids."""
        if self.method == "sft" and not (example.prompt + example.completions[0]).strip():
            raise Dropped(DropReason.NO_TARGET)
        texts = [with_end_token(self.template, example.prompt + completion) for completion in example.completions]
        self._check_characters(texts)
        if self.method == "rm":
            return [self._scored(ids) for ids in self.template.encode(list(texts), texts)]
        prompt, *sides = self.template.encode([example.prompt, *texts], [example.prompt, *texts])
        start = min(common_length(prompt, ids) for ids in sides) if example.prompt or self.method == "dpo" else 0
        return [_Tokens(ids, [(start, len(ids))]) for ids in sides]

    def _chats(self, example: Chats, row: Row) -> list[_Tokens]:
        variables = self.template.variables_for(example.sides[0], row.columns)
        sides = [self.template.chat_with_system(side) for side in example.sides]
        count = _count_images(sides[0])
        images: list[Sequence[Source]] = [row.images[:count], row.images[count:]]
        if self.method == "rm":
            texts = [scored_text(self.turns.renderer, side, variables) for side in sides]
            return [
                replace(self._scored(ids), images=own) for ids, own in zip(self._encode(texts), images, strict=False)
            ]
        first = example.prompt_messages + len(sides[0]) - len(example.sides[0])
        tokenize = self._supervised if self.method == "sft" else self._preferred
        try:
            return tokenize([self.turns.conversation(side, variables) for side in sides], first, images)
        except ThinkingRefused:
            if not THINKING_ON.keys().isdisjoint(variables):
                raise
        # A model writes thinking only when it is served with thinking on, so that is the context of such a turn.
        return tokenize([self.turns.conversation(side, variables | THINKING_ON) for side in sides], first, images)

    def _trained(self, chat: Conversation, first: int) -> list[int]:
        """Returns the places of the messages to train. A greeting before any user's message may have no context."""
        places = []
        for at, message in enumerate(chat.messages):
            if at < max(1, first) or message["role"] != "assistant" or message.get(LEFT_OUT):
                continue
            if self.method == "sft" and _is_empty(message):
                continue
            if not any(earlier["role"] == "user" for earlier in chat.messages[:at]):
                try:
                    self.turns.context(chat, at)
                except UsageError:
                    continue
            places.append(at)
        if not places:
            raise Dropped(DropReason.NO_TARGET)
        return places

    def _supervised(self, chats: list[Conversation], first: int, images: list[Sequence[Source]]) -> list[_Tokens]:
        """Returns as few sequences as give each turn its own context: a turn joins any sequence that it begins."""
        (chat,) = chats
        sequences: list[_Tokens] = []
        for at in reversed(self._trained(chat, first)):  # the last first, so that an overlong one is dropped at once
            turn = self.turns.turn(chat, at)
            context, ids = self._encode([turn.context, turn.context + turn.reply])
            if ids[: len(context)] != context:  # a token spans both, which the model cannot write after this context
                ids = context + self.encoder.continuation(turn.reply)
            self._check_length(len(ids))
            sequence = next((other for other in reversed(sequences) if other.ids[: len(ids)] == ids), None)
            if not sequence:
                sequence = _Tokens(ids, [], images[0][: _count_images(chat.messages[:at])])
                sequences.append(sequence)
            sequence.targets.append((len(context), len(ids)))
        return sequences[::-1]

    def _preferred(self, chats: list[Conversation], first: int, images: list[Sequence[Source]]) -> list[_Tokens]:
        """Returns one sequence for each side. As in TRL, its last turn is trained to the end of the template's text."""
        sides = []
        for chat, own in zip(chats, images, strict=True):
            *earlier, last = self._trained(chat, first)
            turn = self.turns.turn(chat, last)
            text = turn.context + (turn.reply if self.template.plain else turn.rendered_reply)
            context, ids = self._encode([turn.context, text])
            self._check_length(len(ids))
            targets = [self._earlier_turn(chat, at, last, ids) for at in earlier]
            targets.append((common_length(context, ids), len(ids)))
            sides.append(_Tokens(ids, targets, own[: _count_images(chat.messages[:last])]))
        if all(
            len(side.targets) == 1 and chat.messages[:-1] == chats[0].messages[:-1]
            for side, chat in zip(sides, chats, strict=True)
        ):
            start = min(side.targets[0][0] for side in sides)  # a token that spans the prompt's end on either side
            return [replace(side, targets=[(start, len(side.ids))]) for side in sides]
        return sides

    def _earlier_turn(self, chat: Conversation, at: int, last: int, ids: list[int]) -> tuple[int, int]:
        """Returns where turn `at` stands in the `ids` of a conversation that goes on to turn `last`."""
        self.turns.turn(chat, at)  # refuses a part that the template drops
        context = self.turns.context(chat, last)
        rest = self.turns.rest(chat, at, last, generation_prompt=True)[1]
        end = self.turns.ends.search(rest)
        if not end or not context.endswith(rest):
            raise UsageError(
                "has several replies on one side, and the chat template does not end each with a token. "
                "Keep one reply on each side."
            )
        before = context.removesuffix(rest)
        start, stop = self._encode([before, before + rest[: end.end()]])
        return common_length(start, ids), len(stop)

    def _scored(self, ids: list[int]) -> _Tokens:
        ids = without_padding_tokens(ids, self.pad_token)
        return _Tokens(ids, [(len(ids) - 1, len(ids))])

    def _encode(self, texts: list[str]) -> list[list[int]]:
        self._check_characters(texts)
        return self.encoder.encode(texts)

    def _check_characters(self, texts: list[str]) -> None:
        self._check_length(max(map(len, texts)) // MAX_CHARACTERS_PER_TOKEN)

    def _check_length(self, tokens: int) -> None:
        if tokens > self.max_tokens:
            raise Dropped(DropReason.TOO_LONG)

    def _datum(self, tokens: _Tokens) -> Datum:
        """Returns the sequence with its images' tokens. Its prompt is all before the first target."""
        mask = np.zeros(len(tokens.ids), dtype=bool)
        for start, stop in tokens.targets:
            mask[start:stop] = True
        if self.method != "rm":  # nothing predicts the first token
            mask[:1] = False
        ids, images = self.template.with_images(tokens.ids, tokens.images)
        self._check_length(len(ids))
        if not mask.any():
            raise Dropped(DropReason.NO_TARGET)
        for image in images:
            mask = np.insert(mask, image.start, np.zeros(len(image.ids) - 1, dtype=bool))
        return Datum(np.array(ids, dtype=np.int32), mask, prompt_length=int(mask.argmax()), images=images)

    def _pair(self, chosen: Datum, rejected: Datum) -> tuple[Datum, ...]:
        """Returns the sides with the length of the prompt that they share."""
        length = min(len(chosen.ids), len(rejected.ids))
        shared = int(np.append(chosen.ids[:length] == rejected.ids[:length], False).argmin())
        for one, other in zip(chosen.images, rejected.images, strict=False):
            if one.key != other.key:
                shared = min(shared, one.start, other.start)
        if shared == len(chosen.ids) == len(rejected.ids):
            raise Dropped(DropReason.IDENTICAL)
        if self.method == "dpo":
            shared = min(shared, *(int(side.loss_mask.argmax()) for side in (chosen, rejected)))
        for image in (*chosen.images, *rejected.images):
            if image.start < shared < image.stop:
                shared = image.start
        return tuple(replace(side, prompt_length=max(1, shared)) for side in (chosen, rejected))


def _count_images(messages: list[Message]) -> int:
    contents = (message["content"] for message in messages)
    return sum(is_image_part(part) for content in contents if isinstance(content, list) for part in content)


def _is_empty(message: Message) -> bool:
    content = message["content"]
    return (
        isinstance(content, str) and not content.strip() and not message.get("tool_calls") and THINKING not in message
    )
