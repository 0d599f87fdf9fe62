"""The folder into which the ranks tokenize a data set, each a share, and which a later start finds again."""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from megarl.config.data import DataSettings, GivenRows
from megarl.data.chat_template import Template
from megarl.data.row_checks import DatasetStats, RawDataset
from megarl.errors import UsageError, collecting, first_line

if TYPE_CHECKING:  # it imports torch, and a data set's limits are checked before that
    from megarl.runtime.ranks import RankGroup

# No tokenizer averages this many characters a token, so a longer text is overlong without being tokenized whole.
MAX_CHARACTERS_PER_TOKEN = 256


class CachedDataset(RawDataset):
    def _cache_folder(self, cache: Path, stats: DatasetStats, template: Template, version: object) -> Path:
        """Returns the folder for these rows and settings. `version` is whatever else decides the tokens."""
        tokenizer = template.tokenizer
        texts = [template.system, template.custom, tokenizer.chat_template, tokenizer.get_vocab()]
        texts += [list(template.tools.items()), self.reader.text_is_chat]
        texts += ["with the tested function's name"] * self.reader.needs_tests
        texts += [template.image_processor and template.image_processor.recipe, stats.image_files]
        settings = {name: getattr(self.settings, name) for name in DataSettings.model_fields if "data" not in name}
        recipe = json.dumps([version, stats.fingerprint, *texts, settings], sort_keys=True, default=str)
        return cache / self.setting.lstrip("-") / hashlib.sha256(recipe.encode()).hexdigest()[:16]

    def _fill_cache(
        self, index: Path, ranks: "RankGroup", write_part: Callable[[], None], join_parts: Callable[[], None]
    ) -> None:
        """Collective. Unless the cache is there, each rank writes its part, and the first joins them into `index`."""

        def finish() -> None:
            with writing_cache(index):
                join_parts()
                index.with_name("stamp").write_bytes(_stamp(index))

        if ranks.run_on_first(lambda: _begin(index)):
            self._check_ranks_agree(ranks)
            problems: list[str] = []
            with collecting(problems):
                write_part()
            ranks.raise_problems(problems)
            ranks.run_on_first(finish)

    def _check_ranks_agree(self, ranks: "RankGroup") -> None:
        """Collective. Each rank tokenizes a share of its own copy of the rows that were given from Python."""
        if ranks.size == 1 or not any(isinstance(name, GivenRows) for name in self.names):
            return
        fingerprints: list[str] = []
        problems: list[str] = []
        with collecting(problems):
            for name, source in zip(self.names, self.files(), strict=True):
                if isinstance(name, GivenRows):
                    fingerprints += [part.fingerprint() for part in source.parts.values()]
        ranks.raise_problems(problems)
        if any(theirs != fingerprints for theirs in ranks.all_gather(fingerprints)):
            raise UsageError(
                f"The ranks were given different rows as {self.setting}. "
                "Give each the whole data set in the same order, with a seed for any shuffle."
            )


@contextmanager
def writing_cache(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(
            f"Cannot write the tokenized prompts to {path}: {error.strerror or first_line(error)}. "
            "Make room there and allow writing, or choose another --out; then run the same command."
        ) from None


def _begin(index: Path) -> bool:
    """Whether the cache has to be written. If so, this makes an empty folder for it, in place of any other."""
    folder = index.parent
    with writing_cache(folder):
        with suppress(FileNotFoundError):
            if index.with_name("stamp").read_bytes() == _stamp(index):
                return False
        shutil.rmtree(folder.parent, ignore_errors=True)
        folder.mkdir(parents=True)
    return True


def _stamp(index: Path) -> bytes:
    """Loading a pickle can run code, so a cache that came with a download is made anew. No copy keeps this time."""
    return str(index.stat().st_ctime_ns).encode()
