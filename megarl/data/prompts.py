"""A data set, checked row by row and tokenized once across the ranks into a cache that each rank reads on demand."""

import hashlib
import json
import pickle
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import batched, islice
from pathlib import Path

import numpy as np

from megarl.config.data import DataSettings
from megarl.console import progress
from megarl.data.files import DataFile
from megarl.data.rows import RowReader
from megarl.data.template import Template
from megarl.errors import UsageError, collecting
from megarl.runtime import world
from megarl.samples import Prompt

BATCH_ROWS = 256
MAX_PROBLEMS = 5
# No tokenizer averages this many characters a token, so a longer prompt is overlong without being tokenized whole.
MAX_CHARACTERS_PER_TOKEN = 256


@dataclass
class Survey:
    rows: int = 0
    fingerprint: str = ""
    columns: set[str] = field(default_factory=set)
    answers: int = 0
    first_without_answer: str = ""


@dataclass
class DataSet:
    names: list[str]
    split: str
    setting: str
    settings: DataSettings

    def __post_init__(self) -> None:
        self.reader = RowReader(self.settings)

    def files(self) -> list[DataFile]:
        problems: list[str] = []
        files = []
        for name in self.names:
            with collecting(problems):
                files.append(DataFile(name, self.split, self.setting, self.reader.prompt_columns))
        if problems:
            raise UsageError(*problems)
        return files

    def survey(self) -> Survey:
        """Check every row's form. This needs no tokenizer."""
        survey, digest = Survey(), hashlib.sha256()
        problems: list[str] = []
        for file in self.files():
            before = survey.rows
            with collecting(problems):
                self._survey_file(file, survey, problems)
                if survey.rows == before and not problems:
                    raise UsageError(f"{self.setting} {file.name} has no rows.")
                digest.update(file.fingerprint().encode())
        if self.settings.answer_column and survey.rows and not survey.answers:
            problems.append(f"No row of {self.setting} has a value in --answer-column {self.settings.answer_column}.")
        if problems:
            raise UsageError(*problems)
        survey.fingerprint = digest.hexdigest()
        survey.columns.update(name for names in self.reader.aliases for name in names)
        survey.columns.update(alias for aliases in self.reader.aliases.values() for _, alias in aliases)
        return survey

    def _survey_file(self, file: DataFile, survey: Survey, problems: list[str]) -> None:
        seen = set()
        for number, raw in file.rows():
            try:
                row = self.reader.read(raw)
            except UsageError as error:
                if str(error) not in seen:  # a missing column is said once, not for each row
                    problems.append(f"{file.where(number)} {error}")
                seen.add(str(error))
                if len(seen) >= MAX_PROBLEMS:
                    return
                continue
            survey.rows += 1
            survey.answers += row.answer is not None
            if row.answer is None and not survey.first_without_answer:
                survey.first_without_answer = file.where(number)

    def tokenized(self, survey: Survey, template: Template, vocab: int, cache: Path) -> "Prompts":
        """Collective."""
        tokenizer = template.tokenizer
        recipe = [survey.fingerprint, template.system, template.custom, tokenizer.chat_template, tokenizer.get_vocab()]
        settings = {name: getattr(self.settings, name) for name in DataSettings.model_fields if "data" not in name}
        key = hashlib.sha256(json.dumps([*recipe, settings], sort_keys=True, default=str).encode()).hexdigest()[:16]
        folder = cache / self.setting.lstrip("-") / key

        def begin() -> bool:
            if (folder / "index.npy").exists():
                return False
            shutil.rmtree(folder.parent, ignore_errors=True)
            folder.mkdir(parents=True)
            return True

        if world.on_first(begin):
            problems: list[str] = []
            with collecting(problems):
                self._write_part(folder, template, vocab, survey.rows)
            world.agree(problems)
            world.on_first(lambda: _join_indexes(folder))
        prompts = Prompts(folder, self.settings.shuffle)
        if not len(prompts):
            raise UsageError(
                f"Every prompt in {self.setting} is longer than --max-prompt-tokens {self.settings.max_prompt_tokens}, "
                "template included. Raise it."
            )
        return prompts

    def _write_part(self, folder: Path, template: Template, vocab: int, rows: int) -> None:
        """Index rows are (row, part, offset or -1 if dropped, overlong)."""
        rank, limit, index = world.rank(), self.settings.max_prompt_tokens, []
        everything = enumerate((file, number, raw) for file in self.files() for number, raw in file.rows())
        with (folder / f"{rank}.pickle").open("wb") as part, progress("tokenizing", rows) as advance:
            for batch in batched(islice(everything, rank, None, world.size()), BATCH_ROWS):
                parsed, contents, texts, entries = [], [], [], []
                for _, (file, number, raw) in batch:
                    parsed.append(self.reader.read(raw))
                    contents.append(template.with_system(parsed[-1].content))
                    try:
                        texts.append(template.render(contents[-1])[-MAX_CHARACTERS_PER_TOKEN * (limit + 1) :])
                    except UsageError as error:
                        raise UsageError(f"{file.where(number)} {error}") from None
                encoded = template.encode(contents, texts)
                for (row, (file, number, _)), one, content, ids in zip(batch, parsed, contents, encoded, strict=True):
                    self._check_ids(ids, vocab, file.where(number))
                    dropped = len(ids) > limit and self.settings.overlong_prompts == "drop"
                    entries.append((row, rank, -1 if dropped else part.tell(), len(ids) > limit))
                    if not dropped:
                        pickle.dump((row, ids[-limit:], content, one.answer, one.source, one.columns), part)
                index.append(np.array(entries, dtype=np.int64))
                advance(len(batch) * world.size())
        np.save(folder / f"{rank}.npy", np.concatenate([np.zeros((0, 4), dtype=np.int64), *index]))

    def _check_ids(self, ids: list[int], vocab: int, where: str) -> None:
        limit = self.settings.max_prompt_tokens
        if len(ids) > limit and self.settings.overlong_prompts == "refuse":
            raise UsageError(
                f"{where} has {len(ids)} tokens, above --max-prompt-tokens {limit}. "
                "Raise that, or use --overlong-prompts drop or truncate."
            )
        if not ids or max(ids) >= vocab:
            raise UsageError(
                f"{where} gives no tokens, or one that the model lacks. Is this the model's own tokenizer?"
            )


def _join_indexes(folder: Path) -> None:
    index = np.concatenate([np.load(folder / f"{rank}.npy") for rank in range(world.size())])
    np.save(folder / "partial.npy", index[index[:, 0].argsort()])
    (folder / "partial.npy").rename(folder / "index.npy")


class Prompts:
    """An endless stream of epochs. A place in it is one number, which is all that a checkpoint needs."""

    def __init__(self, folder: Path, shuffle: bool) -> None:
        index = np.load(folder / "index.npy", mmap_mode="r")
        self.folder, self.shuffle, self.overlong = folder, shuffle, int(index[:, 3].sum())
        self.places = index[index[:, 2] >= 0, 1:3]
        self.orders: dict[tuple[int, int], np.ndarray] = {}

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
        places = (divmod(place, len(self)) for place in range(position, position + count))
        return [self[int(self._order(seed, epoch)[at]) if self.shuffle else at] for epoch, at in places]

    def _order(self, seed: int, epoch: int) -> np.ndarray:
        if (seed, epoch) not in self.orders:
            # A bit generator's raw stream is the same in every numpy release; its shuffles need not be.
            self.orders = {(seed, epoch): np.random.PCG64([seed, epoch]).random_raw(len(self)).argsort(kind="stable")}
        return self.orders[seed, epoch]
