"""Stop all ranks together, through a hub on rank 0 that has them save, prints the first cause and ends them.

Each rank keeps a socket to the hub. A killed process shows as a closed socket and a lost node as a failed keep-alive,
so neither has to wait for a collective to time out, and a rank that is merely busy is never mistaken for a dead one.
"""

import json
import os
import secrets
import selectors
import signal
import socket
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, NoReturn

import torch.distributed as dist

from megarl import console
from megarl.errors import RunError, UsageError
from megarl.runtime.ranks import RankGroup
from megarl.runtime.stopping import SIGNALS, Stop, catching_signals

AGAIN = "The same command resumes from the last checkpoint."
REPEAT_SECONDS = 2.0  # within which a second Ctrl-C is taken for the same one, passed on by a parent process
_LOST_PEER = ("connection closed by peer", "connection reset by peer", "broken pipe", "timed out waiting")
_STOP, _FAILED, _END = b"s", b"f", b"e"  # from rank 0 to every rank

Callback = Callable[[], None]


def together(
    ranks: RankGroup, on_error: Callback = lambda: None, on_signal: Callback = lambda: None, advice: str = AGAIN
) -> AbstractContextManager[Stop]:
    """Collective. After a signal or an error in the block, every rank runs the `save` of the yielded `Stop`, and ends.

    `on_error` or `on_signal` then runs on rank 0. Neither does if a rank was lost. `advice` follows the cause.
    """
    return (_alone if ranks.size == 1 else _with_others)(Stop(ranks, advice), on_error, on_signal)


def is_lost_peer(error: BaseException) -> bool:
    """Whether the error only means that another rank is gone or does not answer."""
    if isinstance(error, RunError | UsageError):
        return False
    return isinstance(error, dist.DistError) or any(words in str(error).lower() for words in _LOST_PEER)


def _stopped_by(number: int, advice: str) -> str:
    return f"Stopped by {signal.Signals(number).name}. {advice}".rstrip()


def _conclude(*messages: str, then: Callback = lambda: None) -> None:
    with suppress(OSError):  # the terminal may be gone, or the disk full
        for message in filter(None, messages):
            console.complain(message)
    with suppress(OSError, RunError):
        then()


@contextmanager
def _alone(stop: Stop, on_error: Callback, on_signal: Callback) -> Iterator[Stop]:
    """Does `together` for a single process, which gets an exception and is not ended: it may be a user's program."""
    first_finisher = threading.Lock()  # taken by a signal or by an error, whichever comes first
    saved = threading.Event()
    unwinding = threading.Event()
    received: list[tuple[int, float]] = []  # signals, with their times
    main_thread = threading.get_ident()

    def handle(number: int) -> None:
        stop.requested = True
        received.append((number, time.monotonic()))
        if saved.is_set() and not unwinding.is_set():
            raise _interruption(received[0][0])
        if number == signal.SIGINT and not saved.is_set() and time.monotonic() - received[0][1] > REPEAT_SECONDS:
            os._exit(130)

    def save_at_a_signal() -> None:
        with signals:  # read until the block has ended, so that later signals can still be written to it
            for (number,) in iter(lambda: signals.recv(1), b""):
                if number in SIGNALS and first_finisher.acquire(blocking=False):
                    stop.request()
                    _conclude(
                        stop.finish(),
                        "" if number == signal.SIGINT else _stopped_by(number, stop.advice),
                        then=on_signal,
                    )
                    saved.set()
                    while not unwinding.is_set():  # more than once only if a library swallows the exception
                        signal.pthread_kill(main_thread, number)
                        unwinding.wait(5)

    with catching_signals(handle) as signals:
        threading.Thread(target=save_at_a_signal, daemon=True).start()
        try:
            yield stop
            stop.defer()
        except Exception:
            unwinding.set()
            stop.request(failed=True)
            if first_finisher.acquire(blocking=False):
                _conclude(stop.finish(), then=on_error)
                raise
            saved.wait()  # the signal came first, and may have caused the error by killing workers
            raise _interruption(received[0][0]) from None
        finally:
            unwinding.set()


