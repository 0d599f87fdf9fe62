"""What a process gives up beyond the sandbox's namespaces: root, resources, and calls that get round a limit."""

from __future__ import annotations

import _signal
import ctypes
import errno
import os
import resource

MAX_OPEN_FILES = 256

_PR_SET_PDEATHSIG = 1
_PR_SET_DUMPABLE = 4
_PR_SET_SECCOMP = 22
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_NO_NEW_PRIVS = 38
_SECCOMP_MODE_FILTER = 2

# Each pair has the number for x86-64 and then that for AArch64.
_MACHINES = ("x86_64", "aarch64")
_ARCHITECTURES = (0xC000003E, 0xC00000B7)
_CLONE = (56, 220)
_SOCKET = (41, 198)
_PRLIMIT = (302, 261)
_DENIED = {
    # A new user namespace could mount a file system of any size. clone3's flags cannot be read, and libc falls back.
    "unshare": (272, 97),
    "setns": (308, 268),
    "clone3": (435, 435),
    # The user's keyring, which may hold Kerberos tickets, has no namespace.
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    # These hold memory that is counted against no process.
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "msgget": (68, 186),
    "semget": (64, 190),
    # Waiting for a core is not counted as time, so a program must not be able to choose it.
    "setpriority": (141, 140),
    "sched_setscheduler": (144, 119),
    "sched_setattr": (314, 274),
    # Parts of the kernel that no solution needs. io_uring's operations would not pass through this filter.
    "io_uring_setup": (425, 425),
    "bpf": (321, 280),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
    "ptrace": (101, 117),
}
_CLONE_NEWUSER = 0x10000000
_X32_CALLS = 0x40000000
_SOCKET_FAMILIES = (1, 2, 10)  # Unix, IPv4 and IPv6. Others, such as vsock, reach past a network namespace

# Classic BPF, and the offsets in `struct seccomp_data`.
_LOAD = 0x20
_IF_EQUAL = 0x15
_IF_AT_LEAST = 0x35
_IF_ANY_BIT = 0x45
_RETURN = 0x06
_NUMBER = 0
_ARCHITECTURE = 4
_FIRST_ARGUMENT = 16
_ALLOW = 0x7FFF0000
_DENY = 0x00050000 | errno.ENOSYS

_libc = ctypes.CDLL(None, use_errno=True)


def _prctl(option: int, *arguments: int) -> None:
    padded = (*arguments, 0, 0, 0)[:4]
    if _libc.prctl(option, *map(ctypes.c_ulong, padded)):
        raise OSError(ctypes.get_errno(), f"prctl {option}: {os.strerror(ctypes.get_errno())}")


def file_in_memory(name: bytes) -> int:
    """Return a descriptor from `memfd_create`, which conda's builds of Python leave out of `os`."""
    if (descriptor := _libc.memfd_create(name, 0)) < 0:
        raise OSError(ctypes.get_errno(), f"memfd_create: {os.strerror(ctypes.get_errno())}")
    return descriptor


def become_user(user: int) -> None:
    """Give up root for good. Linux holds root to no limit on processes."""
    os.setgroups([])
    os.setgid(user)
    os.setuid(user)
    _prctl(_PR_SET_PDEATHSIG, _signal.SIGKILL)  # a change of user clears it


def is_in_user_namespace() -> bool:
    with open("/proc/self/uid_map", "rb") as file:
        return file.read().split() != [b"0", b"0", b"4294967295"]


def counts_processes_by_namespace() -> bool:
    """Whether RLIMIT_NPROC leaves out the user's processes outside this user namespace, as it does from Linux 5.14."""
    major, minor = os.uname().release.replace("-", ".").split(".")[:2]
    return (int(major), int(minor)) >= (5, 14) and is_in_user_namespace()


def adopt_orphans() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def set_inspectable(inspectable: bool) -> None:
    """Let the user's other processes read this one's memory and open its files through /proc, or forbid that."""
    _prctl(_PR_SET_DUMPABLE, inspectable)


def limit_resources(memory_bytes: int, file_bytes: int, processes: int | None) -> None:
    """Lower this process's limits. `processes` is None where Linux would count those outside the sandbox too."""
    limits = {
        resource.RLIMIT_DATA: memory_bytes,
        resource.RLIMIT_FSIZE: file_bytes,
        resource.RLIMIT_NOFILE: MAX_OPEN_FILES,
        resource.RLIMIT_NPROC: processes,
        resource.RLIMIT_CORE: 1,  # 0 would still let Linux pipe a core to the machine's crash reporter
    }
    for kind, limit in limits.items():
        if limit is not None:
            ceiling = resource.getrlimit(kind)[1]
            value = limit if ceiling == resource.RLIM_INFINITY else min(limit, ceiling)
            resource.setrlimit(kind, (value, value))


def filter_system_calls() -> None:
    """Make the denied calls fail, in this process and in all that it starts."""
    if os.uname().machine not in _MACHINES:
        raise OSError(f"the sandbox knows the system calls of {' and '.join(_MACHINES)} only")
    instructions = _filter(_MACHINES.index(os.uname().machine))
    packed = [code | if_true << 16 | if_false << 24 | value << 32 for code, if_true, if_false, value in instructions]
    array = (ctypes.c_uint64 * len(packed))(*packed)
    program = (ctypes.c_uint64 * 2)(len(packed), ctypes.addressof(array))
    _prctl(_PR_SET_NO_NEW_PRIVS, 1)
    _prctl(_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, ctypes.addressof(program))


def _filter(machine: int) -> list[tuple[int, int, int, int]]:
    """Return the instructions: each an operation, how many to skip if it is true and if it is false, and a value."""
    allow = (_RETURN, 0, 0, _ALLOW)
    deny = (_RETURN, 0, 0, _DENY)
    instructions = [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, _ARCHITECTURES[machine]), deny]
    instructions += [(_LOAD, 0, 0, _NUMBER), (_IF_AT_LEAST, 0, 1, _X32_CALLS), deny]
    for numbers in _DENIED.values():
        instructions += [(_IF_EQUAL, 0, 1, numbers[machine]), deny]
    by_first_argument = {
        _CLONE: [(_IF_ANY_BIT, 1, 0, _CLONE_NEWUSER), allow],
        _SOCKET: [step for family in _SOCKET_FAMILIES for step in ((_IF_EQUAL, 0, 1, family), allow)],
        _PRLIMIT: [(_IF_EQUAL, 0, 1, 0), allow],  # on itself, and not on the process that watches it
    }
    for numbers, allowed in by_first_argument.items():
        block = [(_LOAD, 0, 0, _FIRST_ARGUMENT), *allowed, deny]
        instructions += [(_IF_EQUAL, 0, len(block), numbers[machine]), *block]
    return [*instructions, allow]
