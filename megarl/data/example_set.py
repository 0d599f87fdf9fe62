"""A data set of supervised examples or preference pairs, tokenized once across the ranks. No torch."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from megarl.console import progress
from megarl.data.chat_template import Template
from megarl.data.example_rows import ExampleReader
from megarl.data.example_store import INDEX, Examples, join_parts, write_part
from megarl.data.example_tokenizer import Dropped, DropReason, ExampleTokenizer, OfflineMethod
from megarl.data.reward_format import reward_format
from megarl.data.row_checks import DatasetStats
from megarl.data.token_cache import CachedDataset
from megarl.errors import UsageError
from megarl.examples import Example

if TYPE_CHECKING:
    from megarl.runtime.ranks import RankGroup

# Raise this whenever the same rows and settings would give other examples, so that an older cache is not used.
CACHE_FORMAT = 1


@dataclass
class ExampleSet(CachedDataset):
    method: OfflineMethod
    max_tokens: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self.reader = ExampleReader(self.settings, pairs=self.method != "sft")

    def tokenized(
        self,
        stats: DatasetStats,
        template: Template,
        vocab: int,
        cache: Path,
        ranks: "RankGroup",
        *,
        end_tokens: list[int],
        pad_token: int | None,
    ) -> Examples:
        """Collective. Returns the examples, tokenizing them into `cache` unless they are there."""
        specials = [sorted(end_tokens), pad_token, template.tokenizer.eos_token, template.tokenizer.bos_token]
        version = [self.method, CACHE_FORMAT, self.max_tokens, stats.ends, *specials]
        folder = self._cache_folder(cache, stats, template, version)

        def write() -> None:
            tokenizer = ExampleTokenizer(template, self.method, self.max_tokens, end_tokens, pad_token)
            write_part(folder, ranks.rank, self._share(tokenizer, vocab, stats.rows, ranks))

        self._fill_cache(folder / INDEX, ranks, write, lambda: join_parts(folder, ranks.size, stats.ends))
        weights = self.settings.data_weights if self.setting == "--data" else []
        examples = Examples(folder, self.settings.shuffle, weights)
        examples.reward_format = reward_format(template, examples.forms)
        if not len(examples):
            raise self._all_dropped(self.setting, examples)
        for name, weight, numbers in zip(self.names, weights, examples.sources, strict=False):
            if weight and not numbers:
                raise self._all_dropped(f"{self.setting} {name}", examples)
        return examples

    def _share(
        self, tokenizer: ExampleTokenizer, vocab: int, rows: int, ranks: "RankGroup"
    ) -> Iterator[tuple[Example | None, str]]:
        """Yields this rank's rows, as `write_part` takes them."""
        everything = enumerate(found for source in self.files() for found in source.rows())
        reasons = self._reasons()
        with progress("tokenizing", rows) as advance:
            for number, (place, raw) in islice(everything, ranks.rank, None, ranks.size):
                advance(ranks.size)
                try:
                    row = self.read(place, raw)
                    sequences = tokenizer.sequences(row)
                except Dropped as dropped:
                    yield None, reasons[dropped.reason][0]
                    continue
                except UsageError as error:
                    raise UsageError(f"{place} {error}") from None
                if max(datum.ids.max() for datum in sequences) >= vocab:
                    raise UsageError(f"{place} gives a token that the model lacks. Is this the model's own tokenizer?")
                yield Example(number, sequences, row.answer.margin), tokenizer.form_of(row)

    def _reasons(self) -> dict[DropReason, tuple[str, str]]:
        """Returns each reason's wording, and its fix."""
        return {
            DropReason.TOO_LONG: (
                f"they are longer than --max-tokens {self.max_tokens}",
                "Raise --max-tokens, or for images lower --max-pixels.",
            ),
            DropReason.NO_TARGET: (
                "they have nothing to train on",
                "Each needs an assistant's message that is neither empty nor left out by its weight or loss, "
                "or two tokens of plain text.",
            ),
            DropReason.IDENTICAL: (
                "their chosen and rejected sides are identical",
                "The sides must differ in something that the chat template shows.",
            ),
        }

    def _all_dropped(self, what: str, examples: Examples) -> UsageError:
        found = [(reason, fix) for reason, fix in self._reasons().values() if reason in examples.dropped]
        reasons = ", or ".join(reason for reason, _ in found)
        return UsageError(f"All rows in {what} were left out: {reasons}. {' '.join(fix for _, fix in found)}")
