"""A worker's parent process. It runs none of the user's code, so it is still there to clean up after it."""

import contextlib
import ctypes
import os
import signal
import sys
from pathlib import Path

CHECK_SECONDS = 0.2
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_WAKING = {signal.SIGTERM, signal.SIGCHLD}


def main(descriptor: int, owner: int) -> int:
    signal.pthread_sigmask(signal.SIG_BLOCK, _WAKING)
    worker = fork_kept()
    if not worker:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _WAKING)
        from megarl.workers.serve import serve

        serve(descriptor)
    # The connection stays open here, so its end tells the owner that everything below this process has gone.
    status = _wait(worker, owner)
    kill_descendants()
    return status if status >= 0 else 128 - status


def fork_kept() -> int:
    """As `os.fork`, and this process becomes the child's keeper."""
    # Linux hands a subreaper the orphans among its descendants, whatever session they have moved to.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    child = os.fork()
    if not child:
        os.setpgid(0, 0)  # code that signals its own group must not reach the keeper
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    return child


def _wait(worker: int, owner: int) -> int:
    """Until the worker ends, or its owner does or says so. Returns the worker's exit status."""
    while os.getppid() == owner:
        woken = signal.sigtimedwait(_WAKING, CHECK_SECONDS)
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == worker:
                return os.waitstatus_to_exitcode(ended[1])
        if woken and woken.si_signo == signal.SIGTERM:
            break
    return -signal.SIGKILL


def kill_descendants() -> None:
    """Each child that dies leaves its own children to this process, until there are none."""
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
    sys.exit(main(int(sys.argv[1]), int(sys.argv[2])))
