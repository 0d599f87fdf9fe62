"""Short-lived processes, each forked in milliseconds from a worker that has loaded the user's code once."""

import contextlib
import os
import pickle
import select
import signal
import socket
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, NoReturn

from megarl.workers.protocol import MAX_SECONDS
from megarl.workers.supervisor import CHECK_SECONDS, fork_supervised, kill_descendants
from megarl.workers.worker import Crashed, TimedOut, Worker

MAX_PRINTED_BYTES = 1 << 20  # of one process, in the log
CLEANUP_SECONDS = 1.0  # for a process to tidy up, once its owner has hung up

Serve = Callable[[Connection], None]


class _ExitStatus(NamedTuple):
    status: int


class ForkServer:
    """Forks processes from one worker, in which `build()` makes the function that each fork runs. Thread-safe."""

    def __init__(self, build: Callable[[], Serve], grace: float = 0.0) -> None:
        """Start the worker. A fork gets `grace` more seconds to clean up when its owner disconnects or dies."""
        self._grace = grace
        self._build = build
        self._lock = threading.Lock()
        self._closed = False
        self._start()

    def _start(self) -> None:
        self._control, theirs = socket.socketpair()
        with theirs:
            self._worker = Worker(partial(_ForkService, self._build, theirs.fileno()), (theirs.fileno(),), self._grace)
        self._worker.call("fork_on_request", CLEANUP_SECONDS + self._grace, seconds=MAX_SECONDS)

    def fork(self) -> "ForkedProcess":
        """Start a new process. Raise what `build` raised, if it did."""
        ours, theirs = socket.socketpair()
        with ours, theirs, self._lock:
            if self._closed:
                raise Crashed("its job has ended")
            if self._worker.ended:
                self._control.close()
                self._start()
            self._worker.ready.result()
            with contextlib.suppress(OSError):  # the first request reports it
                socket.send_fds(self._control, [b"f"], [theirs.fileno()])
            return ForkedProcess(Connection(ours.detach()))

    def close(self) -> None:
        """Stop the worker, and wait until every fork has ended, with all that it started."""
        self._closed = True
        self._worker.stop()
        self._control.close()


class ForkedProcess:
    """The owner's connection to one fork."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def request(self, message: Any, seconds: float) -> Any:
        """Sends a message and waits for one. After `TimedOut` or `Crashed` the process is gone."""
        try:
            # Not `send`: its buffer stays in the traceback of a failure, and Python 3.12 crashes on collecting that.
            self._connection.send_bytes(pickle.dumps(message))
            answer = self._connection.recv() if self._connection.poll(min(seconds, MAX_SECONDS)) else TimedOut
        except (EOFError, OSError, pickle.UnpicklingError):
            self.end()
            raise Crashed("its process crashed") from None
        if answer is TimedOut:
            self.end()
            raise TimedOut("it was stuck and was killed")
        if isinstance(answer, _ExitStatus):
            self.end()
            how = f"killed by signal {-answer.status}" if answer.status < 0 else f"with exit status {answer.status}"
            raise Crashed(f"its process crashed, {how}")
        return answer

    def end(self) -> None:
        """Close the connection, on which the supervisor kills the process and all that it started."""
        self._connection.close()


class _ForkService:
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
        Connection(descriptor).send(_ExitStatus(status))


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
