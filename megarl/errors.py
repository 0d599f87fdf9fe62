"""Errors whose message is all that the user needs, so they are shown without a traceback."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path


class UsageError(Exception):
    """Bad input. Each problem names its cause and its fix."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        return "\n".join([f"{len(self.problems)} problems:", *(f"  - {problem}" for problem in self.problems)])


class PastLimit(UsageError):
    """Input that is larger or deeper than the manual allows."""


class MisuseError(UsageError):
    """A script's call is wrong. Every rank raises it, so a script may catch it and go on."""


class Damaged(UsageError):
    """A checkpoint's file is not as it was written. Whoever knows the run folder adds what to do."""

    def __init__(self, file: Path, state: str = "is damaged: it is not as it was written") -> None:
        super().__init__(f"The checkpoint file {file} {state}. Restore it if you have a good copy.")
        self.file = file
        self.state = state

    def __reduce__(self) -> tuple[type, tuple[Path, str]]:
        return Damaged, (self.file, self.state)


class RunError(Exception):
    """A run that started has to stop."""


@contextmanager
def collecting(problems: list[str]) -> Iterator[None]:
    """Add the block's problems to a list and carry on, so that one message can hold them all."""
    try:
        yield
    except UsageError as error:
        problems.extend(error.problems)


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or nothing."""
    near = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {near[0]}?" if near else ""


def first_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0]


@contextmanager
def writing(path: object) -> Iterator[None]:
    """Names the file in the error of a failed write, which the OS does not once the file is open."""
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Cannot write {path}: {error.strerror or first_line(error)}. Make room or allow writing there, and run "
            "the same command; it resumes from the last checkpoint."
        ) from None
