"""Find and check --python, and build the command and the environment that start a worker under it."""

import glob
import os
import re
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import Any

import cloudpickle

from megarl.config.rewards import callable_name
from megarl.config.user_code import CodeSettings
from megarl.errors import UsageError
from megarl.process_settings import CLOUDPICKLE_VARIABLE, HIDDEN_PATHS_VARIABLE, SANDBOX_VARIABLE, ProcessSettings

OLDEST_PYTHON = (3, 10)
PROBE_SECONDS = 60
_PROBE = "import sys; print('version %d.%d' % sys.version_info[:2])"
_HIDDEN = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_BOOTSTRAP = Path(__file__).with_name("bootstrap.py")
_HOW = "Give a virtual environment, or its bin/python, at a path that every node has."


def process_settings(settings: CodeSettings) -> ProcessSettings:
    """Return how to start a process for the user's own code. Raise `UsageError` if --python cannot run one."""
    python = _located(settings.python) if settings.python else sys.executable
    if Path(python).parent == Path(sys.executable).parent and Path(python).samefile(sys.executable):
        python = ""
    else:
        _check_version(python)
    return ProcessSettings(python, settings.sandbox, _job_paths(dict(settings)))


def check_can_travel(target: Any, flag: str, process: ProcessSettings) -> None:
    """Refuse a function or a class that was given from Python, if it is to run under another interpreter."""
    if process.python and not isinstance(target, str):
        name = callable_name(next(iter(target.values())) if isinstance(target, dict) else target)
        raise UsageError(
            f"{flag} was given the object {name}, which cannot be sent to --python {process.python}. "
            "Put it in a file and give file.py:name, or leave out --python."
        )


def where(process: ProcessSettings) -> str:
    """Return the words that name another interpreter in an error, or none."""
    return f" under --python {process.python}" if process.python else ""


def worker_command(process: ProcessSettings, descriptor: int) -> list[str]:
    """Return a worker's command. Only under megarl's own interpreter does it search the trainer's `sys.path`."""
    paths = [] if process.python else [os.fspath(entry) for entry in sys.path]
    return [process.python or sys.executable, str(_BOOTSTRAP), str(descriptor), *paths]


def worker_environment(process: ProcessSettings) -> dict[str, str]:
    """Return a worker's variables: no GPU, no rank, and another interpreter's virtual environment activated."""
    environment = {name: value for name, value in os.environ.items() if name not in _HIDDEN}
    environment.setdefault("OMP_NUM_THREADS", "1")  # the cores are the trainer's
    environment |= {"CUDA_VISIBLE_DEVICES": "", SANDBOX_VARIABLE: process.sandbox}
    environment[HIDDEN_PATHS_VARIABLE] = os.pathsep.join(process.hidden_paths)
    if not process.python:
        return environment
    programs = Path(process.python).parent
    for name in ("PYTHONHOME", "PYTHONPATH", "VIRTUAL_ENV"):
        environment.pop(name, None)
    if (programs.parent / "pyvenv.cfg").is_file():
        environment["VIRTUAL_ENV"] = str(programs.parent)
    if sources := [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if _holds_only_source(entry)]:
        environment["PYTHONPATH"] = os.pathsep.join(sources)
    environment["PATH"] = os.pathsep.join([str(programs), *os.get_exec_path()])
    return environment | {CLOUDPICKLE_VARIABLE: cloudpickle.cloudpickle.__file__}


def _job_paths(settings: dict[str, Any]) -> tuple[str, ...]:
    """Return the absolute paths of the run folder and the local data, if these settings are a whole config."""
    sources = [*settings.get("data", ()), *settings.get("eval_data", ())]
    patterns = [os.path.expanduser(source) for source in sources if isinstance(source, str)]
    paths = [path for one in patterns for path in ([one] if os.path.exists(one) else glob.glob(one, recursive=True))]
    if out := settings.get("out"):
        paths.append(os.path.expanduser(out))
    return tuple(map(os.path.abspath, paths))


def _holds_only_source(folder: str) -> bool:
    """Return whether an entry of PYTHONPATH is a project's folder. Installed packages are for megarl's interpreter."""
    is_standard_library = Path(folder).is_relative_to(Path(os.__file__).parent)
    return bool(folder) and not is_standard_library and not any(Path(folder).glob("*.dist-info"))


def _located(given: str) -> str:
    """Return the interpreter's absolute path. Links stay, since a virtual environment's interpreter is one."""
    path = os.path.expanduser(given)
    if os.path.isdir(path):
        path = os.path.join(path, "bin", "python")
    if found := shutil.which(path):
        return os.path.abspath(found)
    if os.path.exists(path):
        raise UsageError(f"--python {given}: {path} is not a program. {_HOW}")
    if os.path.islink(path):
        raise UsageError(f"--python {given}: {path} is a link to {os.path.realpath(path)}, which is missing. {_HOW}")
    raise UsageError(f"--python {given}: there is no {path}. {_HOW}")


@cache
def _check_version(python: str) -> None:
    try:
        probe = subprocess.run(
            [python, "-c", _PROBE],
            env=worker_environment(ProcessSettings(python)),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=PROBE_SECONDS,
        )
    except OSError as error:
        raise UsageError(f"--python {python} does not start: {error.strerror}. {_HOW}") from None
    except subprocess.TimeoutExpired:
        raise UsageError(f"--python {python} did not start in {PROBE_SECONDS} s. {_HOW}") from None
    if not (version := re.search(r"^version (\d+)\.(\d+)$", probe.stdout, re.MULTILINE)):
        said = probe.stderr.strip()[-500:] or f"it ended with exit status {probe.returncode}"
        raise UsageError(f"--python {python} is not a working Python: {said}\n{_HOW}")
    if (int(version[1]), int(version[2])) < OLDEST_PYTHON:
        raise UsageError(
            f"--python {python} is Python {version[1]}.{version[2]}. "
            f"Make its virtual environment with Python {'.'.join(map(str, OLDEST_PYTHON))} or newer."
        )
