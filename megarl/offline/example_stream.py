"""Which examples each step trains on."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import batched

from megarl.data.example_set import Examples
from megarl.run.length import RunLength
from megarl.runtime.ranks import RankGroup


@dataclass(frozen=True)
class ExampleStream:
    """Only rank 0 holds the order, which takes memory for each example."""

    examples: Examples
    length: RunLength
    seed: int
    ranks: RankGroup

    def take(self) -> list[int]:
        """Collective. Returns the numbers of the next step's examples, and moves the run's position on."""
        progress = self.length.progress
        numbers = self.ranks.run_on_first(lambda: self._next(self.length))
        progress.position += len(numbers)
        return numbers

    def remaining(self) -> Iterator[list[int]]:
        """Yields what `take` will return for the rest of the run, on this rank alone."""
        length = replace(self.length, progress=replace(self.length.progress))
        while not length.finished:
            numbers = self._next(length)
            yield numbers
            length.progress.position += len(numbers)
            length.progress.step += 1

    def _next(self, length: RunLength) -> list[int]:
        count = int(min(length.prompts_per_step, length.prompts_left))
        return [int(number) for number in self.examples.order.take(length.progress.position, count, self.seed)]


def in_order(examples: Examples, batch_size: int) -> Iterator[list[int]]:
    """Yields the numbers of all examples, a batch at a time."""
    return map(list, batched(range(len(examples)), batch_size))
