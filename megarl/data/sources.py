"""What one value of --data stands for: a file, a pattern, a folder, a hub id, or rows given from Python."""

import glob
import os
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from megarl.config.data import GivenRows
from megarl.data.columns import Columns
from megarl.data.files import File, Part, RowList, Table, file_format
from megarl.data.row_location import Rows
from megarl.errors import UsageError


@dataclass
class Source:
    name: str
    parts: dict[str, Part]  # by name. Only a pattern has several, as if each match had been given by name

    def rows(self) -> Rows:
        return chain.from_iterable(part.rows() for part in self.parts.values())


def open_source(given: str | GivenRows, split: str, setting: str, columns: Columns) -> Source:
    name = str(given)
    if isinstance(given, GivenRows):
        return Source(name, {name: _given_part(given, split, setting)})
    if GivenRows.is_name(name):
        raise UsageError(f"{setting} {name} was given from Python, and is not stored. Give {setting} again.")
    names = [name]
    expanded = os.path.expanduser(name)
    if set(name) & set("*?[") and not os.path.exists(expanded):
        names = sorted(glob.glob(expanded, recursive=True))
        names = [match for match in names if os.path.isfile(match)] or names  # ** also matches the files' folders
        if not names:
            raise UsageError(f"{setting} {name}: no file matches this pattern.")
    return Source(name, {match: _named_part(match, split, setting, columns) for match in names})


def _named_part(name: str, split: str, setting: str, columns: Columns) -> Part:
    path = os.path.expanduser(name)
    if os.path.isfile(path):
        return File(name, Path(path), columns)
    if not name or (not os.path.isdir(path) and (file_format(name) or name.startswith((".", "/", "~")))):
        raise UsageError(f"{setting} {name}: no such file or folder.")
    from megarl.data.hf_datasets import open_split  # the library is slow to import

    return open_split(name, split, setting, columns)


def _given_part(given: GivenRows, split: str, setting: str) -> Part:
    name = f"{setting} {given}"
    rows = given.rows
    if isinstance(rows, list | tuple):
        return RowList(name, rows)
    if isinstance(rows, Mapping) and split not in rows:
        raise UsageError(f"{name} has no {split} split. Give one of its splits: {', '.join(rows)}.")
    return Table(name, rows[split] if isinstance(rows, Mapping) else rows)
