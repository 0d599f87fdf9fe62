"""A process that scores, so that a reward that hangs or crashes can be killed and replaced."""

import contextlib
import ctypes
import os
import signal
import socket
import subprocess
import sys
import traceback
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

import cloudpickle

from megarl.errors import UsageError
from megarl.rewards.items import Context, Description, Item, Score
from megarl.rewards.kinds import Spec, load

START_SECONDS = 600
_HIDDEN = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


class Worker:
    def __init__(self, specs: dict[int, Spec]) -> None:
        self.specs = specs
        self.process: subprocess.Popen[bytes] | None = None

    def start(self) -> dict[int, Description]:
        try:
            specs = cloudpickle.dumps(self.specs)
        except Exception as error:
            raise UsageError(
                f"A reward callable cannot be sent to its process ({error}). Open such things inside it."
            ) from None
        ours, theirs = socket.socketpair()
        environment = {name: value for name, value in os.environ.items() if name not in _HIDDEN}
        environment.setdefault("OMP_NUM_THREADS", "1")  # the cores are the trainer's
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-m", __name__, str(theirs.fileno())],
                env=environment | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # so that whatever it starts is killed with it
            )
        self.connection = Connection(ours.detach())
        reply = self._ask(specs, START_SECONDS)
        if isinstance(reply, str):
            self.stop()
            raise UsageError(reply if reply[0].isupper() or reply[0] == "-" else f"A reward could not load: {reply}.")
        return reply

    def score(self, index: int, items: list[Item], context: Context, seconds: float) -> list[Score]:
        if self.process is None:
            self.start()
        reply = self._ask((index, items, context), seconds)
        return [Score(error=reply) for _ in items] if isinstance(reply, str) else reply

    def _ask(self, request: Any, seconds: float) -> Any:
        """The reply, or text that says what went wrong."""
        try:
            self.connection.send(request)
            if self.connection.poll(seconds):
                return self.connection.recv()
            self.stop()
            return f"it gave no answer in {seconds:g} s and was killed (see --reward-timeout)"
        except (EOFError, OSError):
            return f"its process crashed, with exit status {self.stop()}"

    def stop(self) -> int | None:
        process, self.process = self.process, None
        if process is None:
            return None
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        status = process.wait()
        self.connection.close()
        return status


class Pool:
    def __init__(self, specs: dict[int, Spec], size: int) -> None:
        self.workers, self.threads = [Worker(specs) for _ in range(size)], ThreadPoolExecutor(size)
        self.idle: SimpleQueue[Worker] = SimpleQueue()
        self.starting = [self.threads.submit(self._start, worker) for worker in self.workers]

    def _start(self, worker: Worker) -> None:
        try:
            worker.start()
        finally:
            self.idle.put(worker)

    def submit(self, index: int, items: list[Item], context: Context, seconds: float) -> Future[list[Score]]:
        def score() -> list[Score]:
            worker = self.idle.get()
            try:
                return worker.score(index, items, context, seconds)
            finally:
                self.idle.put(worker)

        return self.threads.submit(score)

    def close(self) -> None:
        self.threads.shutdown(wait=False, cancel_futures=True)
        for worker in self.workers:
            worker.stop()


def _serve(connection: Connection) -> None:
    # Linux kills this process when the thread that started it ends, however that happens and whatever runs here.
    ctypes.CDLL(None).prctl(1, signal.SIGKILL)
    rewards = {}
    try:
        for index, spec in cloudpickle.loads(connection.recv()).items():
            rewards[index] = load(spec)
    except UsageError as error:
        return connection.send(str(error))
    except (Exception, SystemExit):
        return connection.send(f"A reward could not load:\n{traceback.format_exc(-2).rstrip()}")
    connection.send({index: reward.description for index, reward in rewards.items()})
    while True:
        index, items, context = connection.recv()
        try:
            connection.send(rewards[index].score(items, context))
        except Exception:
            connection.send(traceback.format_exc(-5).rstrip())


if __name__ == "__main__":
    with contextlib.suppress(EOFError):
        _serve(Connection(int(sys.argv[1])))
