"""The run folder: who may write to it, and what state it is in."""

import errno
import fcntl
import itertools
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

import yaml

from megarl import console
from megarl.checkpoint import manifest
from megarl.checkpoint.manifest import Manifest
from megarl.errors import Damaged, UsageError, writing

# A job that was killed leaves "running". The Slurm templates requeue after that and after "paused".
Status = Literal["running", "paused", "finished", "failed"]
LOCK = ".megarl.lock"
INTERIM = "interim"  # an empty file in a checkpoint that was saved by time, or before a stop
DOCTORS = {"doctor.json", "doctor"}  # the doctor may have been given the same --out


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = path / "checkpoints"
        self.descriptor: int | None = None

    @property
    def is_run(self) -> bool:
        return (self.path / LOCK).exists() or all(
            (self.path / name).exists() for name in ("status", "config.yaml", "logs")
        )

    def check(self) -> None:
        if os.path.isdir(self.path) and not os.access(self.path, os.R_OK | os.W_OK | os.X_OK):
            raise UsageError(f"--out {self.path} is not yours to write to. Choose another folder.")
        if self.path.is_file() or (self.path.exists() and not self.is_run and set(os.listdir(self.path)) - DOCTORS):
            raise UsageError(f"--out {self.path} is not empty and is not a megarl run. Choose a new folder.")

    def lock(self) -> None:
        """Locks the folder. The kernel drops the lock when the process ends, so a dead job blocks no successor."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self.descriptor = os.open(self.path / LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise UsageError(f"Cannot write to --out {self.path}: {error.strerror}.") from None
        try:
            fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                self.unlock()
                owner = (self.path / LOCK).read_text()
                raise UsageError(
                    f"Another job ({owner}) is using {self.path}. Stop it, or choose another --out."
                ) from None
            console.warn(f"{self.path} is on a file system without locks. Do not start a second job on it.")
        with suppress(OSError):  # on a full disk the lock holds without its owner's name
            os.ftruncate(self.descriptor, 0)
            os.write(self.descriptor, f"process {os.getpid()} on {os.uname().nodename}".encode())
        manifest.recover(self.path)
        manifest.recover(self.checkpoints)

    def unlock(self) -> None:
        if self.descriptor is not None:
            os.close(self.descriptor)
            self.descriptor = None

    @property
    def status(self) -> str:
        return (self.path / "status").read_text().strip() if (self.path / "status").exists() else ""

    @property
    def settings(self) -> dict[str, Any]:
        """Those of the run's last start."""
        path = self.path / "config.yaml"
        return yaml.safe_load(path.read_bytes()) if path.exists() else {}

    def set_status(self, status: Status) -> None:
        write_atomically(self.path / "status", status + "\n")

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step_{step:06d}"

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step_(\d+)", path.name) for path in self.checkpoints.glob("step_*"))
        return sorted(int(name[1]) for name in names if name)

    def interim_steps(self) -> list[int]:
        return [step for step in self.steps() if (self.checkpoint(step) / INTERIM).exists()]

    def prune(self, keep: int, best_step: int | None) -> None:
        """Leaves the newest `keep` checkpoints (all if 0), and beside them the newest interim one and the best."""
        interim = self.interim_steps()
        scheduled = [step for step in self.steps() if step not in interim]
        for step in scheduled[:-keep] + interim[:-1]:
            if step != best_step:
                manifest.discard(self.checkpoint(step))

    def latest(self) -> Manifest | None:
        steps = self.steps()
        if not steps:
            return None
        with self.explaining_damage():
            return Manifest.read(self.checkpoint(steps[-1]))

    @property
    def result(self) -> Path | None:
        """The trained model, if the run has ever finished."""
        return next((self.path / name for name in ("hf", "adapter") if (self.path / name).exists()), None)

    @contextmanager
    def explaining_damage(self) -> Iterator[None]:
        """Adds what to do to the error, if the newest checkpoint turns out to be damaged."""
        try:
            yield
        except Damaged as error:
            steps = self.steps()
            if not steps or not error.file.is_relative_to(self.checkpoint(steps[-1])):
                raise
            raise UsageError(f"{error} {self._way_on(steps)}") from None

    def _way_on(self, steps: list[int]) -> str:
        newest = self.checkpoint(steps[-1])
        if steps[1:]:
            names = (newest.with_name(f"{newest.name}.damaged{number or ''}") for number in itertools.count())
            free = next(name for name in names if not name.exists())
            return f"To carry on from {self.checkpoint(steps[-2]).name}, rename {newest} to {free.name} and run again."
        if self.result:
            return f"The trained model is unaffected. To train it further, give --model {self.result} and a new --out."
        return "There is no earlier checkpoint, so otherwise train again in a new --out."


def write_atomically(path: Path, text: str) -> None:
    """Writes a file atomically: a reader, or a crash, sees the old text or the new."""
    partial = path.with_name(f".{path.name}.new")
    with writing(path):
        path.parent.mkdir(exist_ok=True)
        partial.write_text(text, encoding="utf-8")
        partial.replace(path)
