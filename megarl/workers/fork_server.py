"""Short-lived processes, each forked in milliseconds from a worker that has loaded the user's code once."""

import contextlib
import pickle
import socket
import threading
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from megarl.process_settings import DEFAULT_PROCESS, ProcessSettings
from megarl.workers import pickling
from megarl.workers.fork_service import ExitStatus, ForkService, Serve
from megarl.workers.protocol import MAX_SECONDS
from megarl.workers.worker import Crashed, TimedOut, Worker

CLEANUP_SECONDS = 1.0  # for a process to tidy up, once its owner has hung up


class ForkServer:
    """Forks processes from one worker, in which `build()` makes the function that each fork runs. Thread-safe."""

    def __init__(self, build: Callable[[], Serve], process: ProcessSettings, grace: float = 0.0) -> None:
        """Start the worker. A fork gets `grace` more seconds to clean up when its owner disconnects or dies."""
        self._grace = grace
        self._build = build
        self._process = process
        self._lock = threading.Lock()
        self._closed = False
        self._start()

    def _start(self) -> None:
        self._control, theirs = socket.socketpair()
        with theirs:
            service = partial(ForkService, self._build, theirs.fileno())
            self._worker = Worker(service, self._process, (theirs.fileno(),), self._grace)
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
            return ForkedProcess(Connection(ours.detach()), self._process)

    def close(self) -> None:
        """Stop the worker, and wait until every fork has ended, with all that it started."""
        self._closed = True
        self._worker.stop()
        self._control.close()


class ForkedProcess:
    """The owner's connection to one fork."""

    def __init__(self, connection: Connection, process: ProcessSettings = DEFAULT_PROCESS) -> None:
        self._process = process
        self._connection = connection

    def request(self, message: Any, seconds: float) -> Any:
        """Sends a message and waits for one. After `TimedOut` or `Crashed` the process is gone."""
        try:
            # Not `send`: its buffer stays in the traceback of a failure, and Python 3.12 crashes on collecting that.
            self._connection.send_bytes(pickling.dumps(message, self._process))
            answer = self._connection.recv() if self._connection.poll(min(seconds, MAX_SECONDS)) else TimedOut
        except (EOFError, OSError, pickle.UnpicklingError):
            self.end()
            raise Crashed("its process crashed") from None
        if answer is TimedOut:
            self.end()
            raise TimedOut("it was stuck and was killed")
        if isinstance(answer, ExitStatus):
            self.end()
            how = f"killed by signal {-answer.status}" if answer.status < 0 else f"with exit status {answer.status}"
            raise Crashed(f"its process crashed, {how}")
        return answer

    def end(self) -> None:
        """Close the connection, on which the supervisor kills the process and all that it started."""
        self._connection.close()
