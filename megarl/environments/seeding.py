"""Seed the random generators of an episode's process.

Each episode is a fork, so a generator that was made at import would otherwise give all of them the same numbers.
"""

import gc
import importlib
import importlib.util
import random
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any
from unittest.mock import patch


@cache
def _numpy_random() -> Any:
    """Return numpy.random, imported before the user's code can, or None under a --python that has no numpy."""
    return importlib.util.find_spec("numpy") and importlib.import_module("numpy.random")


def find_generators() -> list[Any]:
    """Return every generator of `random`, numpy or torch in this process."""
    objects = gc.get_objects()
    kinds = (random.Random, _numpy_random().BitGenerator) if _numpy_random() else (random.Random,)
    found = [one for one in objects if issubclass(type(one), kinds)]
    if torch := sys.modules.get("torch"):  # the collector tracks only what refers to its generators
        found += {id(one): one for one in gc.get_referents(*objects) if type(one) is torch.Generator}.values()
    return [one for one in found if not isinstance(one, random.SystemRandom)]


def seed_all(seed: int, generators: list[Any]) -> None:
    """Seeds the libraries' own generators, and moves each of `generators` to a stream that depends on the seed."""

    def mixed(output: object) -> int:
        """Mix the seed with a generator's own output, so that two stay apart whatever order they were found in."""
        return random.Random(f"{seed} {output}").getrandbits(63)

    torch = sys.modules.get("torch")
    numpy_random = _numpy_random()
    for generator in generators:
        if isinstance(generator, random.Random):
            generator.seed(mixed(generator.random()))
        elif numpy_random and isinstance(generator, numpy_random.BitGenerator):
            type(generator).__init__(generator, mixed(generator.random_raw()))
        elif torch:
            generator.manual_seed(mixed(torch.rand((), generator=generator, dtype=torch.float64).item()))
    random.seed(seed)
    if numpy_random:
        numpy_random.seed(seed % 2**32)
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

    with patch.object(random.Random, "seed", seeded), ExitStack() as patches:
        if numpy_random := _numpy_random():
            patches.enter_context(patch.object(numpy_random.bit_generator, "randbits", source.getrandbits))
        yield
