"""What all descendants of this process use together, read from /proc."""

from __future__ import annotations

import os
import resource

_TICKS_A_SECOND = os.sysconf("SC_CLK_TCK")
_MEMORY_FIELDS = (b"RssAnon:", b"RssShmem:")


class Usage:
    """One reading. Processes come and go while it is made, and those that it misses are in the next."""

    def __init__(self) -> None:
        ended = resource.getrusage(resource.RUSAGE_CHILDREN)
        self.cpu_seconds = ended.ru_utime + ended.ru_stime
        self.memory_bytes = 0
        self.processes: list[int] = []
        self.thread_states: list[bytes] = []  # R: running, or waiting for a core. D: waiting for a disk or a vfork
        waiting = children_of(f"/proc/self/task/{os.getpid()}")
        while waiting:
            try:  # noqa: SIM105 (contextlib is slow to import)
                waiting += self._add(waiting.pop())
            except (FileNotFoundError, ProcessLookupError):
                pass

    def _add(self, process: int) -> list[int]:
        """Count one process, and return its children."""
        self.processes.append(process)
        self.cpu_seconds += sum(map(int, _stat(f"/proc/{process}")[11:15])) / _TICKS_A_SECOND
        children = []
        memory = 0
        for name in os.listdir(f"/proc/{process}/task"):
            thread = f"/proc/{process}/task/{name}"
            self.thread_states.append(_stat(thread)[0])
            children += children_of(thread)
            memory = memory or _memory_bytes(thread)  # a main thread that has ended shows none
        self.memory_bytes += memory
        return children


def disk_usage(folders: list[str]) -> tuple[int, int]:
    """Return the bytes and the number of files in the file systems of these folders."""
    systems = [os.statvfs(folder) for folder in {os.stat(folder).st_dev: folder for folder in folders}.values()]
    used_bytes = sum((system.f_blocks - system.f_bfree) * system.f_frsize for system in systems)
    return used_bytes, sum(system.f_files - system.f_ffree for system in systems)


def children_of(thread: str) -> list[int]:
    return [int(word) for word in _content(f"{thread}/children").split()]


def _memory_bytes(thread: str) -> int:
    lines = _content(f"{thread}/status").split(b"\n")
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith(_MEMORY_FIELDS))


def _stat(folder: str) -> list[bytes]:
    """Return the fields after the name, the first of which is the state."""
    return _content(f"{folder}/stat").rpartition(b")")[2].split()


def _content(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.read()
