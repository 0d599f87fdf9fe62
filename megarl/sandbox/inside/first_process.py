"""The sandbox's first process. It forks each program, holds it to the limits, and reports to the owner outside.

As process 1 it cannot be signalled from inside, and Linux kills all others when it ends. It runs nobody's code and
never holds a test.
"""

from __future__ import annotations

import _signal
import fcntl
import marshal
import os
import select
import site
import sys
import time

from . import messages, programs, restrictions
from .usage import Usage, disk_usage

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

CHECK_SECONDS = 0.02
MAX_FILES = 20_000
WRITABLE_FOLDERS = ["/tmp", "/dev/shm"]


def main(settings: dict[str, Any]) -> None:
    """Answer the owner's requests, on standard input and output, until it closes them."""
    supervisor = Supervisor(settings)
    answer: Any = "ready"
    while True:
        messages.send(1, marshal.dumps(answer))
        try:
            request = marshal.loads(messages.receive(0))
        except EOFError:
            os._exit(0)
        if request == "tests":
            messages.send(1, marshal.dumps(supervisor.run_tests()))
            os._exit(0)  # if a limit came first, the rest of the tests is still in the pipe
        answer = supervisor.run_program(*request)


class Supervisor:
    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = settings
        if settings["user"]:
            restrictions.become_user(settings["user"])
        self.is_counted_apart = settings["user"] or (
            settings["isolated"] and restrictions.counts_processes_by_namespace()
        )
        # Files and not pipes, since programs ask for the size of their input.
        self.streams = [restrictions.file_in_memory(name) for name in (b"stdin", b"stdout", b"stderr")]
        self.null = os.open(os.devnull, os.O_RDWR)
        self.owner = select.poll()
        self.owner.register(0, select.POLLHUP)
        self.sleep_seconds = 0.0
        self.used_seconds = Usage().cpu_seconds
        os.makedirs(settings["folder"], exist_ok=True)
        os.chdir(settings["folder"])
        sys.path += settings["packages"]
        site.setquit()
        if hasattr(sys, "set_int_max_str_digits"):
            sys.set_int_max_str_digits(0)
        _signal.signal(_signal.SIGINT, _signal.SIG_DFL)  # a signal that has a handler does reach process 1
        _signal.signal(_signal.SIGCHLD, _signal.SIG_DFL)
        _signal.pthread_sigmask(_signal.SIG_SETMASK, {_signal.SIGCHLD})
        restrictions.adopt_orphans()
        restrictions.set_inspectable(False)
        if settings["isolated"]:
            if os.getpid() != 1:
                raise OSError("the sandbox has no process namespace of its own")
            restrictions.filter_system_calls()

    def run_program(self, source: bytes, stdin: bytes, prints_last_value: bool) -> tuple[bytes, bytes, int, str]:
        """Return the program's standard output and error, its exit status, and the limit that ended it or ""."""
        for stream in self.streams:
            fcntl.fcntl(stream, fcntl.F_SETFL, 0)
            os.ftruncate(stream, 0)
            os.lseek(stream, 0, os.SEEK_SET)
        messages.write_all(self.streams[0], stdin)
        os.lseek(self.streams[0], 0, os.SEEK_SET)
        if not (program := os.fork()):
            self._become_child(self.streams, [], children=1, inspectable=True)
            programs.run_program(source, prints_last_value)
            sys.exit()  # not os._exit: Python must still join the program's threads and flush its files
        status, limit = self._watch(program, children=1, tests_passed=lambda: 0)
        stdout, stderr = (os.pread(stream, self._output_bytes(stream), 0) for stream in self.streams[1:])
        return stdout, stderr, status, limit

    def run_tests(self) -> int:
        """Run a solution and its tests, in a process each. Return how many tests passed before one failed."""
        from_tests, to_solution = os.pipe()
        from_solution, to_tests = os.pipe()
        progress = self.streams[1]
        os.ftruncate(progress, 0)
        os.lseek(progress, 0, os.SEEK_SET)
        if not os.fork():
            self._become_child([self.null] * 3, [from_tests, to_tests], children=2, inspectable=True)
            programs.serve_solution(from_tests, to_tests)
            os._exit(1)
        if not (tests := os.fork()):
            descriptors = [os.dup(0), from_solution, to_solution, progress]
            try:
                self._become_child([self.null] * 3, descriptors, children=2, inspectable=False)
                programs.run_tests(*descriptors)
            finally:
                os._exit(0)
        for descriptor in (from_tests, to_solution, from_solution, to_tests):
            os.close(descriptor)
        _, limit = self._watch(tests, children=2, tests_passed=lambda: os.fstat(progress).st_size)
        return 0 if limit else os.fstat(progress).st_size

    def _become_child(self, standard: list[int], kept: list[int], children: int, inspectable: bool) -> None:
        """Take these as standard input, output and error, close all else but `kept`, and take on the limits."""
        for number, descriptor in enumerate(standard):
            os.dup2(descriptor, number)
        first = len(standard)
        for descriptor in (*sorted(kept), restrictions.MAX_OPEN_FILES):
            os.closerange(first, descriptor)
            first = descriptor + 1
        _signal.pthread_sigmask(_signal.SIG_SETMASK, ())
        if inspectable:
            restrictions.set_inspectable(True)
            _signal.signal(_signal.SIGINT, _signal.default_int_handler)
            with open("/proc/self/oom_score_adj", "wb") as file:  # short of memory, Linux kills this before the job
                file.write(b"1000")
        processes = self.settings["processes"] + children + self.settings["launcher_threads"]
        restrictions.limit_resources(
            self.settings["memory_bytes"],
            max(self.settings["disk_bytes"], self.settings["output_bytes"] + 1),
            processes if self.is_counted_apart else None,
        )

    def _watch(self, child: int, children: int, tests_passed: Callable[[], int]) -> tuple[int, str]:
        """Wait until the child ends or passes a limit, then kill all. Return its exit status, and the limit or ""."""
        test = 0
        test_began = self.used_seconds
        status = None
        limit = ""
        while status is None and not limit:
            began = time.monotonic()
            _signal.sigtimedwait({_signal.SIGCHLD}, CHECK_SECONDS)
            if self.owner.poll(0):
                _kill_all()
                os._exit(0)
            status = _reap().get(child)
            usage = Usage()
            # A disk may be slow through no fault of the program's. A vfork looks the same, but needs one more process.
            waiting = {b"R", b"D"} if len(usage.processes) <= children else {b"R"}
            if status is None and waiting.isdisjoint(usage.thread_states):
                self.sleep_seconds += min(time.monotonic() - began, CHECK_SECONDS)
            self.used_seconds = usage.cpu_seconds + self.sleep_seconds
            if tests_passed() != test:
                test = tests_passed()
                test_began = self.used_seconds
            limit = self._passed_limit(usage, self.used_seconds - test_began, children)
        _kill_all()
        return -_signal.SIGKILL if status is None else status, limit

    def _passed_limit(self, usage: Usage, seconds: float, children: int) -> str:
        settings = self.settings
        disk_bytes, files = disk_usage(WRITABLE_FOLDERS) if settings["isolated"] else (0, 0)
        passed = {
            "time": seconds > settings["seconds"] or self.used_seconds > settings["total_seconds"],
            "memory": usage.memory_bytes > settings["memory_bytes"],
            "processes": len(usage.thread_states) >= settings["processes"] + children,
            "disk": disk_bytes >= settings["disk_bytes"] or files > MAX_FILES,
            "output": any(os.fstat(stream).st_size > settings["output_bytes"] for stream in self.streams[1:]),
        }
        return next((name for name, is_passed in passed.items() if is_passed), "")

    def _output_bytes(self, stream: int) -> int:
        return min(os.fstat(stream).st_size, self.settings["output_bytes"])


def _reap() -> dict[int, int]:
    """Return the exit status of each child that has ended, which is negative for a signal."""
    statuses = {}
    try:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            child, status = ended
            statuses[child] = -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
    except ChildProcessError:
        pass
    return statuses


def _kill_all() -> None:
    """Kill all descendants, and wait until they have gone."""
    while True:
        # To process 1, -1 means all others in its namespace at once, which no fork can outrun.
        for process in [-1] if os.getpid() == 1 else Usage().processes:
            try:  # noqa: SIM105 (contextlib is slow to import)
                os.kill(process, _signal.SIGKILL)
            except ProcessLookupError:
                pass
        try:
            os.wait()
        except ChildProcessError:
            return
