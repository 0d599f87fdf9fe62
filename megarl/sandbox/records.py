"""What a sandbox is given, and what comes back from it."""

import re
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from megarl.errors import RunError, UsageError

CHOICE = re.compile(r"auto|bubblewrap|none|apptainer:\S.*")
CHOICES = "auto, bubblewrap, apptainer:IMAGE or none"
MAX_LIMIT = 1_000_000


@dataclass(frozen=True)
class Limits:
    """Each is for a program together with all that it starts."""

    seconds: float = 10.0  # of CPU time and sleep, for each test. Waiting for a core is not counted
    memory_mib: int = 1024
    processes: int = 64  # threads included
    disk_mib: int = 64
    output_mib: int = 16  # of standard output, and as much of standard error

    def __post_init__(self) -> None:
        for name in (one.name for one in fields(self)):
            value = getattr(self, name)
            if not isinstance(value, int | float) or isinstance(value, bool) or not 0 < value <= MAX_LIMIT:
                raise UsageError(f"The sandbox's {name} is {value!r:.50}. Give a number above 0, up to {MAX_LIMIT:,}.")


@dataclass(frozen=True)
class SandboxResult:
    """What a program printed, and how it ended."""

    stdout: str
    stderr: str
    returncode: int  # negative for a signal. It is never 0 after a limit
    limit: Literal["", "time", "memory", "processes", "disk", "output"] = ""  # the one for which it was stopped


@dataclass(frozen=True)
class FunctionTests:
    """Tests that call a solution's functions. In their process the fields take effect in this order."""

    definitions: list[str] = field(default_factory=list)  # sources, such as imports
    names: list[str] = field(default_factory=list)  # all that the tests get from the solution
    setup: str = ""
    tests: list[str] = field(default_factory=list)  # sources that raise if they fail
    function: str = ""  # an expression, for what `calls` are made to
    calls: list[tuple[list[Any], list[Any]]] = field(default_factory=list)  # arguments, and right results as JSON


class SandboxUnavailable(RunError):
    """The sandbox did not start, so no program can be the cause."""
