"""DPO's reference log-probs. They are computed before training and kept in the run folder."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from megarl import console
from megarl.data.example_set import Examples
from megarl.errors import RunError, writing
from megarl.offline.batch import pack_examples
from megarl.runtime.ranks import RankGroup
from megarl.training.trainer import Trainer

# `check` is 1 less the two log-probs. So a record that was never written, or only in part, does not pass for one.
RECORD = np.dtype([("logprobs", "<f8", 2), ("check", "<f8")])


class ReferenceLogprobs:
    """A file with a record for each pair of a data set, of which only those that the run needs are filled in.

    Only rank 0 touches it, and every method is collective. `key` names all that the values depend on.
    """

    def __init__(self, examples: Examples, folder: Path, key: str, ranks: RankGroup) -> None:
        self.examples = examples
        self.path = folder / f"{key}.bin"
        self.ranks = ranks
        ranks.run_on_first(self._create)

    def __call__(self, numbers: Sequence[int]) -> np.ndarray:
        """Returns the log-probs of these pairs' sides, as [pairs, 2]."""

        def read() -> np.ndarray:
            records = self._records()[list(numbers)]
            if not _is_whole(records).all():
                raise RunError(f"{self.path} changed during the run. Run the same command, which writes it again.")
            return np.array(records["logprobs"])

        return self.ranks.run_on_first(read)

    def count_missing(self, batches: Callable[[], Iterable[list[int]]]) -> int:
        return self.ranks.run_on_first(lambda: sum(map(len, self._missing(batches()))))

    def fill(
        self,
        batches: Callable[[], Iterable[list[int]]],
        trainer: Trainer,
        without_adapters: bool,
        out_of_time: Callable[[], bool],
    ) -> bool:
        """Computes what the batches lack, and returns whether it got through them. Each batch is kept at once.

        A batch is packed as training will pack it, so that a model that equals the reference has a margin of exactly 0.
        """
        missing = self._missing(batches())
        with console.progress("reference log-probs", self.count_missing(batches)) as advance:
            while numbers := self.ranks.run_on_first(lambda: next(missing, [])):
                self._keep(numbers, self._computed(numbers, trainer, without_adapters))
                advance(len(numbers))
                if out_of_time():  # after a batch, so that every start gets further
                    return False
        return True

    def _computed(self, numbers: list[int], trainer: Trainer, without_adapters: bool) -> np.ndarray:
        batch = pack_examples(self.examples.__getitem__, numbers, trainer, are_pairs=True)
        outputs = trainer.forward_packed(batch.micro_batches, without_adapters=without_adapters)
        sums = torch.zeros(2 * len(numbers), dtype=torch.float64)
        for index, logprobs in outputs.items() if trainer.model.reports else ():
            sums[index] = logprobs.double().sum()
        return self.ranks.all_reduce(sums).view(-1, 2).numpy()

    def _missing(self, batches: Iterable[list[int]]) -> Iterator[list[int]]:
        """Yields each batch's pairs that neither the file nor an earlier batch has."""
        known = _is_whole(self._records())
        for batch in batches:
            if numbers := [number for number in dict.fromkeys(batch) if not known[number]]:
                known[numbers] = True
                yield numbers

    def _records(self) -> np.ndarray:
        with writing(self.path):
            return np.memmap(self.path, RECORD, "r")

    def _create(self) -> None:
        with writing(self.path):
            if not self.path.exists():
                shutil.rmtree(self.path.parent, ignore_errors=True)  # those of other data, or of another reference
                self.path.parent.mkdir(parents=True)
                self.path.touch()
            os.truncate(self.path, len(self.examples) * RECORD.itemsize)

    def _keep(self, numbers: list[int], logprobs: np.ndarray) -> None:
        if not np.isfinite(logprobs).all():
            row = self.examples[numbers[int(np.isfinite(logprobs).all(1).argmin())]].row
            raise RunError(f"The reference's log-prob of pair {row + 1} is not finite. Check its weights for NaN.")

        def write() -> None:
            with writing(self.path), self.path.open("r+b") as file:
                for number, sides in zip(numbers, logprobs, strict=True):
                    file.seek(number * RECORD.itemsize)
                    file.write(np.array((sides, 1 - sides.sum()), RECORD).tobytes())

        self.ranks.run_on_first(write)


def _is_whole(records: np.ndarray) -> np.ndarray:
    return np.array(records["check"] == 1 - records["logprobs"].sum(1))
