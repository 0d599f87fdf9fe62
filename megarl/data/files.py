"""The parts that data comes in: a file, a table of the `datasets` library, or a list."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path, PurePath
from typing import Any, Protocol

from megarl.data.columns import Columns
from megarl.data.csv_rows import csv_rows
from megarl.data.json_rows import json_rows
from megarl.data.python_rows import python_rows
from megarl.data.row_location import Rows
from megarl.errors import UsageError
from megarl.text_files import COMPRESSIONS, read_chunks

TEXT_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")
SUFFIXES = (*TEXT_SUFFIXES, ".parquet")


class Part(Protocol):
    def rows(self) -> Rows: ...

    def fingerprint(self) -> str: ...


def file_format(name: str) -> tuple[str, str] | None:
    """Returns the suffixes of the format and of the compression, if a file of this name can be read."""
    path = PurePath(name.lower())
    if path.suffix in COMPRESSIONS and (inner := PurePath(path.stem).suffix) in TEXT_SUFFIXES:
        return inner, path.suffix
    return (path.suffix, "") if path.suffix in SUFFIXES else None


def fingerprint_of(rows: Rows) -> str:
    digest = hashlib.sha256()
    for _, row in rows:
        digest.update(repr(row).encode(errors="replace"))
    return digest.hexdigest()


@dataclass
class File:
    name: str
    path: Path
    columns: Columns

    def rows(self) -> Rows:
        known = file_format(self.name)
        if known is None:
            raise UsageError(
                f"{self.name}: the name must end in one of {', '.join(SUFFIXES)}. "
                f"A text file may add one of {', '.join(COMPRESSIONS)}."
            )
        suffix, compression = known
        if suffix == ".parquet":
            from megarl.data.arrow_rows import parquet_rows

            return parquet_rows(self.path, self.name)
        chunks = read_chunks(self.path, self.name, compression)
        if suffix in (".csv", ".tsv"):
            return csv_rows(chunks, self.name, self.columns)
        return json_rows(chunks, self.name, self.path.stat().st_size)

    def fingerprint(self) -> str:
        """Hashes the bytes before compression, since a compressed file also holds the time of its making."""
        with COMPRESSIONS.get(PurePath(self.name).suffix.lower(), open)(self.path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()


class _KnownByRows:
    def fingerprint(self: Part) -> str:
        return fingerprint_of(self.rows())


@dataclass
class Table(_KnownByRows):
    name: str
    dataset: Any

    def rows(self) -> Rows:
        from megarl.data.arrow_rows import BATCH_ROWS, arrow_rows

        if self.dataset.format["type"] == "custom":  # its transform makes the rows
            return python_rows(self.dataset, self.name)
        return arrow_rows(self.dataset.with_format("arrow").iter(BATCH_ROWS), self.name)


@dataclass
class RowList(_KnownByRows):
    name: str
    items: Sequence[Any]

    def rows(self) -> Rows:
        return python_rows(self.items, self.name)


@dataclass
class Joined(_KnownByRows):
    """Several parts end to end, or a slice of that."""

    parts: Sequence[Part]
    start: int = 0
    stop: int | None = None

    def rows(self) -> Rows:
        return islice(chain.from_iterable(part.rows() for part in self.parts), self.start, self.stop)
