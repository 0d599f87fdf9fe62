"""Stopping at a finished step: the signals that ask for it, and the ranks' agreement on which step that is.

The last save runs on a thread of its own, so it does not matter what the main thread waits for: a long response, a
stuck reward, or a collective with a rank that has raised. The models and the optimizer change only in updates, and the
main thread begins none once any rank has been asked to stop.
"""

import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from megarl import console
from megarl.errors import first_line
from megarl.runtime.ranks import RankGroup

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_signalled: list[int] = []  # not an Event, whose lock a handler could meet inside another handler


class Stop:
    """One rank's side of a stop. The main thread calls `defer` and `allow`; other threads call the rest."""

    def __init__(self, ranks: RankGroup, advice: str) -> None:
        self.ranks = ranks
        self.advice = advice  # on how to carry on, printed after the cause
        self.save: Callable[[], str] = lambda: ""  # collective; returns a sentence on what was saved
        self.requested = False
        self._failed = False
        self._deferred = False
        self._changed = threading.Condition()

    def defer(self) -> None:
        """Collective. Makes a stop wait until `allow`. If any rank has been asked to stop already, it never returns.

        So ranks that get a signal at different times still agree. Nor is anything learned from rewards or
        environments whose processes got the same signal and died.
        """
        if self._deferred:
            return
        with self._changed:
            refuses = self.requested
            self._deferred = not refuses
        if self.ranks.all_reduce_max(refuses)[0]:
            self.allow()
            while True:  # until the process is ended, or this thread interrupted
                time.sleep(0.1)

    def allow(self) -> None:
        with self._changed:
            self._deferred = False
            self._changed.notify_all()

    def request(self, failed: bool = False) -> None:
        """Asks for a stop. `failed` means that some rank has raised, so deferred work will never finish."""
        with self._changed:
            self.requested = True
            self._failed |= failed
            self._changed.notify_all()

    def finish(self) -> str:
        """Collective, after `request`. Waits for deferred work, saves, and returns a sentence on what was saved."""
        with self._changed:
            self._changed.wait_for(lambda: self._failed or not self._deferred)
        try:
            return self.save()
        except Exception as error:  # the cause of the stop must still be printed
            return f"The last step was not saved: {first_line(error)}"


@contextmanager
def catching_signals(handler: Callable[[int], None]) -> Iterator[socket.socket]:
    """Yields a socket that gets a byte for each signal, and also calls `handler` on the main thread.

    A handler alone would not run while the main thread waits in a collective; the socket is written in C.
    """

    def handle(number: int, _: object) -> None:
        _signalled.append(number)
        handler(number)

    reader, writer = socket.socketpair()
    writer.setblocking(False)
    with writer:
        if threading.current_thread() is not threading.main_thread():  # the signals stay with the caller's program
            yield reader
            return
        caught = [number for number in SIGNALS if signal.getsignal(number) not in (signal.SIG_IGN, None)]
        handlers = {number: signal.signal(number, handle) for number in caught}
        previous = signal.set_wakeup_fd(writer.fileno())
        try:
            yield reader
        finally:
            signal.set_wakeup_fd(previous)
            for number, before in handlers.items():
                signal.signal(number, before)
            _signalled.clear()


@contextmanager
def ending_with_the_launcher() -> Iterator[None]:
    """Stops this rank when torchrun is killed. It gives each rank a session of its own, so nothing else would."""
    over = threading.Event()

    def watch() -> None:
        while not over.wait(0.5):
            if os.getppid() != parent:
                with suppress(OSError):
                    console.warn("torchrun was killed, so the job ends.")
                if _signalled:  # whoever asked for the stop will not wait for it
                    os._exit(1)
                os.kill(os.getpid(), signal.SIGTERM)
                return

    parent = os.getppid()
    if "TORCHELASTIC_RUN_ID" in os.environ:
        threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        over.set()
