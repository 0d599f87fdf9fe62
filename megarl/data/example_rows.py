"""The row forms of supervised examples and of preference pairs, brought to one.

A problem is raised as the rest of a sentence that starts with the row's place.
"""

import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from megarl.config.data import DataSettings
from megarl.data.cell_decoding import decode_cell
from megarl.data.chat_template import row_tools
from megarl.data.conversations import holds_messages, read_conversation
from megarl.data.example_columns import (
    CHOSEN_COLUMNS,
    CONVERSATION_COLUMNS,
    REJECTED_COLUMNS,
    SYSTEM_COLUMNS,
    ExampleColumns,
)
from megarl.data.image_columns import placed, sources_in
from megarl.data.messages import Message
from megarl.data.row_schemas import Row, RowReader
from megarl.data.transcripts import transcript_prompt
from megarl.errors import UsageError
from megarl.images import Source


class Texts(NamedTuple):
    """A plain-text example: one completion, or the chosen and the rejected."""

    prompt: str
    completions: tuple[str, ...]
    is_transcript: bool = False
    margin: float = 0.0


class Chats(NamedTuple):
    """One whole conversation, or the chosen and the rejected. The first `prompt_messages` are never trained."""

    sides: tuple[list[Message], ...]
    prompt_messages: int
    margin: float = 0.0


