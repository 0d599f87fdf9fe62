"""What supervised and preference training read: one tokenized row."""

from dataclasses import dataclass

from megarl.datum import Datum


@dataclass(frozen=True, eq=False)
class Example:
    """Each datum holds arrays (int32 ids, a bool mask) and a `prompt_length` of at least 1, with no target before it.

    A conversation has several sequences only where the template rewrites earlier turns. A pair has two, the chosen
    and the rejected, with the same `prompt_length` and the same tokens before it, unless they differ in their very
    first token and it is 1. For a reward model, a side ends with the token at which its score is read. That is its only
    target, and lies in the prompt if the side is the beginning of the other.
    """

    row: int
    sequences: tuple[Datum, ...]
    margin: float = 0.0
