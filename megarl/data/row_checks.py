"""A data set's rows, checked one by one. Nothing here needs a tokenizer or imports torch."""

import hashlib
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megarl import images
from megarl.config.data import DataSettings, GivenRows
from megarl.data.files import File, Part
from megarl.data.image_columns import holds_an_image, located
from megarl.data.row_location import RowLocation
from megarl.data.row_schemas import Row, RowReader
from megarl.data.sources import Source, open_source
from megarl.errors import PastLimit, UsageError, collecting

MAX_PROBLEMS = 5
QUICK_LOOK_SECONDS = 1.0


@dataclass
class DatasetStats:
    rows: int = 0
    fingerprint: str = ""
    columns: set[str] = field(default_factory=set)
    answers: int = 0
    first_without_answer: str = ""
    teacher_prompts: int = 0
    equal_teacher_prompts: int = 0  # those that are the row's own prompt
    first_without_teacher_prompt: str = ""
    first_with_images: str = ""
    unread_image_column: str = ""  # of a row that marks an image and was read as having none
    missing_images: int = 0  # rows that mark an image and have none. To a model for text alone, the mark is text
    first_missing_image: str = ""
    image_files: str = ""  # a digest of their paths, sizes and times
    ends: list[int] = field(default_factory=list)  # for each source, the rows in it and in those before it


@dataclass
class RawDataset:
    names: Sequence[str | GivenRows]
    split: str
    setting: str
    settings: DataSettings

    def __post_init__(self) -> None:
        self.reader = RowReader(self.settings)
        self._sources: list[Source] = []

    def files(self) -> list[Source]:
        """Opens one source for each name."""
        if not self._sources:
            problems: list[str] = []
            sources = []
            for name in self.names:
                with collecting(problems):
                    sources.append(open_source(name, self.split, self.setting, self.reader.columns))
            if problems:
                raise UsageError(*problems)
            self._sources = sources
        return self._sources

    def rows(self) -> Iterator[tuple[RowLocation, Row]]:
        """Yields the rows of a data set that has been validated."""
        return ((place, self.read(place, raw)) for source in self.files() for place, raw in source.rows())

    def read(self, place: RowLocation, raw: Any) -> Row:
        row = self.reader.read(raw)
        return row._replace(images=tuple(located(source, place) for source in row.images)) if row.images else row

    def validate(self) -> DatasetStats:
        """Checks every row's form, and returns the counts and the fingerprint."""
        stats = DatasetStats()
        digest = hashlib.sha256()
        problems: list[str] = []
        for source in self.files():
            before = stats.rows
            for part in source.parts.values():
                with collecting(problems):
                    self._validate_part(part, stats, problems)
                    if not problems:
                        digest.update(part.fingerprint().encode())
                if len(problems) >= MAX_PROBLEMS:
                    break
            if stats.rows == before and not problems:
                problems.append(f"{self.setting} {source.name} has no rows.")
            stats.ends.append(stats.rows)
        if self.settings.answer_column and stats.rows and not stats.answers:
            problems.append(f"No row of {self.setting} has a value in --answer-column {self.settings.answer_column}.")
        if self.settings.image_column and self.setting == "--data" and not stats.first_with_images and not problems:
            problems.append(f"No row of {self.setting} has an image in --image-column {self.settings.image_column}.")
        if problems:
            raise UsageError(*problems)
        stats.fingerprint = digest.hexdigest()
        stats.columns.update(name for names in self.reader.aliases for name in names)
        stats.columns.update(alias for aliases in self.reader.aliases.values() for _, alias in aliases)
        return stats

    def check_limits(self) -> None:
        """Looks briefly at the text files for input past a limit. Other problems are left to validation."""
        ends: float | None = None  # counted from the first row, before which a JSON array is read whole
        for name in self.names:
            if not isinstance(name, str) or not os.path.isfile(name) or name.lower().endswith(".parquet"):
                continue
            place = ""
            try:
                for at, raw in File(name, Path(name), self.reader.columns).rows():
                    place = f"{at} "
                    for source in self.read(at, raw).images:
                        images.check(source)
                    place = ""
                    ends = ends or time.monotonic() + QUICK_LOOK_SECONDS
                    if time.monotonic() > ends:
                        return
            except PastLimit as error:
                raise UsageError(f"{place}{error}") from None
            except UsageError:
                continue

    def _validate_part(self, part: Part, stats: DatasetStats, problems: list[str]) -> None:
        seen = set()
        for place, raw in part.rows():
            try:
                row = self.read(place, raw)
                for source in row.images:
                    images.check(source)
            except UsageError as error:
                if str(error) not in seen:  # a missing column is reported once, not for each row
                    problems.append(f"{place} {error}")
                seen.add(str(error))
                if len(seen) >= MAX_PROBLEMS:
                    return
                continue
            stats.rows += 1
            if row.images:
                stats.first_with_images = stats.first_with_images or str(place)
                files = [(path, os.stat(path)) for path in row.images if isinstance(path, str)]
                stamps = [(path, found.st_size, found.st_mtime_ns) for path, found in files]
                stats.image_files = images.digest(repr((stats.image_files, stamps)).encode())
            elif row.has_mark:
                stats.missing_images += 1
                stats.first_missing_image = stats.first_missing_image or str(place)
                unread = (name for name, value in row.columns.items() if holds_an_image(value))
                stats.unread_image_column = stats.unread_image_column or next(unread, "")
            stats.answers += row.answer is not None
            if row.answer is None and not stats.first_without_answer:
                stats.first_without_answer = str(place)
            stats.teacher_prompts += row.teacher_content is not None
            stats.equal_teacher_prompts += row.teacher_content == row.content
            if row.teacher_content is None and not stats.first_without_teacher_prompt:
                stats.first_without_teacher_prompt = str(place)
