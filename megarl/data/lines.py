"""A text file's lines, with a limit on their length."""

import io
from collections.abc import Iterable, Iterator

from megarl.config.input_size_limits import MAX_ROW_CHARACTERS, ROW_TOO_LONG
from megarl.data.row_location import RowLocation
from megarl.errors import PastLimit


def split_lines(chunks: Iterable[str], name: str) -> Iterator[str]:
    """Yields each line with its line end. An overlong one is refused before all of it is in memory."""
    last = ""
    count = 0
    for chunk in chunks:
        *whole, last = io.StringIO(last + chunk, newline="").readlines() or [""]
        yield from whole
        count += len(whole)
        if len(last) > MAX_ROW_CHARACTERS:
            raise PastLimit(f"{RowLocation(name, 'line', count + 1)} {ROW_TOO_LONG}")
    if last:
        yield last
