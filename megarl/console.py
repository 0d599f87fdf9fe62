"""Messages for the user, which only rank 0 prints. All other output can be sent to a log file."""

import logging
import os
import re
import shutil
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import IO, Any, TextIO

from tqdm import tqdm

from megarl.errors import writing

LOG_LINE_SECONDS = 60
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")

_streams: dict[str, TextIO] = {}
_censors: list[Callable[[str], str]] = []


def _stream(name: str) -> TextIO:
    return _streams.get(name) or getattr(sys, name)


def _is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def printable(text: str) -> str:
    """Escapes control characters, so that a model's or a file's text cannot change the terminal's state."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


@contextmanager
def censoring(censor: Callable[[str], str]) -> Iterator[None]:
    """Passes every message inside the block through `censor`."""
    _censors.append(censor)
    try:
        yield
    finally:
        _censors.pop()


def censored(text: str) -> str:
    for censor in _censors:
        text = censor(text)
    return text


def say(text: str) -> None:
    if _is_first_rank():
        print(printable(censored(text)), file=_stream("stdout"), flush=True)


def warn(text: str) -> None:
    if _is_first_rank():
        complain(f"Warning: {text}")


def complain(text: str) -> None:
    """Prints an error, on whichever rank calls it."""
    print(printable(censored(text)), file=_stream("stderr"), flush=True)


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


@contextmanager
def progress(name: str, total: int) -> Iterator[Callable[[int], Any]]:
    """A bar on a terminal. In a log, one plain line a minute."""
    if _is_first_rank() and _stream("stderr").isatty():
        shape = "{desc} {percentage:3.0f}% |{bar:30}| {n_fmt}/{total_fmt}, {remaining} left"
        with tqdm(total=total, desc=name, file=_stream("stderr"), leave=False, delay=0.5, bar_format=shape) as bar:
            yield lambda count: bar.update(min(count, total - bar.n))
        return
    started = last_printed = time.monotonic()
    done = 0

    def advance(count: int) -> None:
        nonlocal done, last_printed
        done += count
        if (now := time.monotonic()) - last_printed > LOG_LINE_SECONDS and 0 < done < total:
            last_printed = now
            say(f"  {name}: {done} of {total}, about {duration((now - started) * (total - done) / done)} left")

    yield advance


@contextmanager
def python_output_restored() -> Iterator[None]:
    """Inside `diverted`, lets a script's `print` through again. The libraries' loggers keep their own streams."""
    with redirect_stdout(_stream("stdout")), redirect_stderr(_stream("stderr")):
        yield


@contextmanager
def muffled() -> Iterator[None]:
    """For tools with no log folder: Megatron warns on import about kernels that they do not use."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)


@contextmanager
def diverted(to_stderr: bool = False) -> Iterator[Callable[[Path], None]]:
    """Catch all other output, C libraries' too. It waits in a temporary file until given its log's path."""

    def point_at(file: IO[Any]) -> None:
        for stream, descriptor in ((sys.stdout, 1), (sys.stderr, 2)):
            stream.flush()
            os.dup2(file.fileno(), descriptor)

    def move_to(path: Path) -> None:
        with writing(path):
            path.parent.mkdir(exist_ok=True)
            with path.open("ab") as log:
                point_at(log)
                early.seek(0)
                shutil.copyfileobj(early, log)

    for name, descriptor in (("stdout", 1), ("stderr", 2)):
        _streams[name] = os.fdopen(os.dup(descriptor), "w", buffering=1, errors="backslashreplace")
    with tempfile.TemporaryFile() as early:
        point_at(_streams["stderr"] if to_stderr else early)
        try:
            yield move_to
        finally:
            for name, descriptor in (("stdout", 1), ("stderr", 2)):
                with suppress(OSError):  # a full disk, which the job's own error names
                    getattr(sys, name).flush()
                with _streams.pop(name) as stream:
                    os.dup2(stream.fileno(), descriptor)
