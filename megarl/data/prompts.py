"""A data set, tokenized once across the ranks into a cache that each rank reads on demand."""

import io
import pickle
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import batched, islice, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megarl.console import progress
from megarl.data.chat_template import Content, Template
from megarl.data.prompt_order import Epochs, Mixture
from megarl.data.row_checks import DatasetStats
from megarl.data.row_schemas import Row
from megarl.data.token_cache import MAX_CHARACTERS_PER_TOKEN, CachedDataset, writing_cache
from megarl.errors import UsageError
from megarl.images import MARK, ImageInput
from megarl.runtime.ranks import RankGroup
from megarl.trajectories import Prompt

# Raise this whenever the same rows and settings would give other prompts, so that an older cache is not used.
CACHE_FORMAT = 5
BATCH_ROWS = 256

PlacedRows = dict[int, tuple[str, Row]]  # by number, each with its place for messages


class Limit(NamedTuple):
    flag: str
    tokens: int

    def __str__(self) -> str:
        return f"{self.flag} {self.tokens}"


class DataSet(CachedDataset):
    def tokenized(
        self, stats: DatasetStats, template: Template, vocab: int, cache: Path, ranks: RankGroup
    ) -> "Prompts":
        """Collective. Returns the prompts, tokenizing them into `cache` unless they are there."""
        folder = self._cache_folder(cache, stats, template, CACHE_FORMAT)
        self._fill_cache(
            folder / "index.npy",
            ranks,
            write_part=lambda: self._write_part(folder, template, vocab, stats.rows, ranks),
            join_parts=lambda: _join_indexes(folder, ranks.size),
        )
        weights = self.settings.data_weights if self.setting == "--data" else []
        prompts = Prompts(folder, self.settings.shuffle, stats.ends, weights)
        if not len(prompts):
            raise self._all_overlong(self.setting)
        for name, weight, numbers in zip(self.names, weights, prompts.sources, strict=False):
            if weight and not numbers:
                raise self._all_overlong(f"{self.setting} {name}")
        return prompts

    def _all_overlong(self, what: str) -> UsageError:
        teachers = f"or the teacher's than {self._teacher_limit}, " if self.settings.teacher_prompt_column else ""
        return UsageError(
            f"Every prompt in {what} is longer than {self._limit}, {teachers}"
            "template and images included. Raise it, or for images lower --max-pixels."
        )

    def _write_part(self, folder: Path, template: Template, vocab: int, rows: int, ranks: RankGroup) -> None:
        """Index rows are (row, part, offset or -1 if dropped, overlong, overlong for the teacher)."""
        rank = ranks.rank
        index = []
        everything = enumerate(found for source in self.files() for found in source.rows())
        path = folder / f"{rank}.pickle"
        with writing_cache(path), path.open("wb") as part, progress("tokenizing", rows) as advance:
            for batch in batched(islice(everything, rank, None, ranks.size), BATCH_ROWS):
                parsed = {}
                for row, (place, raw) in batch:
                    try:
                        parsed[row] = (str(place), self.read(place, raw))
                    except UsageError as error:
                        raise UsageError(f"{place} {error}") from None
                prompts, overlong = self._prompts(parsed, template, vocab, self._limit)
                for_teacher = self._as_read_by_teacher(parsed)
                teachers, overlong_for_teacher = self._prompts(for_teacher, template, vocab, self._teacher_limit)
                entries = []
                for row in parsed:
                    kept = row in prompts and (row in teachers or row not in for_teacher)
                    entries.append(
                        (row, rank, part.tell() if kept else -1, row in overlong, row in overlong_for_teacher)
                    )
                    if kept:
                        pickle.dump(replace(prompts[row], teacher=teachers.get(row)), part)
                index.append(np.array(entries, dtype=np.int64))
                advance(len(batch) * ranks.size)
        _save(folder / f"{rank}.npy", np.concatenate([np.zeros((0, 5), dtype=np.int64), *index]))

    @property
    def _limit(self) -> Limit:
        return Limit("--max-prompt-tokens", self.settings.max_prompt_tokens)

    @property
    def _teacher_limit(self) -> Limit:
        return Limit("--max-teacher-prompt-tokens", self.settings.teacher_prompt_limit)

    def _as_read_by_teacher(self, rows: PlacedRows) -> PlacedRows:
        """Returns the rows that have a prompt for the teacher, with that in place of their own."""
        return {
            number: (f"{place}, column {self.settings.teacher_prompt_column},", row._replace(content=content))
            for number, (place, row) in rows.items()
            if (content := row.teacher_content) is not None
        }

    def _prompts(
        self, rows: PlacedRows, template: Template, vocab: int, limit: Limit
    ) -> tuple[dict[int, Prompt], set[int]]:
        """Returns the prompts that --overlong-prompts keeps, by row, and the rows that were above the limit."""
        contents = []
        texts = []
        for place, row in rows.values():
            try:
                contents.append(template.with_system(row.content))
                text = template.render(contents[-1], row.columns)
            except UsageError as error:
                raise UsageError(f"{place} {error}") from None
            texts.append(text if row.images else text[-MAX_CHARACTERS_PER_TOKEN * (limit.tokens + 1) :])
        encoded = _encoded(template, contents, texts, [place for place, _ in rows.values()])
        prompts = {}
        overlong = set()
        for (number, (place, row)), content, ids in zip(rows.items(), contents, encoded, strict=True):
            ids, images = self._with_images(template, ids, row, place)
            self._check_ids(ids, vocab, place, limit)
            if cut := _cut_at(len(ids) - limit.tokens, images):
                overlong.add(number)
            if not cut or (cut < len(ids) and self.settings.overlong_prompts != "drop"):
                kept = tuple(image.moved(-cut) for image in images if image.start >= cut)
                prompts[number] = Prompt(number, ids[cut:], content, row.answer, row.source, row.columns, kept)
        return prompts, overlong

    @staticmethod
    def _with_images(
        template: Template, ids: list[int], row: Row, place: str
    ) -> tuple[list[int], tuple[ImageInput, ...]]:
        try:
            if template.image_processor and not row.images and not isinstance(row.content, str):
                marks = sum(message["content"].count(MARK) for message in row.content)
                if marks:
                    raise UsageError(f"marks {marks} images in its prompt and has none. Make them equal.")
            return template.with_images(ids, row.images)
        except UsageError as error:
            raise UsageError(f"{place} {error}") from None

    def _check_ids(self, ids: list[int], vocab: int, place: str, limit: Limit) -> None:
        if len(ids) > limit.tokens and self.settings.overlong_prompts == "refuse":
            raise UsageError(
                f"{place} has {len(ids)} tokens, above {limit}. Raise that, or use --overlong-prompts drop or truncate."
            )
        if not ids or max(ids) >= vocab:
            raise UsageError(
                f"{place} gives no tokens, or one that the model lacks. Is this the model's own tokenizer?"
            )


