"""For each value of --sandbox, the command that starts Python in it."""

import os
import re
import shutil
import sys
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from megarl.sandbox.inside.restrictions import is_in_user_namespace
from megarl.sandbox.records import SandboxUnavailable
from megarl.sandbox.visible_paths import library_folders, links_to, masked_paths, package_folders, visible_paths

WORK_FOLDER = "/tmp/megarl-sandbox"
_CAP_SYS_ADMIN = 21
_APPTAINER_THREADS = 64
_SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin"


@dataclass(frozen=True)
class Launcher:
    command: list[str]  # up to and including the interpreter's options
    environment: dict[str, str]
    folder: str = WORK_FOLDER
    isolated: bool = True
    runs_this_python: bool = True
    packages: list[str] = field(default_factory=list)  # to add to sys.path. Running `site` would cost more
    drops_root: bool = False
    own_threads: int = 0  # at most this many of the launcher's count against RLIMIT_NPROC too


def _environment(folder: str) -> dict[str, str]:
    """Return the variables that a program gets. The hash seed is fixed so that a reward repeats."""
    threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
    return threads | {"TMPDIR": folder, "USER": "sandbox", "PYTHONUTF8": "1", "PYTHONHASHSEED": "0"}


def _this_pythons_environment(folder: str) -> dict[str, str]:
    paths = {"HOME": folder, "PATH": f"{os.path.dirname(sys.executable)}:{_SYSTEM_PATH}"}
    libraries = {"LD_LIBRARY_PATH": os.pathsep.join(library_folders())} if library_folders() else {}
    return _environment(folder) | paths | libraries


def bare(folder: str) -> Launcher:
    command = [sys.executable, "-S"]
    return Launcher(command, _this_pythons_environment(folder), folder, isolated=False, packages=package_folders())


def bubblewrap(disk_bytes: int, private: tuple[str, ...]) -> Launcher:
    return _bubblewrap(_find("bwrap"), disk_bytes, private)


@lru_cache(maxsize=16)
def _bubblewrap(program: str, disk_bytes: int, private: tuple[str, ...]) -> Launcher:
    visible = visible_paths()
    # Another user could not read a Python that root has installed under a strict umask.
    drops_root = _is_root() and all(path.stat().st_mode & 0o004 for path in visible)
    command = [program, "--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try"]
    command += ["--as-pid-1", "--die-with-parent", "--new-session", "--hostname", "sandbox", "--cap-drop", "ALL"]
    command += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"] if drops_root else ["--unshare-user"]
    command += ["--proc", "/proc", "--dev", "/dev"]
    for folder in ("/tmp", "/dev/shm"):
        command += ["--perms", "1777", "--size", str(disk_bytes), "--tmpfs", folder]
    command += _mounts(visible, masked_paths(visible, list(private)))
    command += ["--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/", sys.executable, "-S"]
    return Launcher(
        command,
        _this_pythons_environment(WORK_FOLDER),
        packages=package_folders(),
        drops_root=drops_root,
    )


def _mounts(visible: list[Path], masked: list[Path]) -> list[str]:
    """Return the options that show the visible paths, read-only, without the masked ones."""
    links = links_to(visible)
    parents = sorted({parent for path in visible + links for parent in path.parents[:-1]})
    # Where Python lives below a writable folder, a solution could otherwise move it and plant modules for the tests.
    sealed = [parent for parent in parents if str(parent.parent) in ("/tmp", "/dev/shm")]
    options = []
    for parent in parents:
        options += ["--tmpfs" if parent in sealed else "--dir", str(parent)]
    for path in visible:
        options += ["--ro-bind", str(path), str(path)]
    for link in links:
        options += ["--symlink", str(link.resolve()), str(link)]
    for path in masked:
        options += ["--tmpfs", str(path)] if path.is_dir() else ["--ro-bind", os.devnull, str(path)]
    for folder in sealed + [path for path in masked if path.is_dir()]:
        options += ["--remount-ro", str(folder)]
    return options


def apptainer(image: str) -> Launcher:
    """Return a launcher for the image's own `python3`, with nothing of this machine's mounted."""
    path = Path(image).expanduser().absolute()
    if not path.exists():
        raise SandboxUnavailable(f"there is no image {image}")
    program = _find("apptainer")
    command = [program, "--silent", "exec", "--containall", "--no-init", "--net", "--network", "none", "--cwd", "/"]
    command += ["--no-mount", "home,cwd,hostfs,bind-paths,sys"]
    if not os.geteuid():
        command += ["--no-privs", "--add-caps", "CAP_SETUID,CAP_SETGID"] if _is_root() else ["--no-privs"]
    for name, value in _environment(WORK_FOLDER).items():
        command += ["--env", f"{name}={value}"]
    environment = {"PATH": f"{os.path.dirname(program)}:{_SYSTEM_PATH}:/usr/sbin:/sbin"}
    return Launcher(
        [*command, str(path), "python3", "-s"],
        environment,
        runs_this_python=False,
        drops_root=_is_root(),
        own_threads=0 if _is_root() else _APPTAINER_THREADS,
    )


def _find(name: str) -> str:
    folders = [os.environ.get("PATH", os.defpath), os.path.dirname(sys.executable)]
    if not (program := shutil.which(name, path=os.pathsep.join(folders))):
        raise SandboxUnavailable(f"{name} is not on the PATH")
    return os.path.abspath(program)


def _is_root() -> bool:
    """Whether this is the machine's own root, with the right to make namespaces, and not a container's stand-in."""
    if os.geteuid() or is_in_user_namespace():
        return False
    capabilities = re.findall(r"^CapEff:\s*(\w+)", Path("/proc/self/status").read_text(), re.MULTILINE)
    return bool(int(capabilities[0], 16) >> _CAP_SYS_ADMIN & 1)
