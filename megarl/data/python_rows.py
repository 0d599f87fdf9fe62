"""Rows that were given as Python objects."""

import datetime
import numbers
import os
import uuid
from collections.abc import Iterable, Mapping
from typing import Any

from megarl.config.input_size_limits import MAX_ROW_DEPTH, limit_violation, too_deep
from megarl.data.row_location import RowLocation, Rows
from megarl.errors import PastLimit, UsageError
from megarl.images import encode, is_image

# A resume compares rows by how they print, which for these is the same in every process.
_SCALARS = (str, bytes, numbers.Number, datetime.date, datetime.time, datetime.timedelta, uuid.UUID, type(None))


def python_rows(rows: Iterable[Any], name: str) -> Rows:
    """Yields copies, so that the caller's rows stay as they are."""
    for number, row in enumerate(rows, 1):
        place = RowLocation(name, "row", number)
        if broken := limit_violation(row, MAX_ROW_DEPTH):
            raise PastLimit(f"{place} {broken}")
        try:
            copy = _copied(row, place)
        except RecursionError:
            raise PastLimit(f"{place} {too_deep(MAX_ROW_DEPTH)}") from None
        yield place, copy


def _copied(value: Any, place: RowLocation) -> Any:
    if hasattr(value, "tolist"):  # numpy's and torch's, as in the records of a DataFrame
        value = value.tolist()
    if isinstance(value, _SCALARS):
        return value
    if isinstance(value, Mapping):
        return {key: _copied(item, place) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_copied(item, place) for item in value]
    if is_image(value):
        try:
            return encode(value)
        except UsageError as error:
            raise type(error)(f"{place} {error}") from None
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise UsageError(
        f"{place} holds a value of type {type(value).__name__}. Make it text, a number, a list or a dict, "
        "or remove its column."
    )
