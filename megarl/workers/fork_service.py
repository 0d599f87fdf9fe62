"""The worker's side of a `ForkServer`: it forks on request, and supervises each fork."""

import contextlib
import os
import select
import signal
import socket
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import NamedTuple, NoReturn

from megarl.workers.supervisor import CHECK_SECONDS, fork_supervised, kill_descendants

MAX_PRINTED_BYTES = 1 << 20  # of one process, in the log

Serve = Callable[[Connection], None]


class ExitStatus(NamedTuple):
    status: int


class ForkService:
    def __init__(self, build: Callable[[], Serve], control: int) -> None:
        self.control = socket.socket(fileno=control)
        self.control.set_inheritable(False)
        self.serve = build()

    def fork_on_request(self, cleanup_seconds: float) -> None:
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that Linux reaps them
        warnings.filterwarnings("ignore", "This process .* is multi-threaded")  # the other thread only waits
        sys.stdout.flush()
        while descriptors := socket.recv_fds(self.control, 1, 1)[1]:
            if not os.fork():
                self.control.close()
                _exit_after(partial(_supervise, self.serve, descriptors[0], cleanup_seconds))
            os.close(descriptors[0])


def _exit_after(work: Callable[[], None]) -> NoReturn:
    try:
        work()
        sys.stdout.flush()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _supervise(serve: Serve, descriptor: int, cleanup_seconds: float) -> None:
    """Start one fork, pass on what it prints, and clean up after it."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.set_inheritable(descriptor, False)
    printed, output = os.pipe()
    if not (child := fork_supervised()):
        os.dup2(output, 1)
        os.dup2(output, 2)
        _exit_after(partial(serve, Connection(descriptor)))
    os.close(output)
    try:
        status = _wait(child, descriptor, printed, cleanup_seconds)
    finally:
        kill_descendants()
    with contextlib.suppress(OSError):
        Connection(descriptor).send(ExitStatus(status))


def _wait(child: int, descriptor: int, printed: int, cleanup_seconds: float) -> int:
    """Relay the child's output until it ends or its time to clean up is over. Return its exit status."""
    watched = select.poll()
    room = MAX_PRINTED_BYTES
    deadline = float("inf")
    pause = CHECK_SECONDS
    watched.register(descriptor, select.POLLHUP)
    watched.register(printed, select.POLLIN)
    while time.monotonic() < deadline:
        ready = dict(watched.poll(1000 * pause))
        if descriptor in ready:
            watched.unregister(descriptor)
            deadline = time.monotonic() + cleanup_seconds
        if printed in ready and (text := os.read(printed, 1 << 16)):
            room -= os.write(2, text[:room])
            if room:
                continue  # what it printed last comes before its end
        elif printed in ready:  # it is ending
            watched.unregister(printed)
            pause = CHECK_SECONDS / 10
        if (ended := os.waitpid(child, os.WNOHANG))[0]:
            return os.waitstatus_to_exitcode(ended[1])
    return -signal.SIGKILL
