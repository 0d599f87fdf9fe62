"""Each limit holds. Every program here is bounded, so it would do no harm if one did not."""

import os
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest

from megarl import RunError, UsageError, run_sandboxed
from megarl.sandbox import session
from megarl.sandbox.records import Limits
from megarl.workers.worker import Worker

SPIN = "import time\nwhile time.process_time() < {}: pass\n"
FORKS = "import os, time\nfor _ in range({}):\n    if not os.fork():\n        {}\n        os._exit(0)\n"
WAIT = "try:\n    while True: os.wait()\nexcept ChildProcessError: print('done')"


def test_a_program_runs_as_under_python(kind):
    program = """
import atexit, io, multiprocessing, os, sys, threading, time
numbers = io.BytesIO(os.read(0, os.fstat(0).st_size)).read().decode().split()
def square(n): return n * n
with multiprocessing.get_context("fork").Pool(2) as pool:
    print(__name__, numbers[0], pool.map(square, map(int, numbers[1:])), len(str(7 ** 6000)))
threading.Thread(target=lambda: time.sleep(0.05) or print("thread")).start()
atexit.register(print, "last")
print("warned", file=sys.stderr)
exit(3)
"""
    result = run_sandboxed(program, stdin="é 2 3")
    assert (result.stdout, result.stderr) == ("__main__ é [4, 9] 5071\nthread\nlast\n", "warned\n")
    assert (result.returncode, result.limit) == (3, "")
    failed = run_sandboxed("x = 1\nx / 0")
    assert failed.stderr.count("File") == 1 and "line 2" in failed.stderr and "ZeroDivisionError" in failed.stderr
    assert run_sandboxed("import os; os.abort()").returncode == -6


@pytest.mark.parametrize(
    "program",
    [
        SPIN.format(3) + "print('done')",
        "import time; time.sleep(3); print('done')",
        FORKS.format(12, "while time.process_time() < 0.1: pass") + WAIT,
    ],
    ids=["computing", "sleeping", "shared among children"],
)
def test_time(kind, program):
    result = run_sandboxed(program, seconds=0.3)
    assert (result.limit, result.stdout) == ("time", "") and result.returncode


def test_waiting_for_a_core_is_not_counted():
    """The program shares one core with four others, so it cannot end within its limit by the clock."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    others = [subprocess.Popen([sys.executable, "-S", "-c", SPIN.format(2)], start_new_session=True) for _ in range(4)]
    try:
        result = run_sandboxed(SPIN.format(0.25) + "print('done')", seconds=0.5)
    finally:
        os.sched_setaffinity(0, cores)
        for other in others:
            other.kill()
            other.wait()
    assert (result.limit, result.stdout) == ("", "done\n")


def test_the_clock_ends_a_sandbox_at_last(kind, monkeypatch):
    monkeypatch.setattr(session, "MAX_SLOWDOWN", 0)
    monkeypatch.setattr(session, "MIN_WALL_SECONDS", 3 if kind == "apptainer" else 0.5)
    mark = uuid.uuid4().hex
    with pytest.raises(RunError, match="did not finish"):
        run_sandboxed(sleeper(mark) + "time.sleep(20)", seconds=30)
    wait_until(lambda: not marked(mark))


def test_memory(kind):
    assert run_sandboxed("print(len(b'x' * (32 << 20)))", memory_mib=64).stdout == f"{32 << 20}\n"
    assert "MemoryError" in run_sandboxed("b'x' * (128 << 20)", memory_mib=64).stderr
    shared = "import mmap, time\nblock = mmap.mmap(-1, 128 << 20)\nfor _ in range(128): block.write(b'x' * 2**20)\n"
    assert run_sandboxed(shared + "time.sleep(3)", memory_mib=64).limit == "memory"
    together = FORKS.format(4, "held = b'x' * (32 << 20); time.sleep(3)") + WAIT
    assert run_sandboxed(together, memory_mib=64).limit == "memory"


@pytest.mark.parametrize(
    "start", ["os.fork() or time.sleep(3) or os._exit(0)", "threading.Thread(target=time.sleep, args=[3]).start()"]
)
def test_processes(kind, start):
    program = f"""
import os, threading, time
threading.stack_size(1 << 18)
for count in range(1, 25):
    try: {start}
    except (BlockingIOError, RuntimeError): print(count, flush=True); os._exit(0)
