import asyncio
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import cloudpickle
import pytest

from megarl.errors import UsageError
from megarl.workers.pool import WorkerPool
from megarl.workers.worker import CallError, Crashed, TimedOut, Worker

cloudpickle.register_pickle_by_value(sys.modules[__name__])


class Service:
    def __init__(self):
        self.inside, self.most, self.full = 0, 0, asyncio.Event()

    def plain(self, value):
        signal.signal(signal.SIGALRM, signal.SIG_IGN)  # only the main thread may
        return asyncio.run(asyncio.sleep(0, value))

    async def meet(self, count):
        """Returns only once so many calls have been in flight together."""
        self.inside += 1
        self.most = max(self.most, self.inside)
        if self.inside == count:
            self.full.set()
        await self.full.wait()
        await asyncio.sleep(0.01)
        self.inside -= 1
        return self.most

    async def act(self, what):
        await asyncio.sleep(0.05)
        if what == "wait":
            await asyncio.sleep(999)
        acts = {"block": lambda: time.sleep(999), "crash": os.abort, "raise": lambda: 1 / 0, "exit": sys.exit}
        acts.get(what, int)()
        await asyncio.sleep(0.05)
        return what

    async def block(self, seconds):
        time.sleep(seconds)

    def pid(self):
        return os.getpid()


def outcome(future):
    error = future.exception(60)
    return type(error) if error else future.result()


def test_an_async_call_that_is_overdue_costs_only_itself():
    with Worker(Service) as worker:
        pid = worker.call("pid", seconds=1e300).result()
        calls = [
            worker.call("act", what, seconds=0.3 if what == "wait" else 60) for what in ("wait", "a", "raise", "exit")
        ]
        assert worker.call("plain", 7, seconds=999999).result() == 7
        assert [outcome(call) for call in calls] == [TimedOut, "a", CallError, CallError]
        assert "ZeroDivisionError" in str(calls[2].exception())
        assert worker.call("pid", seconds=60).result() == pid


def test_a_pool_keeps_to_its_calls_in_flight():
    pool = WorkerPool(Service, 1, in_flight=40)
    calls = [pool.submit("meet", 40, seconds=60) for _ in range(100)]
    assert {call.result() for call in calls} == {40}
    pool.close()


@pytest.mark.parametrize(("what", "error"), [("block", TimedOut), ("crash", Crashed)])
def test_a_call_that_takes_its_process_down_costs_only_itself(what, error):
    pool = WorkerPool(Service, 1, in_flight=8)
    calls = [pool.submit("act", one, seconds=0.3 if one == "block" else 60) for one in ("a", what, "b", "c")]
    assert [outcome(call) for call in calls] == ["a", error, "b", "c"]
    pool.close()


def test_waiting_behind_calls_that_block_does_not_count():
    with Worker(Service) as worker:
        worker.call("block", 1.6, seconds=60)
        assert worker.call("plain", 1, seconds=0.1).result() == 1


def test_a_service_that_cannot_be_built_fails_its_calls():
    def refuse():
        raise UsageError("No such thing.")

    with Worker(refuse) as worker:
        assert str(worker.call("pid", seconds=60).exception()) == "No such thing."
    pool = WorkerPool(os.abort, 1)
    assert [outcome(pool.submit("pid", seconds=60)) for _ in range(2)] == [Crashed] * 2
    pool.close()


OWNER = """
import subprocess, sys, time
from megarl.workers.worker import Worker

class Parent:
    def start(self):
        stays = subprocess.Popen(["sleep", "60"])
        leaves = subprocess.Popen(["sleep", "60"], start_new_session=True)
        orphan = subprocess.check_output("sleep 60 >/dev/null & echo $!", shell=True, start_new_session=True)
        return [stays.pid, leaves.pid, int(orphan), __import__("os").getpid()]

    def hang(self):
        sum(range(10**15))  # holds the interpreter's lock

worker = Worker(Parent)
print(*worker.call("start", seconds=60).result(), flush=True)
ending = sys.stdin.readline().strip()
hung = worker.call("hang", seconds=0.1 if ending == "deadline" else 60)
if ending == "stop":
    worker.stop()
time.sleep(60)
"""


def alive(pid):
    return Path(f"/proc/{pid}").exists()


@pytest.mark.parametrize("ending", ["stop", "deadline", "kill"])
def test_nothing_that_a_worker_starts_outlives_it(ending):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen([sys.executable, "-c", OWNER], **pipes) as owner:
        try:
            pids = [int(pid) for pid in owner.stdout.readline().split()]
            assert len(pids) == 4 and all(map(alive, pids))
            print(ending, file=owner.stdin, flush=True)
            if ending == "kill":
                os.killpg(owner.pid, signal.SIGKILL)
            for _ in range(400):
                if not any(map(alive, pids)):
                    break
                time.sleep(0.05)
            assert not any(map(alive, pids))
        finally:
            owner.kill()
