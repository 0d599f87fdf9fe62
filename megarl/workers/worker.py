"""One worker process, seen from its owner: an object in it whose methods are called with a deadline."""

import contextlib
import itertools
import os
import pickle
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

from megarl.errors import UsageError
from megarl.process_settings import DEFAULT_PROCESS, ProcessSettings
from megarl.workers import pickling, supervisor
from megarl.workers.interpreter import worker_command, worker_environment
from megarl.workers.protocol import MAX_SECONDS, Reply, Request

START_SECONDS = 600
# A worker cancels an overdue async call itself. If it has not reported that this much later, it is stuck.
GRACE_SECONDS = 1.0
CHECK_SECONDS = 0.2


class CallError(Exception):
    """A call gave no result. The message is its traceback, or a phrase that starts with "it" or "its"."""


class TimedOut(CallError):
    pass


class Crashed(CallError):
    pass


class Interrupted(CallError):
    """The process ended while several calls were in flight, or before this one began. It may not be the cause."""

    def __init__(self, message: str, began: bool) -> None:
        super().__init__(message)
        self.began = began


@dataclass
class _Call:
    future: Future[Any]
    seconds: float
    started: float | None = None


class Worker:
    """Runs `build()` in a new process that sees no GPU, and calls the methods of what it returns.

    Plain methods run one at a time. Async methods run together, each against its own deadline, which counts from
    when it begins. A call that blocks past its deadline ends the process, and a worker that has ended stays so.
    Whatever the process starts ends with it, and it ends with its owner, however that dies. Safe across threads.
    """

    def __init__(
        self,
        build: Callable[[], Any],
        process: ProcessSettings = DEFAULT_PROCESS,
        descriptors: tuple[int, ...] = (),
        grace: float = 0.0,
    ) -> None:
        """Start the process, which inherits `descriptors`. If its owner dies, its forks have `grace` seconds to end."""
        try:
            pickled = pickling.dumps((build,), process)
        except Exception as error:
            raise UsageError(
                f"A callable cannot be sent to its process ({error}). Open such things inside it."
            ) from None
        self._process = process
        ours, theirs = socket.socketpair()
        supervised = [sys.executable, "-P", "-S", supervisor.__file__, str(os.getpid()), str(grace)]
        with theirs:
            self._supervisor = subprocess.Popen(
                [*supervised, *worker_command(process, theirs.fileno())],
                env=worker_environment(process),
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), *descriptors],
                start_new_session=True,  # a signal to the job's group must leave the supervisor to clean up
            )
        self._connection = Connection(ours.detach())
        self._outbox: SimpleQueue[Request | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._numbers = itertools.count()
        self._calls: dict[int, _Call] = {}
        self.ended = False
        self.ready = self._request("", pickled, START_SECONDS)
        self._writer = threading.Thread(target=self._write, daemon=True)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._writer.start()
        self._reader.start()

    def call(self, method: str, *arguments: Any, seconds: float) -> Future[Any]:
        """Start a call, without blocking. The future raises `CallError`, or the method's or `build`'s `UsageError`."""
        return self._request(method, pickling.dumps(arguments, self._process), min(seconds, MAX_SECONDS))

    def stop(self) -> None:
        """Kill the process and all that it started, and wait until they have gone."""
        self._supervisor.terminate()
        if threading.current_thread() is not self._reader:
            self._reader.join()

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _request(self, method: str, arguments: bytes, seconds: float) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()
        with self._lock:
            if not self.ended:
                number = next(self._numbers)
                self._calls[number] = _Call(future, seconds)
                self._outbox.put(Request(number, method, arguments, seconds))
                return future
        future.set_exception(self._build_error() or Interrupted("its process had ended", began=False))
        return future

    def _build_error(self) -> BaseException | None:
        return self.ready.exception() if self.ready.done() else None

    def _write(self) -> None:
        with contextlib.suppress(OSError):  # the reader reports the end
            for request in iter(self._outbox.get, None):
                self._connection.send(request)

    def _read(self) -> None:
        overdue = False
        with contextlib.suppress(EOFError, OSError):
            while not overdue and not self._build_error():
                if self._connection.poll(CHECK_SECONDS):
                    self._receive(self._connection.recv())
                else:
                    overdue = self._is_overdue()
        self._end(overdue)

    def _is_overdue(self) -> bool:
        with self._lock:
            deadlines = [call.started + call.seconds for call in self._calls.values() if call.started is not None]
        return any(deadline + GRACE_SECONDS < time.monotonic() for deadline in deadlines)

    def _receive(self, reply: Reply) -> None:
        with self._lock:
            if reply.kind == "started":
                self._calls[reply.number].started = time.monotonic()
                return
            call = self._calls.pop(reply.number)
        if reply.kind == "timed out":
            call.future.set_exception(TimedOut(f"it gave no answer in {call.seconds:g} s"))
        elif reply.kind == "refused":
            call.future.set_exception(UsageError(*reply.value))
        elif reply.kind == "raised":
            call.future.set_exception(CallError(reply.value))
        else:
            try:
                result = pickle.loads(reply.value)
            except Exception as error:
                call.future.set_exception(CallError(f"its result cannot be read outside its process: {error!r}"))
            else:
                call.future.set_result(result)

    def _end(self, overdue: bool) -> None:
        self._supervisor.terminate()
        status = self._supervisor.wait()
        with self._lock:
            self.ended = True
            calls = list(self._calls.values())
            self._calls = {}
        self._outbox.put(None)
        self._writer.join()
        self._connection.close()
        ending = f"killed by signal {status - 128}" if status > 128 else f"with exit status {status}"
        running = [call for call in calls if call.started is not None]
        for call in calls:  # in order, so a build that failed comes first
            if error := self._build_error():
                call.future.set_exception(error)
            elif call.future is not self.ready and (call.started is None or len(running) > 1):
                cause = "was stuck" if overdue else f"crashed, {ending}"
                call.future.set_exception(Interrupted(f"its process {cause}", began=call.started is not None))
            elif overdue:
                call.future.set_exception(TimedOut(f"it gave no answer in {call.seconds:g} s and was killed"))
            else:
                call.future.set_exception(Crashed(f"its process crashed, {ending}"))
