"""The endpoint's side of its connection to the trainer, which takes one message at a time."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

from megarl.environments.endpoint.records import ChatRequest, Completion, Refusal

MAX_WAITING_REPORTS = 32


class TrainerLink:
    def __init__(self, connection: Connection, on_first_request: Callable[[], None]) -> None:
        self.connection = connection
        self.on_first_request = cache(on_first_request)
        self.turn = threading.Lock()
        self.room_for_reports = threading.Semaphore(MAX_WAITING_REPORTS)
        self.last: tuple[ChatRequest | None, Any] = None, None  # a request and its answer

    def ask(self, request: ChatRequest, is_retry: bool) -> "SimpleQueue[Completion | Refusal]":
        """Returns a queue that will get the trainer's answer."""
        answers: SimpleQueue[Completion | Refusal] = SimpleQueue()
        threading.Thread(target=self._ask, args=(request, is_retry, answers), daemon=True).start()
        return answers

    def report(self, refusal: Refusal, seconds: float) -> None:
        """Tells the trainer of a refusal, and waits so long for that. It ends an episode that gets nothing else."""
        if self.room_for_reports.acquire(blocking=False):  # they pile up during a training phase
            reporting = threading.Thread(target=self._report, args=(refusal,), daemon=True)
            reporting.start()
            reporting.join(seconds)

    def release(self) -> None:
        """Waits for the exchange that is under way, and allows no other. The connection is then its owner's again."""
        self.turn.acquire()

    def _ask(self, request: ChatRequest, is_retry: bool, answers: "SimpleQueue[Completion | Refusal]") -> None:
        with self.turn, suppress(EOFError, OSError):  # the trainer has hung up, and this process is about to end
            self.on_first_request()
            # A client that tired of waiting and asks again gets the turn that was sampled for it meanwhile.
            if not is_retry or self.last[0] != request:
                self.connection.send(request)
                self.last = request, self.connection.recv()
            answers.put(self.last[1])

    def _report(self, refusal: Refusal) -> None:
        with self.turn, suppress(EOFError, OSError):
            self.connection.send(refusal)
            self.connection.recv()
        self.room_for_reports.release()