def _encoded(template: Template, contents: list[Content], texts: list[str], places: list[str]) -> list[list[int]]:
    """A batch's ids. A refusal names the row that caused it."""
    try:
        return template.encode(contents, texts)
    except UsageError:
        for content, text, place in zip(contents, texts, places, strict=True):
            try:
                template.encode([content], [text])
            except UsageError as error:
                raise UsageError(f"{place} {error}") from None
        raise


def _cut_at(excess: int, images: tuple[ImageInput, ...]) -> int:
    """Where the kept end of a prompt begins. An image is kept whole or not at all."""
    return next((image.stop for image in images if image.start < excess < image.stop), max(0, excess))


def _save(path: Path, index: np.ndarray) -> None:
    content = io.BytesIO()  # numpy's own writes to a file can fail with no error
    np.save(content, index)
    with writing_cache(path):
        path.write_bytes(content.getbuffer())


def _join_indexes(folder: Path, parts: int) -> None:
    index = np.concatenate([np.load(folder / f"{rank}.npy") for rank in range(parts)])
    _save(folder / "index.npy", index[index[:, 0].argsort()])


class Prompts:
    """The prompts that were kept. `ends` are where the sources end, and with `weights` the stream mixes them."""

    def __init__(self, folder: Path, shuffle: bool, ends: Sequence[int] = (), weights: Sequence[float] = ()) -> None:
        index = np.load(folder / "index.npy", mmap_mode="r")
        kept = index[index[:, 2] >= 0]
        self.folder = folder
        self.overlong = int(index[:, 3].sum())
        self.overlong_for_teacher = int(index[:, 4].sum())
        self.all_rows = len(index)  # dropped ones too
        self.rows = kept[:, 0]
        self.places = kept[:, 1:3]
        self.sources = [range(*bounds) for bounds in pairwise(np.searchsorted(kept[:, 0], [0, *ends]))]
        self.order = Mixture(self.sources, weights, shuffle) if weights else Epochs(range(len(self)), shuffle)
        self.weights = weights

    @property
    def drawn_rows(self) -> np.ndarray:
        """The rows that the stream holds, which are not those of a source with the weight 0."""
        sources = (source for source, weight in zip(self.sources, self.weights, strict=False) if weight)
        return np.concatenate([self.rows[one.start : one.stop] for one in sources]) if self.weights else self.rows

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, number: int) -> Prompt:
        part, offset = self.places[number]
        with (self.folder / f"{part}.pickle").open("rb") as file:
            file.seek(offset)
            return pickle.load(file)

    def __iter__(self) -> Iterator[Prompt]:
        return (self[number] for number in range(len(self)))

    def take(self, position: int, count: int, seed: int) -> list[Prompt]:
        return [self[number] for number in self.order.take(position, count, seed)]