time.sleep(3)
"""
    result = run_sandboxed(program, processes=6)
    is_exact = kind == "bubblewrap" and os.geteuid() == 0
    assert result.stdout == "6\n" or (result.limit == "processes" and not is_exact)
    assert run_sandboxed(FORKS.format(5, "time.sleep(0.1)") + WAIT, processes=6).stdout == "done\n"


def test_one_sandbox_does_not_use_up_anothers_processes(kind):
    program = FORKS.format(3, "time.sleep(0.3)") + WAIT
    with ThreadPoolExecutor(3) as threads:
        results = list(threads.map(partial(run_sandboxed, processes=4), [program] * 3))
    assert [result.stdout for result in results] == ["done\n"] * 3


@pytest.mark.parametrize("folder", [".", "/tmp", "/dev/shm"])
def test_disk(kind, folder):
    program = f"""
import tempfile, time
files = [tempfile.TemporaryFile(dir={folder!r}, buffering=0) for _ in range({{}})]
for file in files: file.write(b"x" * 2**20)
time.sleep(0.1)
print("done")
"""
    assert run_sandboxed(program.format(2), disk_mib=4).stdout == "done\n"
    result = run_sandboxed(program.format(8), disk_mib=4)
    assert not result.stdout and (result.limit == "disk" or "No space left" in result.stderr)


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_output(kind, stream):
    result = run_sandboxed(f"import sys; sys.{stream}.write('x' * (8 << 20))", output_mib=1)
    assert result.limit == "output" and result.returncode and getattr(result, stream) == "x" * 2**20


def test_there_is_no_way_round_the_limits(kind):
    program = """
import ctypes, os, resource, signal, socket
def unshare():
    if ctypes.CDLL(None).unshare(0x10000000): raise OSError
attempts = [
    lambda: resource.setrlimit(resource.RLIMIT_DATA, (-1, -1)),
    lambda: resource.prlimit(os.getppid(), resource.RLIMIT_NOFILE, (1, 1)),
    lambda: open(f"/proc/{os.getppid()}/mem", "rb"),
    lambda: open(f"/proc/{os.getppid()}/fd/1", "wb"),
    lambda: os.memfd_create("uncounted"),
    lambda: socket.socket(socket.AF_NETLINK, socket.SOCK_RAW),
    lambda: os.setpriority(os.PRIO_PROCESS, 0, 19),
    unshare,
]
for number, attempt in enumerate(attempts):
    try: attempt()
    except (OSError, ValueError): continue
    print(number)
for number in (signal.SIGINT, signal.SIGSTOP, signal.SIGKILL):
    os.kill(os.getppid(), number)
print("done")
"""
    assert run_sandboxed(program).stdout == "done\n"


def sleeper(mark):
    """Starts a process in a session of its own, which can be found from outside by its command."""
    command = f"[sys.executable, '-S', '-c', 'import time; print(flush=True); time.sleep(30)', {mark!r}]"
    start = f"subprocess.Popen({command}, start_new_session=True, stdout=subprocess.PIPE).stdout.readline()"
    return f"import subprocess, sys, time\n{start}\n"


def marked(mark):
    return [process for process in psutil.process_iter(["cmdline"]) if mark in (process.info["cmdline"] or ())]


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize("bare", [False, True])
def test_nothing_survives_a_program(kind, bare, monkeypatch):
    if bare:
        monkeypatch.setenv("MEGARL_SANDBOX", "none")
    mark = uuid.uuid4().hex
    assert run_sandboxed(sleeper(mark) + "open('left', 'w'); print('started')").stdout == "started\n"
    assert not marked(mark)
    assert run_sandboxed("import os; print(os.listdir())").stdout == "['main.py']\n"


def test_nothing_survives_a_caller_that_is_killed(kind):
    mark = uuid.uuid4().hex
    call = "import megarl, sys; megarl.run_sandboxed(sys.stdin.read(), seconds=60)"
    with subprocess.Popen([sys.executable, "-c", call], stdin=subprocess.PIPE, text=True) as caller:
        caller.stdin.write(sleeper(mark) + "time.sleep(30)")
        caller.stdin.close()
        wait_until(lambda: marked(mark))
        caller.kill()
    wait_until(lambda: not marked(mark))


def test_nothing_survives_a_worker_that_is_stopped():
    mark = uuid.uuid4().hex
    with Worker(partial(partial, run_sandboxed)) as worker:
        worker.call("__call__", sleeper(mark) + "time.sleep(8)", seconds=60)
        wait_until(lambda: marked(mark))
    assert not marked(mark)


@pytest.mark.parametrize("limits", [{"seconds": 0}, {"memory_mib": "1"}, {"processes": True}, {"disk_mib": 1e9}])
def test_a_wrong_limit_is_refused(limits):
    with pytest.raises(UsageError, match=next(iter(limits))):
        Limits(**limits)
