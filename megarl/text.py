"""Reading the user's text files, however an editor saved them."""

import codecs
from pathlib import Path
from typing import TextIO

from megarl.errors import UsageError


def open_text(path: Path, newline: str | None = None) -> TextIO:
    """UTF-8 with or without a byte order mark, or UTF-16 with one."""
    with path.open("rb") as file:
        wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return path.open(encoding="utf-16" if wide else "utf-8-sig", newline=newline)


def not_utf8(path: Path) -> UsageError:
    with path.open("rb") as file:
        bad = (number for number, line in enumerate(file, 1) if line.decode(errors="ignore").encode() != line)
        return UsageError(f"{path}, line {next(bad, 1)}: this is not UTF-8 text. Save the file as UTF-8.")


def read_text(path: Path, setting: str, max_bytes: int) -> str:
    if not path.is_file():
        raise UsageError(f"{setting} {path}: no such file.")
    if path.stat().st_size > max_bytes:
        raise UsageError(f"{setting} {path} is larger than {max_bytes >> 20} MiB. Is it the right file?")
    try:
        with open_text(path) as file:
            return file.read()
    except UnicodeError:
        raise not_utf8(path) from None
    except OSError as error:
        raise UsageError(f"Cannot read {setting} {path}: {error.strerror}.") from None