def _interruption(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


@contextmanager
def _with_others(stop: Stop, on_error: Callback, on_signal: Callback) -> Iterator[Stop]:
    ranks = stop.ranks
    host = "127.0.0.1" if ranks.size == ranks.local_size else os.environ["MASTER_ADDR"]
    port, token = ranks.run_on_first(
        lambda: _start_hub(host, ranks.size, stop.advice, {"error": on_error, "signal": on_signal})
    )
    line = _keep_alive(socket.create_connection((host, port)))
    _send(line, token=token, rank=ranks.rank, host=socket.gethostname())
    leaving = threading.Event()
    with catching_signals(lambda _: setattr(stop, "requested", True)) as signals:
        threading.Thread(target=_watch, args=(line, signals, stop, leaving), daemon=True).start()
        try:
            yield stop
            ranks.barrier()
            stop.defer()
        except BaseException as error:
            with suppress(OSError):
                print(console.censored(traceback.format_exc()), flush=True)  # to this rank's log
            _report(line, error, stop)
        leaving.set()
        _send(line, done=True)
        ranks.barrier()
    line.shutdown(socket.SHUT_RDWR)


def _report(line: socket.socket, error: BaseException, stop: Stop) -> NoReturn:
    details = str(error) if isinstance(error, RunError | UsageError) else traceback.format_exc().rstrip()
    cause = f"Rank {stop.ranks.rank} failed: {details}"
    if lost := is_lost_peer(error):
        time.sleep(2)  # the rank at the other end is the first cause, if it can be found
    _send(line, cause=cause, kind="lost" if lost else "error")
    time.sleep(20)
    while stop.requested:  # the hub has answered, and the watcher ends this process after the save
        time.sleep(20)
    console.complain(cause)
    os._exit(1)


def _watch(line: socket.socket, signals: socket.socket, stop: Stop, leaving: threading.Event) -> None:
    """Passes this rank's signals to the hub, and carries out the hub's orders."""
    saving = threading.Thread(target=lambda: _send(line, outcome=stop.finish()), daemon=True)
    with signals, selectors.DefaultSelector() as selector:
        selector.register(line, selectors.EVENT_READ)
        selector.register(signals, selectors.EVENT_READ)
        while True:
            ready = [key.fileobj for key, _ in selector.select()]
            if leaving.is_set():
                return
            if line not in ready:
                if (byte := signals.recv(1)) and byte[0] in SIGNALS:
                    _send(line, cause=_stopped_by(byte[0], stop.advice), kind="signal")
            elif (orders := _receive(line)) and _END not in orders:
                stop.request(failed=_FAILED in orders)
                if not saving.ident:
                    saving.start()
            else:
                break
    if not orders and stop.ranks.rank == 1:
        _conclude(f"Rank 0 was killed, or its node was lost. {stop.advice}")
    if stop.ranks.rank > 0:  # rank 0 ends when its hub has notified every rank
        os._exit(1)


def _start_hub(host: str, size: int, advice: str, callbacks: dict[str, Callback]) -> tuple[int, str]:
    server = socket.create_server((host if host == "127.0.0.1" else "", 0), backlog=size)
    token = secrets.token_hex(16)
    threading.Thread(target=_hub, args=(server, token, size, advice, callbacks), daemon=True).start()
    return server.getsockname()[1], token


def _hub(server: socket.socket, token: str, expected: int, advice: str, callbacks: dict[str, Callback]) -> None:
    pending: dict[Any, bytes] = {}
    ranks: dict[Any, dict[str, Any]] = {}
    causes: dict[str, str] = {}  # the first of each kind, in order

    def order(byte: bytes) -> None:
        for line in ranks:
            with suppress(OSError):
                line.sendall(byte)

    def end(*messages: str, then: Callback = lambda: None) -> NoReturn:
        _conclude(*messages, then=then)
        order(_END)
        time.sleep(0.5)  # closing with unread reports would reset the lines before that arrives
        os._exit(1)

    with server, selectors.DefaultSelector() as selector:
        selector.register(server, selectors.EVENT_READ)
        while expected:
            for key, _ in selector.select():
                line: Any = key.fileobj
                if line is server:
                    selector.register(_keep_alive(server.accept()[0]), selectors.EVENT_READ)
                    continue
                data = _receive(line)
                *messages, pending[line] = (pending.get(line, b"") + data).split(b"\n")
                if line not in ranks and messages and token.encode() in messages[0]:
                    ranks[line] = json.loads(messages.pop(0))
                    if causes:  # this rank's greeting was read late
                        order(_STOP if causes.keys() == {"signal"} else _FAILED)
                if line not in ranks:  # not one of ours, unless its greeting is still on the way
                    if not data or messages or len(pending[line]) > 4096:
                        selector.unregister(line)
                    continue
                if not data:
                    who = f"Rank {ranks[line]['rank']} on {ranks[line]['host']}"
                    killed = f"{who} was killed (for host memory, perhaps), or its node was lost. {advice}"
                    end(causes.get("error", ""), killed)
                for message in map(json.loads, messages):
                    if "outcome" in message:  # the checkpoint is published, or never will be
                        kind, cause = next(iter(causes.items()))
                        end(message["outcome"], cause, then=callbacks.get(kind, lambda: None))
                    elif "done" in message:
                        selector.unregister(line)
                        expected -= 1
                    elif message["kind"] not in causes:
                        causes[message["kind"]] = message["cause"]
                        order(_STOP if message["kind"] == "signal" else _FAILED)


def _keep_alive(line: socket.socket) -> socket.socket:
    """Turns on TCP keep-alive, so that a peer that does not answer is given up after 40 s."""
    line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in ((socket.TCP_KEEPIDLE, 10), (socket.TCP_KEEPINTVL, 5), (socket.TCP_KEEPCNT, 6)):
        line.setsockopt(socket.IPPROTO_TCP, option, value)
    return line


def _send(line: socket.socket, **message: Any) -> None:
    with suppress(OSError):
        line.sendall(json.dumps(message).encode() + b"\n")


def _receive(line: socket.socket) -> bytes:
    try:
        return line.recv(1 << 16)
    except OSError:
        return b""
