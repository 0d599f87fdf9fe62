r"""Gemma 4's format of a turn: thinking is a channel between two special tokens, and a call ends at its result.

    <|channel>thought\nTHINKING<channel|>ANSWER<turn|>
    <|tool_call>call:NAME{KEY:<|"|>TEXT<|"|>}<tool_call|><|tool_response>

A reward's process imports this, so it keeps to the standard library.
"""

import re
from collections.abc import Callable
from typing import Any

OPEN = "<|channel>"
NAME = "thought"
OPENING = f"{OPEN}{NAME}\n"  # after a tool's result, the template may write this for the model
CLOSE = "<channel|>"
THINKING_ON = "<|think|>"  # in the system turn
RESULT = "<|tool_response>"  # the model writes it after its calls, and stops
_OPENING_TOKENS = 12  # at most
_LEADING = re.compile(rf"\s*{re.escape(OPEN)}(?:{NAME}\n?)?(.*?)(?:{re.escape(CLOSE)}|\Z)", re.DOTALL)


def is_written_by(template_source: str) -> bool:
    return THINKING_ON in template_source and CLOSE in template_source


def split_text(text: str, is_open: bool = False) -> tuple[str, str]:
    """Returns the thinking that a turn begins with, and the rest. Its prompt may have left the channel open."""
    text = OPENING + text if is_open else text
    found = _LEADING.match(text)
    return (found[1].strip(), text[found.end() :]) if found else ("", text)


class ThoughtReader:
    """Reads sampled ids, so that text which only spells a token neither opens nor closes the channel."""

    def __init__(self, tokenizer: Any, decode: Callable[[list[int]], str]) -> None:
        """`decode` keeps special tokens."""
        added = {token.content: number for number, token in tokenizer.added_tokens_decoder.items()}
        self.opener = added.get(OPEN)
        self.closer = added.get(CLOSE)
        self.decode = decode

    def is_open(self, prompt: list[int]) -> bool:
        last = prompt[-_OPENING_TOKENS:]
        return self.opener in last and self.decode(last).endswith(OPENING)

    def split(self, prompt: list[int], ids: list[int]) -> tuple[list[int], list[int]] | None:
        """Returns the ids inside the channel and the others, or None if there is no channel.

        A channel that is never closed runs to the end.
        """
        is_inside = self.is_open(prompt)
        if not is_inside and self.opener not in ids:
            return None
        inside: list[int] = []
        outside: list[int] = []
        for token in ids:
            if token in (self.opener, self.closer):
                is_inside = token == self.opener
            else:
                (inside if is_inside else outside).append(token)
        return inside, outside
