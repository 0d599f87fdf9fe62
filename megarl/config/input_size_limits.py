"""Limits on what rows and settings may hold. The table in docs/data.md states them."""

from collections.abc import Iterable
from typing import Any

MAX_ROW_CHARACTERS = 1 << 24
MAX_JSON_ARRAY_BYTES = 2 << 30
MAX_ROW_DEPTH = 200
MAX_COLUMNS = 10_000
MAX_DIGITS = 4300  # Python neither reads nor prints a longer integer
MAX_RECIPE_BYTES = 1 << 20
MAX_SETTING_DEPTH = 50

# Each of these is the rest of a sentence that starts with the place of a row or the name of a setting.
ROW_TOO_LONG = f"is longer than {MAX_ROW_CHARACTERS:,} characters. Shorten the row, or remove it."
ARRAY_TOO_LARGE = (
    f"is not JSON Lines, and is larger than {MAX_JSON_ARRAY_BYTES >> 30} GiB. "
    "Save one row on each line, as `jq -c '.[]'` does for an array."
)
TOO_MANY_COLUMNS = f"has more than {MAX_COLUMNS:,} columns. Keep those that the prompt and the rewards need."
TOO_MANY_DIGITS = f"has an integer of more than {MAX_DIGITS:,} digits. Shorten it, or store it as text."
_SMALLEST_TOO_LONG = 10**MAX_DIGITS


def too_deep(limit: int) -> str:
    return f"is nested more than {limit} levels deep. Flatten it, or store the deep part as text."


def limit_violation(value: Any, max_depth: int) -> str:
    """Returns the limit on depth or digits that a value breaks, or "". A cycle counts as too deep."""
    level = [value]
    for _ in range(max_depth + 1):
        containers: dict[int, Iterable[Any]] = {}
        for item in level:
            if isinstance(item, str):
                continue
            if isinstance(item, dict):
                containers[id(item)] = item.values()
            elif isinstance(item, list | tuple):
                containers[id(item)] = item
            elif isinstance(item, int) and abs(item) >= _SMALLEST_TOO_LONG:
                return TOO_MANY_DIGITS
        if not containers:
            return ""
        level = [item for items in containers.values() for item in items]
    return too_deep(max_depth)
