"""gpt-oss's harmony format, in which a turn is several messages, each with a channel and perhaps a recipient.

    <|channel|>analysis<|message|>THINKING<|end|><|start|>assistant<|channel|>final<|message|>ANSWER<|return|>
    <|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS<|call|>

A reward's process imports this, so it keeps to the standard library.
"""

import re
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any, NamedTuple

START = "<|start|>"
CHANNEL = "<|channel|>"
MESSAGE = "<|message|>"
END = "<|end|>"  # of a message. The model's turn goes on
TURN_ENDS = ("<|return|>", "<|call|>")
NEXT_OF_TURN = f"{START}assistant"
FUNCTIONS = "functions."  # precedes a tool's name
_TOKENS = (START, CHANNEL, MESSAGE, END, *TURN_ENDS, "<|constrain|>")
_ANY_TOKEN = re.compile(f"({'|'.join(map(re.escape, _TOKENS))})")
_TURN_START = re.compile(rf"(?:{re.escape(NEXT_OF_TURN)})?(?: ?to=[^\s<]+ ?)?{re.escape(CHANNEL)}")


class Piece(NamedTuple):
    text: str
    is_token: bool  # one of the format's own, and not text that spells one


class Message(NamedTuple):
    is_from_assistant: bool
    channel: str
    recipient: str
    text: str

    @property
    def is_call(self) -> bool:
        return self.is_from_assistant and self.recipient not in ("", "assistant", "all")

    @property
    def is_final(self) -> bool:
        return self.is_from_assistant and self.channel == "final" and not self.is_call


class Turn(NamedTuple):
    thinking: str  # all that is neither of the next two
    final: str
    call: Message | None  # only the last message can be one, since the model stops there for the result

    @classmethod
    def of(cls, pieces: list[Piece]) -> "Turn":
        found = list(messages(pieces))
        call = found.pop() if found and found[-1].is_call else None
        thinking = "\n".join(message.text for message in found if not message.is_final)
        return cls(thinking, "\n".join(message.text for message in found if message.is_final), call)

    @property
    def written_call(self) -> str:
        return f"to={self.call.recipient} {self.call.text}" if self.call else ""


def is_written_by(template_source: str) -> bool:
    return CHANNEL in template_source and MESSAGE in template_source


def pieces_of(text: str) -> list[Piece]:
    return [Piece(part, at % 2 == 1) for at, part in enumerate(_ANY_TOKEN.split(text))]


def turn_in(text: str) -> Turn | None:
    """Returns the turn that a text is, if it begins as one does."""
    return Turn.of(pieces_of(text)) if _TURN_START.match(text) else None


def messages(pieces: list[Piece]) -> Iterator[Message]:
    """Yields the messages. A header that no text follows is itself the text of a message with no channel."""
    header = [""]  # before its channel token, and after each
    body: list[str] | None = None
    for text, is_token in [*pieces, Piece(END, True)]:
        if is_token and text in (END, *TURN_ENDS):
            if body is not None:
                yield _message(header, "".join(body))
            elif unread := " ".join(header).strip().removeprefix("assistant"):
                yield _message(header, unread)._replace(is_from_assistant=True, channel="")
            header = [""]
            body = None
        elif body is not None:
            body.append("" if is_token else text)
        elif not is_token:
            header[-1] += text
        elif text == MESSAGE:
            body = []
        elif text == CHANNEL:
            header.append("")
        else:
            header[-1] += " "


def _message(header: list[str], text: str) -> Message:
    role = [word for word in header[0].split() if not word.startswith("to=")]
    channel = " ".join(header[1:]).split()
    recipients = (word.removeprefix("to=") for word in " ".join(header).split() if word.startswith("to="))
    return Message(role[:1] in ([], ["assistant"]), channel[0] if channel else "", next(recipients, ""), text)


class ChannelReader:
    """Reads sampled ids, so that text which only spells a token opens no channel."""

    def __init__(self, tokenizer: Any, decode: Callable[[list[int]], str]) -> None:
        added = {token.content: number for number, token in tokenizer.added_tokens_decoder.items()}
        self.ids = {text: added[text] for text in _TOKENS if text in added} if MESSAGE in added else {}
        self.texts = {number: text for text, number in self.ids.items()}
        self.decode = decode

    def has_channels(self, ids: list[int]) -> bool:
        return any(self.texts[token] in (CHANNEL, MESSAGE) for token in self.texts.keys() & ids)

    def pieces(self, ids: list[int]) -> list[Piece]:
        found = []
        for token, run in groupby(ids, self.texts.get):
            same = list(run)
            found += [Piece(token, True)] * len(same) if token else [Piece(self.decode(same), False)]
        return found

    def turn(self, prompt: list[int], ids: list[int], characters: int | None = None) -> Turn | None:
        """Returns the turn, up to so many characters of its decoded text, or None if it uses no channel at all."""
        opened = self._opened(prompt)
        if not opened and not self.has_channels(ids):
            return None
        pieces = self.pieces(ids)
        return Turn.of(self.pieces(opened) + (pieces if characters is None else _first(pieces, characters)))

    def _opened(self, prompt: list[int]) -> list[int]:
        """Returns the header of the message that a prompt ends in, if that has gone as far as its channel."""
        if self.ids.get(START) not in prompt:
            return []
        last = prompt[len(prompt) - prompt[::-1].index(self.ids[START]) :]
        tokens = [self.texts.get(token) for token in last]
        if CHANNEL not in tokens or any(end in tokens for end in (END, *TURN_ENDS)):
            return []
        return last[: tokens.index(MESSAGE) + 1] if MESSAGE in tokens else last


def _first(pieces: list[Piece], characters: int) -> list[Piece]:
    kept = []
    for piece in pieces:
        if characters >= (len(piece.text) if piece.is_token else 1):
            kept.append(piece._replace(text=piece.text[:characters]))
        characters -= len(piece.text)
    return kept
