"""Seed the random generators of an episode's process.

Each episode is a fork, so a generator that was made at import would otherwise give all of them the same numbers.
"""

import gc
import random
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import numpy


def find_generators() -> list[Any]:
    """Return every generator of `random`, numpy or torch in this process."""
    objects = gc.get_objects()
    found = [one for one in objects if issubclass(type(one), (random.Random, numpy.random.BitGenerator))]
    if torch := sys.modules.get("torch"):  # the collector tracks only what refers to its generators
        found += {id(one): one for one in gc.get_referents(*objects) if type(one) is torch.Generator}.values()
    return [one for one in found if not isinstance(one, random.SystemRandom)]


def seed_all(seed: int, generators: list[Any]) -> None:
    """Seeds the libraries' own generators, and moves each of `generators` to a stream that depends on the seed."""

    def mixed(output: object) -> int:
        """Mix the seed with a generator's own output, so that two stay apart whatever order they were found in."""
        return random.Random(f"{seed} {output}").getrandbits(63)

    torch = sys.modules.get("torch")
    for generator in generators:
        if isinstance(generator, random.Random):
            generator.seed(mixed(generator.random()))
        elif isinstance(generator, numpy.random.BitGenerator):
            type(generator).__init__(generator, mixed(generator.random_raw()))
        elif torch:
            generator.manual_seed(mixed(torch.rand((), generator=generator, dtype=torch.float64).item()))
    random.seed(seed)
    numpy.random.seed(seed % 2**32)
    if torch:
        torch.default_generator.manual_seed(seed)


@contextmanager
def fixed_entropy(seed: int) -> Iterator[None]:
    """Make new `random.Random()` and `numpy.random.default_rng()` objects take their seeds from this one."""
    tempfile.mktemp()  # makes this process's generator of file names, which must not repeat another's
    source = random.Random(f"entropy {seed}")
    seed_random = random.Random.seed

    def seeded(generator: random.Random, a: Any = None, version: int = 2) -> None:
        seed_random(generator, source.getrandbits(128) if a is None else a, version)

    with (
        patch.object(random.Random, "seed", seeded),
        patch.object(numpy.random.bit_generator, "randbits", source.getrandbits),
    ):
        yield
