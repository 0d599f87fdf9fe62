"""JSON rows. JSON Lines are read line by line, and an array or indented objects as one text.

The parser is Python's own, which keeps what streaming parsers refuse or change: NaN, big integers, lone surrogates.
"""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain

from megarl.config import input_size_limits
from megarl.data.lines import split_lines
from megarl.data.row_location import RowLocation, Rows
from megarl.errors import PastLimit, UsageError

_ARRAY_OR_INDENTED = re.compile(r"\s*(\[|\{\s*[\r\n])")
_NEXT_VALUE = re.compile(r"[^\s,\ufeff]")  # joined files keep their byte order marks
_parse = json.JSONDecoder().raw_decode


def json_rows(chunks: Iterator[str], name: str, file_size: int) -> Rows:
    head = next(chunks, "")
    if _ARRAY_OR_INDENTED.match(head):
        yield from _rows_in(_whole_text(chain([head], chunks), name, file_size), name, 1)
    else:
        for number, line in enumerate(split_lines(chain([head], chunks), name), 1):
            yield from _rows_in(line, name, number)


def _whole_text(chunks: Iterable[str], name: str, file_size: int) -> str:
    pieces = []
    length = 0
    for chunk in chunks:
        pieces.append(chunk)
        length += len(chunk)
        if max(length, file_size) > input_size_limits.MAX_JSON_ARRAY_BYTES:
            raise PastLimit(f"{name} {input_size_limits.ARRAY_TOO_LARGE}")
    return "".join(pieces)


def _rows_in(text: str, name: str, line: int) -> Rows:
    """Yields the rows in a text that begins on `line`, whether or not an array encloses them."""
    in_array = False
    count = 0
    start = 0
    end = 0
    while found := _NEXT_VALUE.search(text, end):
        line += text.count("\n", start, found.start())
        start, end = found.span()
        if found[0] == ("]" if in_array else "["):
            in_array = not in_array
            continue
        count += 1
        place = RowLocation(name, "row", count) if in_array else RowLocation(name, "line", line)
        try:
            row, end = _parse(text, start)
        except json.JSONDecodeError as error:
            line += text[start : error.pos + 1].rstrip().count("\n")
            reason = error.msg.removesuffix(" at") if error.pos < len(text) else "the row is cut short"
            raise UsageError(
                f"{name}, line {line} is not valid JSON: {reason}. Correct the row, or remove it."
            ) from None
        except ValueError:
            raise PastLimit(f"{place} {input_size_limits.TOO_MANY_DIGITS}") from None
        except RecursionError:
            raise PastLimit(f"{place} {input_size_limits.too_deep(input_size_limits.MAX_ROW_DEPTH)}") from None
        if end - start > input_size_limits.MAX_ROW_CHARACTERS:
            raise PastLimit(f"{place} {input_size_limits.ROW_TOO_LONG}")
        yield place, row
    if in_array:
        raise UsageError(f"{name} ends before the ] that closes its array. If it was cut short, copy it again.")
