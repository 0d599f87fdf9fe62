"""Where a row is, for messages."""

from collections.abc import Iterator
from typing import Any, NamedTuple


class RowLocation(NamedTuple):
    name: str
    unit: str  # line or row
    number: int  # from 1

    def __str__(self) -> str:
        return f"{self.name}, {self.unit} {self.number}"


Rows = Iterator[tuple[RowLocation, Any]]
