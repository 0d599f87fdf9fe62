"""JSON rows, one after another or in an array. `json` parses each, so that only one is in memory at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any

from megarl.config.limits import MAX_ROW_CHARACTERS, MAX_ROW_DEPTH, ROW_TOO_LONG, TOO_MANY_DIGITS, too_deep
from megarl.data.place import Place, Rows
from megarl.errors import PastLimit, UsageError

_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")  # joined files keep their byte order marks
_parse = json.JSONDecoder().raw_decode
# The text in hand ends with a character that JSON never allows. A row that goes on past it fails there, or
# at the start of the word or escape that it cuts.
_END = "\0"
_LONGEST_WORD = 16


def json_rows(chunks: Iterator[str], name: str) -> Rows:
    text, in_array, count = _Text(chunks, name), False, 0
    while first := text.next_character():
        if first == ("]" if in_array else "["):
            in_array = not in_array
            text.move_to(text.at + 1)
        else:
            count += 1
            place = Place(name, "row", count) if in_array else Place(name, "line", text.line)
            yield place, text.next_row(place)
    if in_array:
        raise UsageError(f"{name} ends before the ] that closes its array. If it was cut short, copy it again.")


class _Text:
    """The part of a file that is in hand, and a position in it."""

    def __init__(self, chunks: Iterator[str], name: str) -> None:
        self.chunks, self.name = chunks, name
        self.text, self.at, self.line = _END, 0, 1

    def move_to(self, at: int) -> None:
        self.line += self.text.count("\n", self.at, at)
        self.at = at

    def read_more(self) -> bool:
        pieces = [self.text[self.at : -1]]
        wanted = min(3 * len(pieces[0]), MAX_ROW_CHARACTERS - len(pieces[0]))  # a long row is parsed a few times only
        for chunk in self.chunks:
            pieces.append(chunk)
            if (wanted := wanted - len(chunk)) < 0:
                break
        self.text, self.at = "".join([*pieces, _END]), 0
        return len(pieces) > 1

    def next_character(self) -> str:
        """The first of the next row or bracket, or nothing at the end of the file."""
        while True:
            self.move_to(_BETWEEN_ROWS.match(self.text, self.at).end())  # type: ignore[union-attr]
            if self.at < len(self.text) - 1:
                return self.text[self.at]
            if not self.read_more():
                return ""

    def next_row(self, place: Place) -> Any:
        while True:
            try:
                row, end = _parse(self.text, self.at)
                break
            except json.JSONDecodeError as error:
                length, left = error.pos - self.at, len(self.text) - 1 - error.pos
                if length > MAX_ROW_CHARACTERS:
                    raise PastLimit(f"{place} {ROW_TOO_LONG}") from None
                if left > _LONGEST_WORD or not self.read_more():
                    raise self._invalid(error.msg if left else "the file ends inside a row", length) from None
            except ValueError:
                raise PastLimit(f"{place} {TOO_MANY_DIGITS}") from None
            except RecursionError:
                raise PastLimit(f"{place} {too_deep(MAX_ROW_DEPTH)}") from None
        if end - self.at > MAX_ROW_CHARACTERS:
            raise PastLimit(f"{place} {ROW_TOO_LONG}")
        self.move_to(end)
        return row

    def _invalid(self, reason: str, length: int) -> UsageError:
        line = self.line + self.text[self.at : self.at + length + 1].rstrip(_END).rstrip().count("\n")
        row = "the row" if line == self.line else f"the row that starts on line {self.line}"
        reason = reason.removesuffix(" at")
        return UsageError(f"{self.name}, line {line} is not valid JSON: {reason}. Correct {row}, or remove it.")
