"""megarl.json: what a checkpoint is, and the size of each of its files."""

import json
import os
import shutil
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from megarl.checkpoint import checksums
from megarl.errors import Damaged, UsageError

FORMAT = 1
NAME = "megarl.json"
_REPLACED = ".replaced"


def is_checkpoint(folder: Path) -> bool:
    return (folder / NAME).is_file()


@dataclass
class TaskProgress:
    position: int = 0  # in its own stream of prompts
    drawn: int = 0  # of those, the ones that had not retired
    carried: int = 0  # its groups that have begun and have not been trained
    owed: str = "0"  # as a fraction: how many groups short of its weight it is
    ties_in_a_row: int | None = None  # under dynamic sampling; None while all of its groups have tied
    retired: str = ""  # a bit for each row, deflated, in base 64


@dataclass
class Progress:
    step: int = 0
    position: int = 0  # prompts drawn, of all tasks
    carried: int = 0  # of those, the ones that have not been trained yet
    schedule_steps: int = 0  # fixed at the first start, or by --schedule-steps
    kl_coef: float = 0.0
    updates: dict[str, int] = field(default_factory=dict)  # Adam's count, by role
    eval_seconds: float = 0.0  # of the last evaluation
    save_seconds: float = 0.0  # of the last save
    best: dict[str, Any] = field(default_factory=dict)  # for --keep-best: the metric, its value and the step
    unreported: dict[str, float] = field(default_factory=dict)  # the step's metrics, until they are in metrics.jsonl
    tasks: dict[str, TaskProgress] = field(default_factory=dict)
    forgotten: int = 0  # prompts drawn that do not count towards --epochs, since their data has changed
    is_dry: bool = False  # every prompt has retired

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "Progress":
        return replace(cls(**stored), tasks={name: TaskProgress(**own) for name, own in stored["tasks"].items()})


@dataclass
class Manifest:
    format: int = FORMAT
    progress: dict[str, Any] = field(default_factory=dict)  # empty in a converted model
    settings: dict[str, Any] = field(default_factory=dict)  # in a converted model, only `model`: its source
    fingerprints: dict[str, str] = field(default_factory=dict)
    adapters: dict[str, dict[str, Any]] = field(default_factory=dict)  # PEFT's config, by role
    files: dict[str, int] = field(default_factory=dict)

    def write(self, folder: Path) -> None:
        self.files = {
            str(path.relative_to(folder)): path.stat().st_size for path in folder.rglob("*") if path.is_file()
        }
        (folder / NAME).write_text(json.dumps(asdict(self), indent=1))
        checksums.write(folder)

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        """Reads the manifest, and checks small files' content and the others' size. Tensors are checked when read."""
        checksums.check(folder)
        try:
            stored = json.loads((folder / NAME).read_text())
            version = stored["format"]
        except (OSError, ValueError, KeyError):
            raise Damaged(folder / NAME, "is missing or damaged") from None
        if version > FORMAT:
            raise UsageError(f"{folder} has format {version}, and this megarl reads up to {FORMAT}. Upgrade megarl.")
        for name, size in stored["files"].items():
            found = (folder / name).stat().st_size if (folder / name).exists() else None
            if found != size:
                state = "is missing" if found is None else f"has {found:,} bytes instead of {size:,}"
                raise Damaged(folder / name, state)
        return cls(**stored)


def aside(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.partial")


def begin(folder: Path) -> None:
    """Make an empty place to write what will become `folder`."""
    shutil.rmtree(aside(folder), ignore_errors=True)
    aside(folder).mkdir(parents=True)


def publish(folder: Path) -> None:
    """Flush what was written aside, then give it its name in one rename. What had that name is deleted last."""
    for path in [*aside(folder).rglob("*"), aside(folder)]:
        _flush(path)
    replaced = folder.with_name(f".{folder.name}{_REPLACED}")
    if folder.exists():
        discard(replaced)
        folder.rename(replaced)
    aside(folder).rename(folder)
    _flush(folder.parent)
    discard(replaced)


def recover(parent: Path) -> None:
    """Deletes what a killed job left half written, and puts back a folder that it was just replacing."""
    for replaced in parent.glob(f".*{_REPLACED}"):
        folder = parent / replaced.name[1:].removesuffix(_REPLACED)
        if folder.exists():
            discard(replaced)
        else:
            replaced.rename(folder)
    for leftover in parent.glob(".*.partial"):
        shutil.rmtree(leftover, ignore_errors=True)


def discard(folder: Path) -> None:
    """Deletes a folder. It is renamed first, so that a half-deleted one never looks whole."""
    if folder.exists():
        doomed = folder.with_name(f".{folder.name}.old.partial")
        shutil.rmtree(doomed, ignore_errors=True)
        shutil.rmtree(folder.rename(doomed))


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
