"""Interchangeable workers behind one queue, for calls that are safe to repeat."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from megarl.workers.worker import CallError, Interrupted, Worker

MAX_ATTEMPTS = 5


@dataclass(eq=False)
class _Job:
    method: str
    arguments: tuple[Any, ...]
    seconds: float
    future: Future[Any] = field(default_factory=Future)
    alone: bool = False
    attempts: int = 0


class WorkerPool:
    """`size` workers with at most `in_flight` calls between them, by default one each.

    A worker that ends is replaced. If it had several calls in flight, each is run again with a worker to itself, so
    that only the call that hangs or crashes fails.
    """

    def __init__(self, build: Callable[[], Any], size: int, in_flight: int | None = None) -> None:
        self._build, self._in_flight = build, in_flight or size
        self._workers = [Worker(build) for _ in range(min(size, self._in_flight))]
        self._running: list[set[_Job]] = [set() for _ in self._workers]
        self._waiting: deque[_Job] = deque()
        self._changed, self._closed = threading.Condition(), False
        self._dispatcher = threading.Thread(target=self._dispatch, daemon=True)
        self._dispatcher.start()

    def submit(self, method: str, *arguments: Any, seconds: float) -> Future[Any]:
        """As `Worker.call`. Time spent in the queue does not count."""
        job = _Job(method, arguments, seconds)
        job.future.set_running_or_notify_cancel()
        with self._changed:
            self._waiting.append(job)
            self._changed.notify()
        return job.future

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._dispatcher.join()
        for worker in self._workers:
            worker.stop()
        while self._waiting:
            self._waiting.pop().future.set_exception(CallError("its workers were closed"))

    def _dispatch(self) -> None:
        with self._changed:
            while not self._closed:
                place = self._place_for(self._waiting[0]) if self._waiting else None
                if place is None:
                    self._changed.wait()
                else:
                    self._start(self._waiting.popleft(), place)

    def _place_for(self, job: _Job) -> int | None:
        if sum(map(len, self._running)) >= self._in_flight:
            return None
        free = [
            place
            for place, others in enumerate(self._running)
            if not others or not (job.alone or any(other.alone for other in others))
        ]
        return min(free, key=lambda place: len(self._running[place]), default=None)

    def _start(self, job: _Job, place: int) -> None:
        try:
            if self._workers[place].ended:
                self._workers[place] = Worker(self._build)
            call = self._workers[place].call(job.method, *job.arguments, seconds=job.seconds)
        except Exception as error:  # no process could start, or the arguments cannot be pickled
            job.future.set_exception(CallError(f"it could not be sent to a process: {error!r}"))
            return
        job.attempts += 1
        self._running[place].add(job)
        call.add_done_callback(partial(self._finish, job, place))

    def _finish(self, job: _Job, place: int, call: Future[Any]) -> None:
        error = call.exception()
        with self._changed:
            self._running[place].discard(job)
            self._changed.notify()
            if isinstance(error, Interrupted) and job.attempts < MAX_ATTEMPTS and not self._closed:
                job.alone = job.alone or error.began or job.attempts > 1
                self._waiting.appendleft(job)
                return
        if error:
            job.future.set_exception(error)
        else:
            job.future.set_result(call.result())
