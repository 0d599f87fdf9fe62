"""Where a checkpoint keeps its language model, and what else it holds."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from megarl.families.weight_spec import EMBEDDING, HEAD


class Spelling(NamedTuple):
    pattern: str  # of a tensor that only files with these names have
    names: "TensorNames"


@dataclass(frozen=True)
class TensorNames:
    body: str = "model."  # the prefix of the embedding, the layers and the last norm
    head: str = HEAD
    # Pairs of prefixes, where Transformers' module has another path than the model's release stores. The first counts.
    modules: tuple[tuple[str, str], ...] = ()
    saved_as: tuple[tuple[str, str], ...] = ()  # other prefixes that are found in files, each with the one it means
    module_parts: tuple[tuple[str, str], ...] = ()  # like `modules`, for parts in the middle of a name
    stored_parts: tuple[tuple[str, str], ...] = ()  # parts of plain names, each with what the model's files have for it
    engine_parts: tuple[tuple[str, str], ...] = ()  # parts of plain names, each with what vLLM's class has for it
    untrained: str = ""  # a pattern for tensors that no block uses, which are handed on unchanged
    keeps_stacks: bool = False  # whether experts that are stored stacked are exported so, and not one by one
    other_spelling: Spelling | None = None  # which a model keeps, if its files have it

    @property
    def embedding(self) -> str:
        return self.placed(EMBEDDING)

    def placed(self, key: str) -> str:
        """The stored name of a tensor that a plain language model calls `key`."""
        if key == HEAD:
            return self.head
        for plain, own in self.stored_parts:
            key = key.replace(plain, own)
        return self.body + key.removeprefix("model.") if key.startswith("model.") else key

    def stored(self, key: str) -> str:
        """Returns a tensor's stored name, from any of its spellings."""
        for in_module, stored in self.module_parts:
            key = key.replace(in_module, stored)
        return next(
            (new + key.removeprefix(old) for old, new in self.saved_as + self.modules if key.startswith(old)), key
        )

    def in_module(self, key: str) -> str:
        """Returns the path that Transformers' model has for a stored name."""
        for in_module, stored in self.module_parts:
            key = key.replace(stored, in_module)
        return next((old + key.removeprefix(new) for old, new in self.modules if key.startswith(new)), key)

    def in_engine(self, name: str) -> str:
        """Returns vLLM's name for a parameter that its plain language models call `name`."""
        for plain, own in self.engine_parts:
            name = name.replace(plain, own)
        return name

    def is_untrained(self, key: str) -> bool:
        return bool(self.untrained and re.match(self.untrained, key))


def later_layers(first: int, count: int | None) -> str:
    """Returns the pattern of the heads that predict several tokens, which are stored as at least one further layer."""
    return rf"model\.layers\.({'|'.join(map(str, range(first, first + (count or 1))))})\."
