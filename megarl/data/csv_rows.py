"""CSV and TSV rows. Every cell is text. The header is the line that names a prompt column."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple

from megarl.config.limits import MAX_COLUMNS, MAX_ROW_CHARACTERS, ROW_TOO_LONG, TOO_MANY_COLUMNS
from megarl.data.columns import ANSWER_COLUMNS, Columns, plain_name
from megarl.data.place import Place, Rows
from megarl.errors import PastLimit, UsageError

HEADER_WITHIN_LINES = 20
SEPARATORS = ",;\t|"
_DECIMAL_COMMA = re.compile(r"-?\d+,(\d\d?|\d{4,})|-?\d{1,3}([.\s]\d{3})+,\d+")
_NUMBER = re.compile(r"[-+]?[\d.]+")


class _Header(NamedTuple):
    lines_above: int
    separator: str
    cells: list[str]
    above: list[list[str]]


def csv_rows(chunks: Iterator[str], name: str, columns: Columns) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW_CHARACTERS))
    lines = _lines(chunks, name)
    top = list(islice(lines, HEADER_WITHIN_LINES))
    if not "".join(top).strip():
        return
    header = _header(top, name, columns)
    records = _records(chain(top[header.lines_above :], lines), name, header)
    names = [cell.strip() for cell in next(records)[1]]
    if twice := [column for column, count in Counter(names).items() if column and count > 1]:
        raise UsageError(f"{name} has two columns named {twice[0]}. Rename one.")
    prompts = {column for column in names if plain_name(column) in columns.prompts}
    answers = [column for column in names if plain_name(column) in ANSWER_COLUMNS and column not in prompts]
    for place, cells in records:
        if not "".join(cells).strip("` \t") or [cell.strip() for cell in cells] == names:
            continue  # an empty row, the fence of a code block, or the header of a file that was joined on
        if "".join(cells[len(names) :]).strip():
            raise UsageError(
                f"{place} has {len(cells)} cells under {len(names)} column names. "
                f"Put text that holds {header.separator!r} in double quotes."
            )
        row = {
            column: (cell if column in prompts else cell.strip()).replace("\r\n", "\n")
            for column, cell in zip(names, cells, strict=False)
            if column
        }
        if any(row.get(column, "").strip().lower() in ("total", "grand total") for column in prompts):
            raise UsageError(f"{place} looks like a spreadsheet's total, not a prompt. Remove it.")
        for column in answers:
            if _DECIMAL_COMMA.fullmatch(row.get(column, "")):
                raise UsageError(
                    f"{place}: the {column} {row[column]} may have a decimal comma. "
                    "Write a number as 1234.5, or a list with a space after each comma."
                )
        yield place, row


def _lines(chunks: Iterator[str], name: str) -> Iterator[str]:
    last, count = "", 0
    for chunk in chunks:
        *whole, last = io.StringIO(last + chunk, newline="").readlines()
        yield from whole
        count += len(whole)
        if len(last) > MAX_ROW_CHARACTERS:
            raise PastLimit(f"{Place(name, 'line', count + 1)} {ROW_TOO_LONG}")
    if last:
        yield last


def _records(lines: Iterable[str], name: str, header: _Header) -> Iterator[tuple[Place, list[str]]]:
    """Each with the line that it starts on."""
    place, length = Place(name, "line", header.lines_above + 1), 0

    def measured() -> Iterator[str]:
        nonlocal length
        for line in lines:
            if (length := length + len(line)) > MAX_ROW_CHARACTERS:
                raise PastLimit(f"{place} {ROW_TOO_LONG} A quote that is never closed has this effect too.")
            yield line

    reader = csv.reader(measured(), delimiter=header.separator, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            yield place, cells
            place, length = Place(name, "line", header.lines_above + reader.line_num + 1), 0
    except csv.Error:
        raise UsageError(
            f"{place} has a cell that starts with a double quote and does not end with one. Put the whole cell in "
            'double quotes and double those inside it, as in """Hello"" she said.", or save the rows as JSONL.'
        ) from None


def _header(top: list[str], name: str, columns: Columns) -> _Header:
    headers = [header for separator in SEPARATORS if (header := _naming_a_prompt(top, separator, columns))]
    first_line = next(line for line in top if line.strip()).strip()
    if not headers and columns.prompt_is_optional:  # the header is then the first line
        above = [line.strip() for line in top].index(first_line)
        separator = max(SEPARATORS, key=first_line.count)
        headers = [_Header(above, separator, next(csv.reader([first_line], delimiter=separator)), [])]
    if not headers:
        if len(words := re.findall(r"\w[\w -]*", first_line)) > MAX_COLUMNS:
            raise PastLimit(f"{name} {TOO_MANY_COLUMNS}")
        raise UsageError(f"{name} {columns.no_prompt(words)}")
    header = min(headers, key=lambda header: header.lines_above)
    if len(header.cells) > MAX_COLUMNS:
        raise PastLimit(f"{name} {TOO_MANY_COLUMNS}")
    if _is_inside_a_table(header, columns):
        raise UsageError(
            f"{name}, line {header.lines_above + 1} names a prompt column, but the lines above it look like rows. "
            f"If the header is {first_line[:80]!r}, name its prompt with --prompt-column. "
            "If those lines are titles, remove them."
        )
    return header


def _naming_a_prompt(top: list[str], separator: str, columns: Columns) -> _Header | None:
    reader = csv.reader(top, delimiter=separator, skipinitialspace=True)
    above: list[list[str]] = []
    lines_above = 0
    for cells in reader:
        if any(plain_name(cell) in columns.starters for cell in cells[:MAX_COLUMNS]):
            return _Header(lines_above, separator, cells, above)
        if len(cells) > MAX_COLUMNS:
            break
        above.append([cell.strip() for cell in cells])
        lines_above = reader.line_num
    return None


def _is_inside_a_table(header: _Header, columns: Columns) -> bool:
    """Whether this is a row with a cell that happens to say `question`, rather than a header below titles."""
    width = len(header.cells)
    rows = [cells for cells in header.above if len(cells) >= width and sum(map(bool, cells)) >= min(width, 2)]
    if not rows:
        return False
    if any(_NUMBER.fullmatch(cell.strip()) for cell in header.cells):
        return True
    set_apart = not any(header.above[-1])
    surely_names = width == 1 or any(plain_name(cell) in columns.answers for cell in header.cells)
    signs_of_a_header = (set_apart, surely_names, len(rows) == 1)
    return sum(signs_of_a_header) < 2
