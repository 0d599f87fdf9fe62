"""CSV and TSV rows. Every cell is text. The header is the line that names a prompt column."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from megarl.config.input_size_limits import MAX_COLUMNS, MAX_ROW_CHARACTERS, ROW_TOO_LONG, TOO_MANY_COLUMNS
from megarl.data.columns import ANSWER_COLUMNS, Columns, plain_name
from megarl.data.lines import split_lines
from megarl.data.row_location import RowLocation, Rows
from megarl.errors import PastLimit, UsageError

HEADER_WITHIN_LINES = 20
SEPARATORS = ",;\t|"
_DECIMAL_COMMA = re.compile(r"-?\d+,(\d\d?|\d{4,})|-?\d{1,3}([.\s]\d{3})+,\d+")


def csv_rows(chunks: Iterator[str], name: str, columns: Columns) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW_CHARACTERS))
    lines = split_lines(chunks, name)
    top = list(islice(lines, HEADER_WITHIN_LINES))
    if not "".join(top).strip():
        return
    skipped, separator = _find_header(top, name, columns)
    # A header with spaces after its separators shows that such spaces are no part of the cells.
    skips_spaces = not columns.verbatim or f"{separator} " in top[skipped]
    records = _records(chain(top[skipped:], lines), name, separator, skipped, skips_spaces)
    names = [cell.strip() for cell in next(records)[1]]
    if len(names) > MAX_COLUMNS:
        raise PastLimit(f"{name} {TOO_MANY_COLUMNS}")
    if twice := [column for column, count in Counter(names).items() if column and count > 1]:
        raise UsageError(f"{name} has two columns named {twice[0]}. Rename one.")
    prompts = {column for column in names if plain_name(column) in columns.prompts}
    texts = prompts | {column for column in names if plain_name(column) in (*columns.verbatim, columns.teacher_prompt)}
    answers = [column for column in names if plain_name(column) in ANSWER_COLUMNS and column not in texts]
    for place, cells in records:
        if not "".join(cells).strip("` \t") or [cell.strip() for cell in cells] == names:
            continue  # an empty row, the fence of a code block, or the header of a file that was joined on
        if "".join(cells[len(names) :]).strip():
            raise UsageError(
                f"{place} has {len(cells)} cells under {len(names)} column names. "
                f"Put text that holds {separator!r} in double quotes."
            )
        row = {
            column: (cell if column in texts else cell.strip()).replace("\r\n", "\n")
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


def _records(
    lines: Iterable[str], name: str, separator: str, skipped: int, skips_spaces: bool
) -> Iterator[tuple[RowLocation, list[str]]]:
    """Yields each record's cells, with the line that it starts on."""
    place = RowLocation(name, "line", skipped + 1)
    length = 0

    def measured() -> Iterator[str]:
        nonlocal length
        for line in lines:
            if (length := length + len(line)) > MAX_ROW_CHARACTERS:
                raise PastLimit(f"{place} {ROW_TOO_LONG} A quote that is never closed has this effect too.")
            yield line

    reader = csv.reader(measured(), delimiter=separator, skipinitialspace=skips_spaces, strict=True)
    try:
        for cells in reader:
            yield place, cells
            place = RowLocation(name, "line", skipped + reader.line_num + 1)
            length = 0
    except csv.Error:
        raise UsageError(
            f"{place} has a cell that starts with a double quote and does not end with one. Put the whole cell in "
            'double quotes and double those inside it, as in """Hello"" she said.", or save the rows as JSONL.'
        ) from None


def _find_header(top: list[str], name: str, columns: Columns) -> tuple[int, str]:
    """Returns the number of lines above the header, and the separator that makes a prompt column one of its cells."""
    first, first_line = next((at, line.strip()) for at, line in enumerate(top) if line.strip())
    if found := [header for separator in SEPARATORS for header in _headers(top, separator, columns)]:
        at, separator, could_be_a_row = min(found, key=lambda header: header[0])
        if could_be_a_row:
            raise UsageError(
                f"{name}, line {at + 1} names a prompt column, but the lines above it look like rows. "
                f"If the header is {first_line[:80]!r}, name its prompt with --prompt-column. "
                "If those lines are titles, remove them."
            )
        return at, separator
    if not columns.prompt_is_optional:
        raise UsageError(f"{name} {columns.no_prompt(re.findall(r'\w[\w -]*', first_line))}")
    used = [separator for separator in SEPARATORS if separator in re.sub('"[^"]*"', "", first_line)]
    if len(used) > 1:
        raise UsageError(
            f"{name}, line {first + 1}: either {used[0]!r} or {used[1]!r} could separate the column names. "
            "Put the names in double quotes."
        )
    return first, used[0] if used else ","


def _headers(top: list[str], separator: str, columns: Columns) -> Iterator[tuple[int, str, bool]]:
    """Yields each record that names a prompt column: the lines above it, the separator, and whether it may be a row."""
    reader = csv.reader(top, delimiter=separator, skipinitialspace=True)
    above: list[list[str]] = []
    at = 0
    for cells in reader:
        names = {plain_name(cell) for cell in cells[:MAX_COLUMNS]}
        if not names.isdisjoint(columns.starters):
            yield at, separator, names.isdisjoint(columns.answers) and _is_table(above, len(cells))
        if len(cells) > MAX_COLUMNS:
            return
        above = [*above, cells] if "".join(cells).strip() else []
        at = reader.line_num


def _is_table(records: list[list[str]], width: int) -> bool:
    """Whether records end like a table of this width. One filled cell is a title, unless it is one of a column."""
    if width == 1:
        return len(records) > 1
    return bool(records) and len(records[-1]) >= width and sum(bool(cell.strip()) for cell in records[-1]) > 1
