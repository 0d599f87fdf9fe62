"""Tokenizing texts that begin alike, such as a conversation's turns with their contexts, without repeating the work."""

import re
from collections.abc import Iterable, Sequence
from itertools import chain

from megarl.data.chat_template import Template
from megarl.data.control_tokens import any_unmarked


class PieceEncoder:
    """Splits rendered chats before their end tokens, across which no token merges, and tokenizes each piece once."""

    def __init__(self, template: Template, end_texts: Iterable[str]) -> None:
        self.template = template
        self.known: dict[str, list[int]] = {}
        splitting = [] if template.plain else [text for text in end_texts if self._splits_at(text)]
        self.boundary = re.compile(f"(?={any_unmarked(splitting).pattern})")

    def forget(self) -> None:
        self.known = {}

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Returns what `Template.encode` would for these rendered chats."""
        split = [[piece for piece in self.boundary.split(text) if piece] for text in texts]
        if new := list(dict.fromkeys(piece for pieces in split for piece in pieces if piece not in self.known)):
            self.known.update(zip(new, self._encode(new), strict=True))
        return [list(chain.from_iterable(map(self.known.__getitem__, pieces))) for pieces in split]

    def continuation(self, text: str) -> list[int]:
        """Returns the ids of a text that follows other tokens, without what a tokenizer adds at a text's start."""
        tokenizer = self.template.tokenizer
        for before in (tokenizer.eos_token or "\n", "\n", "0"):
            start, ids = self._encode([before, before + text])
            if ids[: len(start)] == start and tokenizer.decode(ids) == tokenizer.decode(start) + text:
                return ids[len(start) :]
        start, ids = self._encode([tokenizer.eos_token or "\n", (tokenizer.eos_token or "\n") + text])
        return ids[len(start) :]

    def _encode(self, texts: list[str]) -> list[list[int]]:
        return self.template.encode([[]] * len(texts), texts)

    def _splits_at(self, token: str) -> bool:
        """Whether the text before this token is tokenized as it is alone. Some take in the spaces before them."""
        for before in ("a", "a \n ", token):
            first, second, whole = self._encode([before, f"{token}a", f"{before}{token}a"])
            if first + second != whole:
                return False
        return True
