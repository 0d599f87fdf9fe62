"""One sandbox, seen from outside: it starts, runs programs or tests, and ends with all that is in it."""

import contextlib
import marshal
import os
import re
import signal
import subprocess
import tempfile
import threading
from functools import cache
from pathlib import Path
from typing import Any

from megarl.errors import RunError, UsageError
from megarl.process_settings import HIDDEN_PATHS_VARIABLE, SANDBOX_VARIABLE
from megarl.sandbox import launchers
from megarl.sandbox.inside import messages, usage
from megarl.sandbox.records import CHOICE, CHOICES, FunctionTests, Limits, SandboxResult, SandboxUnavailable

# A sandbox that has not finished in this many times its limit, by the clock, is given up. It gets a minute at least.
MAX_SLOWDOWN = 9
MIN_WALL_SECONDS = 60.0
CLOSING_SECONDS = 5.0
TOLERANCE = 1e-6  # for an expected float: absolute up to 1, and relative above

# Under root, each sandbox runs as this user plus its process id, so that Linux counts its processes apart.
_FIRST_USER = 2_100_000_000
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_MODULES = ("messages", "restrictions", "usage", "values", "remote", "programs", "first_process")  # each after its own
_BOOTSTRAP = """
import marshal, sys
sys.path[:] = filter(None, sys.path)
modules, settings = marshal.load(sys.stdin.buffer)
sys.modules["_sandbox"] = package = type(sys)("_sandbox")
for name, code in modules:
    sys.modules["_sandbox." + name] = module = type(sys)("_sandbox." + name)
    module.__package__ = "_sandbox"
    setattr(package, name, module)
    exec(code, vars(module))
module.main(settings)
"""


class Sandbox:
    """A context manager. Entering raises `SandboxUnavailable`; a `RunError` after that may be a program's doing."""

    def __init__(self, limits: Limits, total_seconds: float | None = None, choice: str = "") -> None:
        """`total_seconds` is for all programs or tests together. `choice` is a value of --sandbox: the job's if ""."""
        self.limits = limits
        self.total_seconds = total_seconds or limits.seconds
        self.choice = choice or os.environ.get(SANDBOX_VARIABLE) or "auto"
        if not CHOICE.fullmatch(self.choice):
            raise UsageError(f"--sandbox or ${SANDBOX_VARIABLE} is {self.choice}, and must be {CHOICES}.")
        self._wall_seconds = max(MAX_SLOWDOWN * self.total_seconds, MIN_WALL_SECONDS)
        self._was_killed = False
        self._process: Any = None

    def __enter__(self) -> "Sandbox":
        with contextlib.ExitStack() as self._cleanup:
            try:
                self._start(self._launcher())
            except (RunError, OSError) as error:
                raise SandboxUnavailable(f"--sandbox {self.choice} does not start: {error}") from None
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def run(self, code: str, stdin: str | bytes = "", prints_last_value: bool = False) -> SandboxResult:
        """Run a program in a fresh process. Programs of one sandbox share its files."""
        self._send((_as_bytes(code), _as_bytes(stdin), prints_last_value))
        stdout, stderr, status, limit = self._receive()
        status = status or (-signal.SIGKILL if limit else 0)
        return SandboxResult(stdout.decode(errors="replace"), stderr.decode(errors="replace"), status, limit)

    def passes(self, solution: list[str], tests: FunctionTests) -> bool:
        """Return whether the solution's sources pass all the tests. This ends the sandbox."""
        self._send("tests")
        self._send(vars(tests) | {"solution": solution, "tolerance": TOLERANCE})
        return self._receive() == len(tests.tests) + len(tests.calls)

    def _launcher(self) -> launchers.Launcher:
        kind, _, image = self.choice.partition(":")
        if kind == "none":
            folder = tempfile.TemporaryDirectory(prefix="megarl-", ignore_cleanup_errors=True)
            return launchers.bare(self._cleanup.enter_context(folder))
        if kind == "apptainer":
            return launchers.apptainer(image)
        private = (os.getcwd(), *filter(None, os.environ.get(HIDDEN_PATHS_VARIABLE, "").split(os.pathsep)))
        return launchers.bubblewrap(_bytes_in(self.limits.disk_mib), private)

    def _start(self, launcher: launchers.Launcher) -> None:
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(
            [*launcher.command, "-c", _BOOTSTRAP],
            bufsize=0,
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            cwd="/",
            env=launcher.environment,
            start_new_session=True,
        )
        self._deadline = threading.Timer(self._wall_seconds, self._kill)
        self._deadline.daemon = True
        self._cleanup.callback(self._close)
        self._deadline.start()
        settings = {
            "folder": launcher.folder,
            "isolated": launcher.isolated,
            "packages": launcher.packages,
            "user": _FIRST_USER + self._process.pid if launcher.drops_root else 0,
            "launcher_threads": launcher.own_threads,
            "seconds": self.limits.seconds,
            "total_seconds": self.total_seconds,
            "processes": int(self.limits.processes),
            "memory_bytes": _bytes_in(self.limits.memory_mib),
            "disk_bytes": _bytes_in(self.limits.disk_mib),
            "output_bytes": _bytes_in(self.limits.output_mib),
        }
        with contextlib.suppress(BrokenPipeError):  # `_receive` says why
            start = marshal.dumps((_modules(compiled=launcher.runs_this_python), settings))
            messages.write_all(self._process.stdin.fileno(), start)
        self._receive()

    def _send(self, message: Any) -> None:
        with contextlib.suppress(BrokenPipeError):  # `_receive` says why
            messages.send(self._process.stdin.fileno(), marshal.dumps(message))

    def _receive(self) -> Any:
        try:
            return marshal.loads(messages.receive(self._process.stdout.fileno()))
        except EOFError:
            lines = _COLOUR.sub("", self._process.stderr.read().decode(errors="replace")).strip().splitlines()
        if self._was_killed:
            raise RunError(f"the sandbox did not finish in {self._wall_seconds:g} s. Is the machine overloaded?")
        self._kill()  # with no sandbox, its children may still run
        raise RunError(lines[-1][:300] if lines else f"the sandbox ended with exit status {self._process.wait()}")

    def _kill(self) -> None:
        """Kill the launcher's child, and then its group. It cannot itself kill a child that has changed user."""
        self._was_killed = True
        if self._process.returncode is not None:
            return
        launcher = self._process.pid
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            for child in usage.children_of(f"/proc/{launcher}/task/{launcher}"):
                os.kill(child, signal.SIGKILL)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(launcher, signal.SIGKILL)

    def _close(self) -> None:
        """Close the first process's input, on which it kills all others and ends, and wait for that."""
        self._deadline.cancel()
        self._process.stdin.close()
        last_resort = threading.Timer(CLOSING_SECONDS, self._kill)
        last_resort.start()
        self._process.wait()
        last_resort.cancel()
        self._process.stdout.close()
        self._process.stderr.close()


@cache
def _modules(compiled: bool) -> list[tuple[str, Any]]:
    """Return the modules that run inside, as sources or, for this interpreter, as the code that is quicker to start."""
    sources = {name: Path(messages.__file__).with_name(f"{name}.py").read_text("utf-8") for name in _MODULES}
    return [
        (name, compile(source, f"<sandbox {name}>", "exec", dont_inherit=True, optimize=2) if compiled else source)
        for name, source in sources.items()
    ]


def _as_bytes(text: str | bytes) -> bytes:
    return text.encode(errors="replace") if isinstance(text, str) else bytes(text)


def _bytes_in(mib: float) -> int:
    return max(1, int(mib * 2**20))
