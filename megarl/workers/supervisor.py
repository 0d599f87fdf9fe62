"""Supervise a worker, and kill all that it leaves behind. This parent process runs none of the user's code.

It is run as a script, and imports only the standard library.
"""

import contextlib
import ctypes
import os
import signal
import sys
import time
from pathlib import Path

CHECK_SECONDS = 0.2
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_WAKING = {signal.SIGTERM, signal.SIGCHLD}


def main(owner: int, grace: float, command: list[str]) -> int:
    signal.pthread_sigmask(signal.SIG_BLOCK, _WAKING)
    worker = fork_supervised()
    if not worker:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _WAKING)
        os.execv(command[0], command)
    # The connection stays open here, so its end tells the owner that everything below this process has gone.
    status, was_stopped = _wait(worker, owner)
    if not was_stopped:
        _wait_for_group(worker, grace)
    kill_descendants()
    return status if status >= 0 else 128 - status


def fork_supervised() -> int:
    """Fork as `os.fork` does, and make this process the child's supervisor."""
    # Linux hands a subreaper the orphans among its descendants, whatever session they have moved to.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    child = os.fork()
    if not child:
        os.setpgid(0, 0)  # code that signals its own group must not reach the supervisor
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    return child


def _wait(worker: int, owner: int) -> tuple[int, bool]:
    """Wait until the worker or its owner ends, or TERM comes. Return the exit status, and whether TERM came."""
    while os.getppid() == owner:
        woken = signal.sigtimedwait(_WAKING, CHECK_SECONDS)
        was_stopped = bool(woken and woken.si_signo == signal.SIGTERM)
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == worker:
                return os.waitstatus_to_exitcode(ended[1]), was_stopped
        if was_stopped:
            return -signal.SIGKILL, True
    return -signal.SIGKILL, False


def _wait_for_group(group: int, seconds: float) -> None:
    """Wait until no child is left in the process group, the time is up, or the owner says to stop."""
    deadline = time.monotonic() + seconds
    with contextlib.suppress(ChildProcessError):
        while time.monotonic() < deadline:
            if not os.waitpid(-group, os.WNOHANG)[0] and signal.sigtimedwait({signal.SIGTERM}, CHECK_SECONDS):
                return


def kill_descendants() -> None:
    """Kill all descendants. Each child that dies leaves its own children to this process, until there are none."""
    while children := _children():
        for child in children:
            with contextlib.suppress(ProcessLookupError):
                os.kill(child, signal.SIGKILL)
        for child in children:
            os.waitpid(child, 0)


def _children() -> list[int]:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:  # the usual case, which needs no search
        return []
    children = []
    for file in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):  # the process has ended since it was listed
            _state, parent, *_ = file.read_bytes().rpartition(b")")[2].split()
            if int(parent) == os.getpid():
                children.append(int(file.parent.name))
    return children


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), float(sys.argv[2]), sys.argv[3:]))
