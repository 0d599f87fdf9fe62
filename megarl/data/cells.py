"""A list or struct that a cell holds as text."""

import ast
import contextlib
import json
import warnings
from typing import Any


def decode_cell(text: str) -> Any:
    """A value that was stored as JSON, or as Python prints it. Other text comes back as it is. Nothing is run."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    with (
        contextlib.suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError),
        warnings.catch_warnings(action="ignore"),  # about escapes such as \d, which stay as they are
    ):
        return ast.literal_eval(text)
    return text
