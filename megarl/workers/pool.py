"""Interchangeable workers behind one queue, for calls that are safe to repeat."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from megarl.process_settings import DEFAULT_PROCESS, ProcessSettings
from megarl.workers.worker import CallError, Interrupted, Worker

MAX_ATTEMPTS = 5


@dataclass(eq=False)
class _Task:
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

    def __init__(
        self,
        build: Callable[[], Any],
        size: int,
        in_flight: int | None = None,
        process: ProcessSettings = DEFAULT_PROCESS,
    ) -> None:
        self._start_worker = partial(Worker, build, process)
        self._in_flight = in_flight or size
        self._workers = [self._start_worker() for _ in range(min(size, self._in_flight))]
        self._running: list[set[_Task]] = [set() for _ in self._workers]
        self._waiting: deque[_Task] = deque()
        self._changed = threading.Condition()
        self._closed = False
        self._dispatcher = threading.Thread(target=self._dispatch, daemon=True)
        self._dispatcher.start()

    def submit(self, method: str, *arguments: Any, seconds: float) -> Future[Any]:
        """Queue a call, as `Worker.call` makes one. Time spent in the queue does not count against `seconds`."""
        task = _Task(method, arguments, seconds)
        task.future.set_running_or_notify_cancel()
        with self._changed:
            self._waiting.append(task)
            self._changed.notify()
        return task.future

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
                index = self._free_worker(self._waiting[0]) if self._waiting else None
                if index is None:
                    self._changed.wait()
                else:
                    self._start(self._waiting.popleft(), index)

    def _free_worker(self, task: _Task) -> int | None:
        if sum(map(len, self._running)) >= self._in_flight:
            return None
        free = [
            index
            for index, others in enumerate(self._running)
            if not others or not (task.alone or any(other.alone for other in others))
        ]
        return min(free, key=lambda index: len(self._running[index]), default=None)

    def _start(self, task: _Task, index: int) -> None:
        try:
            if self._workers[index].ended:
                self._workers[index] = self._start_worker()
            call = self._workers[index].call(task.method, *task.arguments, seconds=task.seconds)
        except Exception as error:  # no process could start, or the arguments cannot be pickled
            task.future.set_exception(CallError(f"it could not be sent to a process: {error!r}"))
            return
        task.attempts += 1
        self._running[index].add(task)
        call.add_done_callback(partial(self._finish, task, index))

    def _finish(self, task: _Task, index: int, call: Future[Any]) -> None:
        error = call.exception()
        with self._changed:
            self._running[index].discard(task)
            self._changed.notify()
            if isinstance(error, Interrupted) and task.attempts < MAX_ATTEMPTS and not self._closed:
                task.alone = task.alone or error.began or task.attempts > 1
                self._waiting.appendleft(task)
                return
        if error:
            task.future.set_exception(error)
        else:
            task.future.set_result(call.result())