def common_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Returns how many items both begin with."""
    differing = (at for at, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differing, min(len(first), len(second)))


class ExampleReader(RowReader):
    """Reads a row as a `Row` whose answer is `Texts` or `Chats`, and whose images are those of each side in turn."""

    columns: ExampleColumns

    def __init__(self, settings: DataSettings, pairs: bool) -> None:
        super().__init__(settings)
        self.columns = ExampleColumns(settings, pairs)
        self.known = self.known.union(self.columns.verbatim)

    def read(self, row: Any) -> Row:
        names = self._normalize(row)
        images = next(filter(None, (sources_in(row.get(name)) for name in self.columns.images)), list[Source]())
        system = _text(row, _first(row, SYSTEM_COLUMNS))
        as_chat = self.text_is_chat or bool(images or system.strip() or row_tools(row))
        example = self._pair(row, names, as_chat) if self.columns.pairs else self._single(row, names, as_chat)
        if isinstance(example, Texts):
            if images:
                raise UsageError("has an image beside plain text. Write it as messages, or as a prompt and a reply.")
            _check_characters(example.prompt + "".join(example.completions))
            return Row(example.prompt + example.completions[0], example, "", row)
        if system.strip() and example.sides[0][0]["role"] != "system":
            sides = tuple([_message("system", system), *side] for side in example.sides)
            example = Chats(sides, example.prompt_messages + 1, example.margin)
        _check_characters(json.dumps(example.sides, ensure_ascii=False, default=str, skipkeys=True))
        with_images = [placed(side, images) for side in example.sides]
        example = example._replace(sides=tuple(side for side, _ in with_images))
        return Row(example.sides[0], example, "", row, tuple(image for _, found in with_images for image in found))

    def _single(self, row: dict[str, Any], names: tuple[str, ...], as_chat: bool) -> Texts | Chats:
        answer = _first(row, self.columns.answers)
        whole = _first(row, self.columns.conversations)
        is_explicit = bool(answer) and (not self.finds_answer or (answer == "completion" and _is_filled(row, "prompt")))
        if _is_filled(row, whole) and not is_explicit and (self.finds_prompt or holds_messages(row[whole])):
            messages = read_conversation(whole, row[whole])
            if messages[-1]["role"] == "assistant" or not _is_filled(row, answer):
                return Chats((messages,), 0)
        if answer and str(row.get("label")).lower() == "false" and answer == "completion":
            raise UsageError("has a completion with the label false. Remove the rows that are not to be imitated.")
        if answer:
            completion = _completion(row, answer)
            if not isinstance(completion, str) and completion[0]["role"] != "assistant" and not self.finds_answer:
                return Chats((completion,), len(completion) - 1)  # such as the chosen side of a pair
            if (prompt := self._prompt_of(row, as_chat)) is not None:
                return _joined(prompt, (completion,))
        if self.finds_prompt and self.finds_answer and _first(row, ("text",)):
            if isinstance(row["text"], list):
                return Chats((read_conversation("text", row["text"]),), 0)
            return Texts("", (_text(row, "text"),))
        for wanted in (self.columns.prompts, self.columns.answers, ("text",)):
            if (empty := [name for name in wanted if name in row]) and not any(_is_filled(row, n) for n in wanted):
                raise UsageError(f"has an empty {empty[0]}. Fill it in or remove the row.")
        if holds_messages(row.get("prompt")) and self.finds_answer and not _first(row, CHOSEN_COLUMNS):
            messages = read_conversation("prompt", row["prompt"])
            if messages[-1]["role"] == "assistant":
                return Chats((messages,), 0)
        raise UsageError(self.columns.no_prompt(names))

    def _pair(self, row: dict[str, Any], names: tuple[str, ...], as_chat: bool) -> Texts | Chats:
        chosen_column = _first(row, CHOSEN_COLUMNS)
        rejected_column = _first(row, REJECTED_COLUMNS)
        if rejected_column and rejected_column != "rejected" and not chosen_column:  # as ms-swift has them
            chosen_column = _first(row, (*self.columns.conversations, "response"))
        if not chosen_column or not rejected_column:
            for name in (*CHOSEN_COLUMNS, *REJECTED_COLUMNS):
                if name in row and not _first(row, (name,)):
                    raise UsageError(f"has an empty {name}. Fill it in or remove the row.")
            raise UsageError(self.columns.no_prompt(names))
        if _is_filled(row, "rejected_images"):
            raise UsageError("has rejected_images, and a pair's sides share one column of images. Remove the row.")
        chosen = _completion(row, chosen_column)
        rejected = _completion(row, rejected_column)
        if _is_whole(chosen) and not _is_whole(rejected) and isinstance(chosen, list):
            if chosen[-1]["role"] != "assistant":
                raise UsageError(f"has no reply at the end of its {chosen_column}. Add the chosen one.")
            pair = _joined(chosen[:-1], (chosen[-1:], rejected))
        else:
            pair = self._sides_with_prompt(row, chosen, rejected, as_chat)
        return pair._replace(margin=_margin(row))

    def _sides_with_prompt(
        self, row: dict[str, Any], chosen: str | list[Message], rejected: str | list[Message], as_chat: bool
    ) -> Texts | Chats:
        if isinstance(chosen, list) and isinstance(rejected, list):
            whole = _is_whole(chosen) and _is_whole(rejected)
            # Beside whole conversations, a prompt only counts if it is messages that they do not repeat.
            prompt = self._prompt_of(row, as_chat) if not whole or holds_messages(row.get("prompt")) else None
            if prompt is None or (whole and chosen[len(prompt) - 1 : len(prompt)] == prompt[-1:]):
                shared = min(common_length(chosen, rejected), len(chosen) - 1, len(rejected) - 1)
                if not whole and not shared:
                    raise UsageError("has replies and no prompt. Add one, or name its column with --prompt-column.")
                return Chats((chosen, rejected), shared)
            return _joined(prompt, (chosen, rejected))
        if (prompt := self._prompt_of(row, as_chat)) is not None:
            if prompt[1:] and prompt[-1] == _message("assistant", chosen):  # the column has the chosen conversation
                prompt = prompt[:-1]
            return _joined(prompt, (chosen, rejected))
        if not self.finds_prompt:
            raise UsageError(f"has no {self.columns.prompts[0]}, which --prompt-column names. Fill it in.")
        if isinstance(chosen, list) or isinstance(rejected, list):
            raise UsageError("has text on one side and messages on the other. Write both in one form.")
        if prompt := transcript_prompt(chosen, rejected):
            return Texts(prompt, (chosen[len(prompt) :], rejected[len(prompt) :]), is_transcript=True)
        shared = common_length(chosen, rejected)
        if shared == min(len(chosen), len(rejected)) or chosen[:shared].endswith(" "):  # as TRL divides them
            shared = max(0, shared - 1)
        if not shared and (empty := [name for name in self.columns.prompts if name in row]):
            raise UsageError(f"has an empty {empty[0]}. Fill it in or remove the row.")
        return Texts(chosen[:shared], (chosen[shared:], rejected[shared:]))

    def _prompt_of(self, row: dict[str, Any], as_chat: bool) -> str | list[Message] | None:
        """Returns the prompt, if there is one. Text stays plain only in the column `prompt`, as it does in RL."""
        column = next((name for name in self.columns.prompts if _is_filled(row, name)), "")
        if not column:
            return None
        if column in CONVERSATION_COLUMNS or holds_messages(row[column]):
            return read_conversation(column, row[column])
        text = _text(row, column)
        if column == "instruction" and _is_filled(row, given := _first(row, ("input", "context"))):
            text += f"\n\n{_text(row, given)}"
        history = _history(row)
        return text if column == "prompt" and not as_chat and not history else [*history, _message("user", text)]


def _message(role: str, text: Any) -> Message:
    return {"role": role, "content": text}


def _is_filled(row: dict[str, Any], column: str) -> bool:
    value = row.get(column)
    if isinstance(value, str):
        return value.strip() not in ("", "[]")
    return value is not None and value != [] and value == value  # NaN is pandas' empty cell


def _first(row: dict[str, Any], columns: Sequence[str]) -> str:
    """Returns the first of these columns that is filled, else the first that is blank text, else ""."""
    filled = next((name for name in columns if _is_filled(row, name)), "")
    return filled or next((name for name in columns if isinstance(row.get(name), str)), "")


def _text(row: dict[str, Any], column: str) -> str:
    value = row[column] if column else ""
    if not isinstance(value, str | int | float):
        raise UsageError(f"has a {column} of type {type(value).__name__}. Make it text.")
    return str(value)


def _completion(row: dict[str, Any], column: str) -> str | list[Message]:
    if column in CONVERSATION_COLUMNS or holds_messages(row[column]):
        return read_conversation(column, row[column])
    return _text(row, column)


def _is_whole(side: str | list[Message]) -> bool:
    """Whether it is a conversation from its start, and not a reply."""
    return isinstance(side, list) and side[0]["role"] != "assistant"


def _joined(prompt: str | list[Message], completions: tuple[str | list[Message], ...]) -> Texts | Chats:
    """Returns plain text if all of these are text, and conversations otherwise."""
    texts = tuple(completion for completion in completions if isinstance(completion, str))
    if isinstance(prompt, str) and len(texts) == len(completions):
        return Texts(prompt, texts)
    before = [_message("user", prompt)] if isinstance(prompt, str) else prompt
    replies = ([_message("assistant", reply)] if isinstance(reply, str) else reply for reply in completions)
    return Chats(tuple([*before, *reply] for reply in replies), len(before))


def _history(row: dict[str, Any]) -> list[Message]:
    """Returns the messages of Alpaca's earlier exchanges."""
    if not _is_filled(row, "history"):
        return []
    history = decode_cell(row["history"]) if isinstance(row["history"], str) else row["history"]
    if isinstance(history, list) and all(isinstance(message, dict) for message in history):
        return read_conversation("history", history)
    if not isinstance(history, list) or not all(map(_is_exchange, history)):
        raise UsageError('has a history that is not a list of ["prompt", "reply"]. Write it so, or rename the column.')
    return [message for asked, reply in history for message in (_message("user", asked), _message("assistant", reply))]


def _is_exchange(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2 and all(isinstance(text, str) for text in value)


def _margin(row: dict[str, Any]) -> float:
    if not _is_filled(row, "margin"):
        return 0.0
    try:
        margin = float(row["margin"])
    except (TypeError, ValueError, OverflowError):
        margin = math.nan
    if not math.isfinite(margin):
        raise UsageError(f"has the margin {row['margin']!r:.40}, which is not a finite number. Write it as 1.5.")
    return margin


def _check_characters(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UsageError("has half of a character (a lone surrogate). Remove it.") from None
