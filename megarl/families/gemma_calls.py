"""Gemma 4's tool calls. Their arguments are like JSON, with bare keys, and with a token on each side of a text."""

import json
import re
from collections.abc import Callable
from typing import Any

from megarl.families import thought_channel
from megarl.families.tool_call_parsers import JsonFormat, skip_space

QUOTE = '<|"|>'
_BARE_KEY = re.compile(r"[^:{}]*[^:{}\s]")
_NONE = "None"  # as the earlier templates write null


def decode_value(text: str, start: int) -> tuple[Any, int]:
    """Returns the value that begins at `start`, and where it ends. Raises `JSONDecodeError`."""
    if text.startswith(QUOTE, start):
        if (end := text.find(QUOTE, start + len(QUOTE))) < 0:
            raise json.JSONDecodeError(f"Expecting a closing {QUOTE}", text, start)
        return text[start + len(QUOTE) : end], end + len(QUOTE)
    if text.startswith("[", start):
        return _items(text, start, "]", decode_value)
    if text.startswith("{", start):
        entries, end = _items(text, start, "}", _entry)
        if len(dict(entries)) < len(entries):
            raise json.JSONDecodeError("Expecting each key once", text, end)
        return dict(entries), end
    if text.startswith(_NONE, start):
        return None, start + len(_NONE)
    return json.JSONDecoder().raw_decode(text, start)


def _items(text: str, start: int, closer: str, decode: Callable[[str, int], tuple[Any, int]]) -> tuple[list[Any], int]:
    """Returns what stands between commas from the bracket at `start` to its `closer`, and where that ends."""
    items = []
    at = skip_space(text, start + 1)
    while not text.startswith(closer, at):
        item, at = decode(text, at)
        items.append(item)
        at = skip_space(text, at)
        if not text.startswith((",", closer), at):
            raise json.JSONDecodeError(f"Expecting ',' or '{closer}'", text, at)
        at = skip_space(text, at + text.startswith(",", at))
    return items, at + 1


def _entry(text: str, start: int) -> tuple[tuple[str, Any], int]:
    if text.startswith((QUOTE, '"'), start):
        key, at = decode_value(text, start)
    elif bare := _BARE_KEY.match(text, start):
        key, at = bare[0], bare.end()
    else:
        raise json.JSONDecodeError("Expecting a key", text, start)
    if not text.startswith(":", at := skip_space(text, at)):
        raise json.JSONDecodeError("Expecting ':'", text, at)
    value, at = decode_value(text, skip_space(text, at + 1))
    return (key, value), at


GEMMA = JsonFormat(
    opener=r"<\|tool_call>",
    closer="<tool_call|>",
    name=r"call:(?P<name>[^{}<\s]+)\s*",
    decode=decode_value,
    thinking=(thought_channel.OPENING.rstrip(),),
)
