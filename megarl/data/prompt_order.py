"""The order of the prompts: an endless stream. A place in it is one number, which is all that a checkpoint needs."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import islice

import numpy as np


class Epochs:
    """A run of prompts, gone through again and again. `salt` gives each source of a mixture its own order."""

    def __init__(self, numbers: range, shuffle: bool, salt: tuple[int, ...] = ()) -> None:
        self.numbers = numbers
        self.shuffle = shuffle
        self.salt = salt
        self.orders: dict[tuple[int, int], np.ndarray] = {}

    def take(self, position: int, count: int, seed: int) -> list[int]:
        return [self.at(place, seed) for place in range(position, position + count)]

    def at(self, position: int, seed: int) -> int:
        epoch, at = divmod(position, len(self.numbers))
        if not self.shuffle:
            return self.numbers[at]
        if (seed, epoch) not in self.orders:
            # A bit generator's raw stream is the same in every numpy release; its shuffles need not be.
            keys = np.random.PCG64([seed, epoch, *self.salt]).random_raw(len(self.numbers))
            self.orders = {(seed, epoch): keys.argsort(kind="stable")}
        return self.numbers[self.orders[seed, epoch][at]]


class ComputedEpochs(Epochs):
    """Epochs whose shuffled order is computed for each place, so that it takes no memory however many rows there are.

    The order is a Feistel network over the next power of four, applied again until its result is in range.
    """

    ROUNDS = 8

    def at(self, position: int, seed: int) -> int:
        epoch, at = divmod(position, len(self.numbers))
        if not self.shuffle:
            return self.numbers[at]
        bits = max(2, (len(self.numbers).bit_length() + 1) // 2)
        while True:
            left, right = divmod(at, 1 << bits)
            for round_number in range(self.ROUNDS):
                digest = hashlib.blake2b(f"{seed} {epoch} {self.salt} {round_number} {right}".encode(), digest_size=8)
                mixed = (left + int.from_bytes(digest.digest())) % (1 << bits)
                left = right
                right = mixed
            at = left << bits | right
            if at < len(self.numbers):
                return self.numbers[at]


class Mixture:
    """Sources that take turns by their weights, each through its own epochs.

    A source's prompt k is due at the time (k + 1/2) / share, and the stream is all prompts in order of time. So every
    stretch of it holds each source's share, and any place is found without going through those before it.
    """

    def __init__(
        self, sources: Sequence[range], weights: Sequence[float], shuffle: bool, epochs: type[Epochs] = Epochs
    ) -> None:
        exact = {number: Fraction(str(weight)) for number, weight in enumerate(weights) if weight}
        self.shares = [weight / sum(exact.values()) for weight in exact.values()]
        self.sources = [epochs(sources[number], shuffle, salt=(number + 1,)) for number in exact]

    def take(self, position: int, count: int, seed: int) -> list[int]:
        time = max(0, position - len(self.shares))  # no more than `position` prompts are due by then
        taken = [math.floor(share * time + Fraction(1, 2)) for share in self.shares]
        skipped = position - sum(taken)
        turns = islice(self._turns(taken), skipped, skipped + count)
        return [self.sources[source].at(place, seed) for source, place in turns]

    def _turns(self, taken: list[int]) -> Iterator[tuple[int, int]]:
        """The source of each further prompt, and the place in that source's own stream."""
        due = [(count + Fraction(1, 2)) / share for count, share in zip(taken, self.shares, strict=True)]
        while True:
            source = due.index(min(due))
            yield source, taken[source]
            taken[source] += 1
            due[source] += 1 / self.shares[source]
