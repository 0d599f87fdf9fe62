"""Olmo 3's tool calls, which read like Python's: `name(key=value, ...)`, with each value in JSON or as a literal."""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

from megarl.families.tool_call_parsers import skip_space

_KEY = re.compile(r"(?P<key>[\w.\-]+)\s*=\s*")
_AFTER_VALUE = re.compile(r"\s*(?:,|(?=\)))\s*")
_TOKEN = re.compile(
    r"(?P<quote>'''|\"\"\"|['\"])(?:\\.|(?!(?P=quote))[^\\])*+(?P=quote)|(?P<mark>[\[\](){},'\"])", re.DOTALL
)


def decode_arguments(text: str, start: int) -> tuple[dict[str, Any], int]:
    """Returns the arguments that follow the opening parenthesis, and where the call ends. Raises `JSONDecodeError`."""
    arguments = {}
    at = skip_space(text, start)
    while not text.startswith(")", at):
        if not (named := _KEY.match(text, at)) or named["key"] in arguments:
            raise json.JSONDecodeError("Expecting ')' or a new name=", text, at)
        arguments[named["key"]], at = _value(text, named.end())
        if not (gap := _AFTER_VALUE.match(text, at)):
            raise json.JSONDecodeError("Expecting ',' or ')'", text, at)
        at = gap.end()
    return arguments, at + 1


def _value(text: str, start: int) -> tuple[Any, int]:
    """The template writes JSON, and the model was also trained on Python's literals."""
    end = _value_end(text, start)
    with suppress(ValueError):
        return json.loads(text[start:end]), end
    with suppress(ValueError, SyntaxError, TypeError, MemoryError), warnings.catch_warnings(action="ignore"):
        return json.loads(json.dumps(ast.literal_eval(text[start:end]))), end
    raise json.JSONDecodeError("Expecting a literal value", text, end)


def _value_end(text: str, start: int) -> int:
    """Returns the place of the first comma or closing bracket outside the value's own brackets and quotes."""
    depth = 0
    for token in _TOKEN.finditer(text, start):
        if not (mark := token["mark"]):
            continue
        if mark in "'\"":
            raise json.JSONDecodeError("Unterminated string", text, token.start())
        if mark in "[({":
            depth += 1
        elif not depth:
            return token.start()
        elif mark != ",":
            depth -= 1
    raise json.JSONDecodeError("Expecting ')'", text, len(text))
