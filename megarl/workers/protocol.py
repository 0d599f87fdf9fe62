"""The messages between a worker and the process that owns it."""

from dataclasses import dataclass
from typing import Any, Literal

# The longest wait that every system call accepts: 23 days.
MAX_SECONDS = 2_000_000.0


@dataclass(frozen=True)
class Request:
    number: int
    method: str
    arguments: bytes  # pickled apart, so that arguments that cannot be read fail only their own call
    seconds: float


@dataclass(frozen=True)
class Reply:
    """A call sends `started`, then one of the others. Building the service is call 0."""

    number: int
    kind: Literal["started", "returned", "raised", "refused", "timed out"]
    value: Any = None  # a pickled result, a traceback, or a UsageError's problems
