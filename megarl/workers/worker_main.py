"""The main loop of a worker. All of the user's code runs on the main thread, where signals and alarms work."""

import asyncio
import contextlib
import inspect
import os
import pickle
import sys
import threading
import traceback
from collections.abc import Awaitable
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from megarl.errors import UsageError
from megarl.workers.protocol import Reply, Request

TRACEBACK_FRAMES = 5


def run_worker(descriptor: int) -> NoReturn:
    """Answer the owner's requests until it disconnects.

    A plain method runs with the event loop stopped, so it may start its own. An async one becomes a task.
    """
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    # One loop for the process, because async clients bind to the loop that first used them.
    loop = asyncio.new_event_loop()
    inbox: asyncio.Queue[Request] = asyncio.Queue()
    threading.Thread(target=_listen, args=(connection, loop, inbox), daemon=True).start()
    service = None
    tasks = set()

    async def next_request() -> Request:
        await asyncio.sleep(0)  # the last call takes its first step before the next one's clock starts
        return await inbox.get()

    while True:
        request = loop.run_until_complete(next_request())
        connection.send(Reply(request.number, "started"))
        try:
            arguments = pickle.loads(request.arguments)
            if request.number:
                result = getattr(service, request.method)(*arguments)
            else:
                service = arguments[0]()
                result = None
        except (Exception, SystemExit) as error:
            _send(connection, _failure(request, error))
            continue
        if inspect.isawaitable(result):
            tasks.add(task := loop.create_task(_finish(connection, request, result)))
            task.add_done_callback(tasks.discard)
        else:
            _send(connection, _success(request, result))


def _listen(connection: Connection, loop: asyncio.AbstractEventLoop, inbox: asyncio.Queue[Request]) -> None:
    with contextlib.suppress(EOFError, OSError):
        while True:
            loop.call_soon_threadsafe(inbox.put_nowait, connection.recv())
    os._exit(0)


async def _finish(connection: Connection, request: Request, work: Awaitable[Any]) -> None:
    task = asyncio.current_task()
    expired = asyncio.Event()

    def expire() -> None:
        assert task
        expired.set()
        task.cancel()

    timer = asyncio.get_running_loop().call_later(request.seconds, expire)  # Python 3.10 has no asyncio.timeout
    try:
        reply = _success(request, await work)
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        reply = Reply(request.number, "timed out") if expired.is_set() else _failure(request, error)
    timer.cancel()
    _send(connection, reply)


def _success(request: Request, result: Any) -> Reply:
    try:
        return Reply(request.number, "returned", pickle.dumps(result))
    except Exception as error:
        return _failure(request, error)


def _failure(request: Request, error: BaseException) -> Reply:
    if isinstance(error, UsageError):
        return Reply(request.number, "refused", error.problems)
    return Reply(request.number, "raised", "".join(traceback.format_exception(error, limit=-TRACEBACK_FRAMES)).rstrip())


def _send(connection: Connection, reply: Reply) -> None:
    with contextlib.suppress(OSError, ValueError):  # a worker ends by being killed, which flushes nothing
        sys.stdout.flush()
    connection.send(reply)
