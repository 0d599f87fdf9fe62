"""Rows from files, data set folders and the hub, one at a time."""

import csv
import hashlib
import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import orjson

from megarl.data.rows import ANSWER_COLUMNS, plain_name
from megarl.errors import UsageError, first_line
from megarl.text import not_utf8, open_text

MAX_ROW_CHARACTERS = 1 << 24
SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv")
_DECIMAL_COMMA = re.compile(r"-?\d+,(\d\d?|\d{4,})|-?\d{1,3}([.\s]\d{3})+,\d+")

# Each row comes with its number: its line in a text file, and otherwise its place from 1.
Rows = Iterator[tuple[int, Any]]


class DataFile:
    def __init__(self, name: str, split: str, setting: str, prompt_columns: tuple[str, ...]) -> None:
        self.name, self.path, self.prompt_columns = name, Path(name).expanduser(), prompt_columns
        self.suffix, self.unit, self.dataset = self.path.suffix.lower(), "row", None
        if self.path.is_file():
            if self.suffix not in SUFFIXES:
                raise UsageError(f"{setting} {name}: the name must end in one of {', '.join(SUFFIXES)}.")
        elif not self.path.is_dir() and (self.suffix in SUFFIXES or name.startswith((".", "/", "~"))):
            raise UsageError(f"{setting} {name}: no such file or folder.")
        else:
            self.dataset = _load_dataset(name, self.path, split, setting)

    def where(self, number: int) -> str:
        return f"{self.name}, {self.unit} {number}"

    def fingerprint(self) -> str:
        if self.dataset is None:
            with self.path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        digest = hashlib.sha256()  # of the rows, since the library's own changes with the folder's path
        for _, row in self.rows():
            digest.update(repr(row).encode(errors="replace"))
        return digest.hexdigest()

    def rows(self) -> Rows:
        try:
            if self.dataset is not None:
                batches = self.dataset.with_format("arrow").iter(1024)
                yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
            elif self.suffix == ".parquet":
                yield from self._parquet()
            else:
                yield from self._csv() if self.suffix in (".csv", ".tsv") else self._json()
        except UnicodeError:
            raise not_utf8(self.path) from None
        except OSError as error:
            raise UsageError(f"Cannot read {self.name}: {first_line(error)}.") from None

    def _parquet(self) -> Rows:
        import pyarrow.parquet

        try:
            batches = pyarrow.parquet.ParquetFile(self.path).iter_batches(1024)
            yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
        except pyarrow.ArrowException as error:
            raise UsageError(f"{self.name} is not a whole Parquet file: {first_line(error)}") from None

    def _json(self) -> Rows:
        with open_text(self.path) as file:
            lines = (line.strip() for line in iter(lambda: file.readline(MAX_ROW_CHARACTERS), ""))
            first = next(filter(None, lines), "")
            file.seek(0)
            if first.startswith("[") or first == "{":  # one document rather than one on each line
                document = self._parse(file.read(), 1)
                yield from enumerate(document if isinstance(document, list) else [document], 1)
                return
            self.unit = "line"
            for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS), ""), 1):
                if len(line) == MAX_ROW_CHARACTERS:
                    raise UsageError(f"{self.where(number)} is longer than {MAX_ROW_CHARACTERS:,} characters.")
                if line := line.lstrip("\ufeff").strip():  # joined files keep their byte order marks
                    yield number, self._parse(line, number)

    def _parse(self, text: str, line: int) -> Any:
        try:
            return orjson.loads(text)
        except ValueError:
            try:
                return json.loads(text)  # slower, but takes NaN, as Python and pandas write it
            except (json.JSONDecodeError, RecursionError) as error:
                line += getattr(error, "lineno", 1) - 1
                reason = getattr(error, "msg", "nested too deeply")
                raise UsageError(f"{self.name}, line {line} is not valid JSON: {reason}.") from None

    def _csv(self) -> Rows:
        self.unit = "line"
        csv.field_size_limit(MAX_ROW_CHARACTERS)
        with open_text(self.path, newline="") as file:
            skipped, separator = self._find_header(list(islice(file, 20)))
            file.seek(0)
            reader = csv.reader(islice(file, skipped, None), delimiter=separator, skipinitialspace=True, strict=True)
            try:
                header = [name.strip() for name in next(reader, [])]
                if twice := [name for name in header if name and header.count(name) > 1]:
                    raise UsageError(f"{self.name} has two columns named {twice[0]}. Rename one.")
                for cells in reader:
                    number = skipped + reader.line_num
                    if not "".join(cells).strip("` \t") or [cell.strip() for cell in cells] == header:
                        continue
                    if "".join(cells[len(header) :]).strip():
                        raise UsageError(
                            f"{self.where(number)} has {len(cells)} cells under {len(header)} column names. "
                            f"Put text that holds {separator!r} in double quotes."
                        )
                    yield number, {n: self._cell(n, c, number) for n, c in zip(header, cells, strict=False) if n}
            except csv.Error as error:
                raise UsageError(f"{self.where(skipped + reader.line_num)} is not valid CSV: {error}.") from None

    def _cell(self, column: str, text: str, number: int) -> str:
        if plain_name(column) in self.prompt_columns:
            if text.strip().lower() in ("total", "grand total"):
                raise UsageError(f"{self.where(number)} looks like a spreadsheet's total, not a prompt. Remove it.")
            return text.replace("\r\n", "\n")
        if plain_name(column) in ANSWER_COLUMNS and _DECIMAL_COMMA.fullmatch(text.strip()):
            raise UsageError(
                f"{self.where(number)}: the {column} {text} may have a decimal comma. "
                "Write a number as 1234.5, or a list with a space after each comma."
            )
        return text.replace("\r\n", "\n").strip()

    def _find_header(self, lines: list[str]) -> tuple[int, str]:
        """The first line that names a prompt column, and the separator that makes it do so."""
        for number, line in enumerate(lines):
            for separator in ",;\t|":
                if any(plain_name(name.strip().strip('"')) in self.prompt_columns for name in line.split(separator)):
                    return number, separator
        return 0, max(",;\t|", key=(lines or [""])[0].count)


def _load_dataset(name: str, path: Path, split: str, setting: str) -> Any:
    import datasets

    try:
        if not (path / "state.json").exists() and not (path / "dataset_dict.json").exists():
            source, _, subset = (str(path), "", "") if path.is_dir() else name.partition(":")
            return datasets.load_dataset(source, subset or None, split=split)
        saved = datasets.load_from_disk(str(path))
        if isinstance(saved, dict) and split not in saved:
            raise ValueError(f"its splits are {', '.join(saved)}")
        return saved[split] if isinstance(saved, dict) else saved
    except Exception as error:  # the library raises many kinds
        raise UsageError(
            f"{setting} {name}: cannot read its {split} split ({first_line(error)}). "
            "Give a file, a data set's folder, or a hub id as NAME or NAME:SUBSET."
        ) from None
