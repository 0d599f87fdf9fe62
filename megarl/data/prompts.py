"""A data set, tokenized once across the ranks into a cache that each rank reads on demand."""

import io
import pickle
from collections.abc import Iterator, Sequence
from itertools import batched, islice, pairwise
from pathlib import Path

import numpy as np

from megarl.console import progress
from megarl.data.chat_template import Content, Template
from megarl.data.prompt_order import Epochs, Mixture
from megarl.data.row_checks import DatasetStats
from megarl.data.row_location import RowLocation
from megarl.data.row_schemas import Row
from megarl.data.token_cache import MAX_CHARACTERS_PER_TOKEN, CachedDataset, writing_cache
from megarl.errors import UsageError
from megarl.images import MARK, ImageInput
from megarl.runtime.ranks import RankGroup
from megarl.trajectories import Prompt

# Raise this whenever the same rows and settings would give other prompts, so that an older cache is not used.
CACHE_FORMAT = 4
BATCH_ROWS = 256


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
        return UsageError(
            f"Every prompt in {what} is longer than --max-prompt-tokens {self.settings.max_prompt_tokens}, "
            "template and images included. Raise it, or for images lower --max-pixels."
        )

    def _write_part(self, folder: Path, template: Template, vocab: int, rows: int, ranks: RankGroup) -> None:
        """Index rows are (row, part, offset or -1 if dropped, overlong)."""
        rank = ranks.rank
        limit = self.settings.max_prompt_tokens
        index = []
        everything = enumerate(found for source in self.files() for found in source.rows())
        path = folder / f"{rank}.pickle"
        with writing_cache(path), path.open("wb") as part, progress("tokenizing", rows) as advance:
            for batch in batched(islice(everything, rank, None, ranks.size), BATCH_ROWS):
                parsed = []
                contents = []
                texts = []
                entries = []
                for _, (place, raw) in batch:
                    try:
                        parsed.append(self.read(place, raw))
                        contents.append(template.with_system(parsed[-1].content))
                        text = template.render(contents[-1], parsed[-1].columns)
                    except UsageError as error:
                        raise UsageError(f"{place} {error}") from None
                    texts.append(text if parsed[-1].images else text[-MAX_CHARACTERS_PER_TOKEN * (limit + 1) :])
                encoded = _encoded(template, contents, texts, [place for _, (place, _) in batch])
                for (row, (place, _)), one, content, ids in zip(batch, parsed, contents, encoded, strict=True):
                    ids, images = self._with_images(template, ids, one, place)
                    self._check_ids(ids, vocab, place)
                    cut = _cut_at(len(ids) - limit, images)
                    dropped = cut == len(ids) or (cut > 0 and self.settings.overlong_prompts == "drop")
                    entries.append((row, rank, -1 if dropped else part.tell(), len(ids) > limit))
                    if not dropped:
                        kept = tuple(image.moved(-cut) for image in images if image.start >= cut)
                        pickle.dump((row, ids[cut:], content, one.answer, one.source, one.columns, kept), part)
                index.append(np.array(entries, dtype=np.int64))
                advance(len(batch) * ranks.size)
        _save(folder / f"{rank}.npy", np.concatenate([np.zeros((0, 4), dtype=np.int64), *index]))

    @staticmethod
    def _with_images(
        template: Template, ids: list[int], row: Row, place: RowLocation
    ) -> tuple[list[int], tuple[ImageInput, ...]]:
        try:
            if template.image_processor and not row.images and not isinstance(row.content, str):
                marks = sum(message["content"].count(MARK) for message in row.content)
                if marks:
                    raise UsageError(f"marks {marks} images in its prompt and has none. Make them equal.")
            return template.with_images(ids, row.images)
        except UsageError as error:
            raise UsageError(f"{place} {error}") from None

    def _check_ids(self, ids: list[int], vocab: int, place: RowLocation) -> None:
        limit = self.settings.max_prompt_tokens
        if len(ids) > limit and self.settings.overlong_prompts == "refuse":
            raise UsageError(
                f"{place} has {len(ids)} tokens, above --max-prompt-tokens {limit}. "
                "Raise that, or use --overlong-prompts drop or truncate."
            )
        if not ids or max(ids) >= vocab:
            raise UsageError(
                f"{place} gives no tokens, or one that the model lacks. Is this the model's own tokenizer?"
            )


def _encoded(
    template: Template, contents: list[Content], texts: list[str], places: list[RowLocation]
) -> list[list[int]]:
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
        self.places = kept[:, 1:3]
        self.sources = [range(*bounds) for bounds in pairwise(np.searchsorted(kept[:, 0], [0, *ends]))]
        self.order = Mixture(self.sources, weights, shuffle) if weights else Epochs(range(len(self)), shuffle)

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, number: int) -> Prompt:
        part, offset = self.places[number]
        with (self.folder / f"{part}.pickle").open("rb") as file:
            file.seek(offset)
            return Prompt(*pickle.load(file))

    def __iter__(self) -> Iterator[Prompt]:
        return (self[number] for number in range(len(self)))

    def take(self, position: int, count: int, seed: int) -> list[Prompt]:
        return [self[number] for number in self.order.take(position, count, seed)]
