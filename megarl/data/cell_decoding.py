"""Lists and structs in cells: those held as text, and those that a table has padded with nulls."""

import ast
import contextlib
import json
import warnings
from typing import Any


class NullPaddedStruct(dict[str, Any]):
    """A struct from a table, which has the fields of all other rows' structs too, as nulls.

    It prints as the dict that it is, so the fingerprint that a checkpoint has of its rows holds.
    """


def without_padding(value: Any) -> Any:
    """Returns a copy in which each `NullPaddedStruct` is a plain dict without its nulls. Other nulls stay."""
    if isinstance(value, dict):
        is_padded = isinstance(value, NullPaddedStruct)
        return {key: without_padding(item) for key, item in value.items() if item is not None or not is_padded}
    return [without_padding(item) for item in value] if isinstance(value, list) else value


def decode_cell(text: str) -> Any:
    """Parses a value stored as JSON or as Python prints it, and returns other text as it is. Nothing is run."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    with (
        contextlib.suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError),
        warnings.catch_warnings(action="ignore"),  # about escapes such as \d, which stay as they are
    ):
        return ast.literal_eval(text)
    return text
