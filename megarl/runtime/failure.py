"""Failing together. Each rank keeps a socket to rank 0, which prints the first cause and ends everyone.

A killed process shows as a closed socket and a lost node as a failed keep-alive, so neither has to wait
for a collective to time out, and a rank that is merely busy is never mistaken for a dead one.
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
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import torch.distributed as dist

from megarl import console
from megarl.errors import RunError, UsageError
from megarl.runtime import world

AGAIN = "The same command resumes from the last checkpoint."
_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_LOST_PEER = ("connection closed by peer", "connection reset by peer", "broken pipe", "timed out waiting")


@contextmanager
def together(on_error: Callable[[], None]) -> Iterator[None]:
    """Collective. `on_error` runs on rank 0 after a real error, as opposed to a signal or a lost rank."""
    if world.size() == 1:
        try:
            yield
        except Exception:
            with suppress(RunError):
                on_error()
            raise
        return
    host = "127.0.0.1" if world.size() == world.local_size() else os.environ["MASTER_ADDR"]
    port, token = world.on_first(lambda: _start_hub(host, on_error))
    line = _keep_alive(socket.create_connection((host, port)))
    _send(line, token=token, rank=world.rank(), host=socket.gethostname())
    leaving = threading.Event()
    with _signals_to_socket() as signals:
        threading.Thread(target=_watch, args=(line, signals, leaving), daemon=True).start()
        try:
            yield
            world.barrier()
        except BaseException as error:
            with suppress(OSError):
                print(console.censored(traceback.format_exc()), flush=True)  # to this rank's log
            _report(line, error)
        leaving.set()
        _send(line, done=True)
        world.barrier()
    line.shutdown(socket.SHUT_RDWR)


@contextmanager
def ending_with_the_launcher() -> Iterator[None]:
    """torchrun gives each rank a session of its own, so nothing else would end them when it is killed."""
    over = threading.Event()

    def watch() -> None:
        while not over.wait(0.5):
            if os.getppid() != parent:
                with suppress(OSError):
                    console.warn(f"torchrun was killed, so the job ends. {AGAIN}")
                os._exit(1)

    parent = os.getppid()
    if "TORCHELASTIC_RUN_ID" in os.environ:
        threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        over.set()


def _report(line: socket.socket, error: BaseException) -> NoReturn:
    lost = isinstance(error, dist.DistError) or any(words in str(error).lower() for words in _LOST_PEER)
    cause = traceback.format_exc().rstrip()
    if isinstance(error, RunError | UsageError):
        cause, lost = str(error), False
    if lost:
        time.sleep(2)  # the rank at the other end is the first cause, if it can be found
    _send(line, cause=f"Rank {world.rank()} failed: {cause}", real=not lost)
    time.sleep(20)  # the watcher ends this process as soon as the hub answers
    console.complain(f"Rank {world.rank()} failed: {cause}")
    os._exit(1)


def _watch(line: socket.socket, signals: socket.socket, leaving: threading.Event) -> None:
    with selectors.DefaultSelector() as selector:
        selector.register(line, selectors.EVENT_READ)
        selector.register(signals, selectors.EVENT_READ)
        while line not in [key.fileobj for key, _ in selector.select()] and not leaving.is_set():
            if (number := signals.recv(1)[0]) in _SIGNALS:
                _send(line, cause=f"Stopped by {signal.Signals(number).name}. {AGAIN}", real=False)
    if not _receive(line) and not leaving.is_set() and world.rank() == 1:
        console.complain(f"Rank 0 was killed, or its node was lost. {AGAIN}")
    if not leaving.is_set() and world.rank() > 0:  # rank 0 ends when its hub has told everyone
        os._exit(1)


def _start_hub(host: str, on_error: Callable[[], None]) -> tuple[int, str]:
    server = socket.create_server((host if host == "127.0.0.1" else "", 0), backlog=world.size())
    token = secrets.token_hex(16)
    threading.Thread(target=_hub, args=(server, token, world.size(), on_error), daemon=True).start()
    return server.getsockname()[1], token


def _hub(server: socket.socket, token: str, expected: int, on_error: Callable[[], None]) -> None:
    pending: dict[Any, bytes] = {}
    ranks: dict[Any, dict[str, Any]] = {}

    def end(cause: str, real: bool) -> NoReturn:
        with suppress(OSError, RunError):
            console.complain(cause)
            if real:
                on_error()
        for line in ranks:
            _send(line, end=True)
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
                if line not in ranks:  # not one of ours, unless its greeting is still on the way
                    if not data or messages or len(pending[line]) > 4096:
                        selector.unregister(line)
                    continue
                if not data:
                    who = f"Rank {ranks[line]['rank']} on {ranks[line]['host']}"
                    end(f"{who} was killed (for host memory, perhaps), or its node was lost. {AGAIN}", False)
                for message in map(json.loads, messages):
                    if "cause" in message:
                        end(message["cause"], message["real"])
                    selector.unregister(line)
                    expected -= 1


def _keep_alive(line: socket.socket) -> socket.socket:
    """A silent peer is given up after 40 s."""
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


@contextmanager
def _signals_to_socket() -> Iterator[socket.socket]:
    """A Python handler would not run while the main thread waits in a collective; this write happens in C."""
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    handlers = {number: signal.signal(number, lambda *_: None) for number in _SIGNALS}
    previous = signal.set_wakeup_fd(writer.fileno())
    try:
        yield reader
    finally:
        signal.set_wakeup_fd(previous)
        for number, handler in handlers.items():
            signal.signal(number, handler)
