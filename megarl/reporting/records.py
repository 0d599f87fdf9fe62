"""The run folder's JSON-lines files."""

import itertools
import json
import math
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from megarl.checkpoint.run_folder import write_atomically
from megarl.errors import writing

STEP_FOLDERS = ("rollouts", "eval", "batches")  # each has a file for a step


def to_lines(records: Iterable[dict[str, Any]]) -> str:
    """Returns the records as lines of strict JSON, in which a number that is not finite is null."""

    def strict(value: Any) -> Any:
        if isinstance(value, list):
            return [strict(item) for item in value]
        if isinstance(value, dict):
            return {str(name): strict(item) for name, item in value.items()}
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return "".join(json.dumps(strict(record), default=str) + "\n" for record in records)  # an answer may be a date


def by_reward(figures: dict[str, float]) -> dict[str, float | None]:
    """Returns each reward's score before its weight, or None where it failed or did not apply."""
    names = dict.fromkeys(name.partition("/")[0] for name in figures)
    return {name: figures.get(f"{name}/mean") for name in names}


def append(path: Path, records: Iterable[dict[str, Any]]) -> None:
    with writing(path), path.open("a") as file:
        file.write(to_lines(records))
        file.flush()
        os.fsync(file.fileno())  # a checkpoint must never be ahead of its metrics


def read(path: Path) -> list[dict[str, Any]]:
    """Returns a file's records. A line that a crash or a live run left unfinished is skipped."""
    records = []
    for line in path.read_text(encoding="utf-8", errors="replace").split("\n") if path.exists() else ():
        try:
            record = json.loads(line)
        except ValueError:
            continue
        if isinstance(record, dict) and isinstance(record.get("step"), int):
            records.append(record)
    return records


def by_step(folder: Path) -> dict[int, Path]:
    """Returns the files of one of `STEP_FOLDERS`, in order."""
    names = ((path.stem.removeprefix("step_"), path) for path in folder.glob("step_*.jsonl"))
    return dict(sorted((int(number), path) for number, path in names if number.isdecimal()))


def keep_up_to(path: Path, step: int) -> None:
    write_atomically(path, to_lines(record for record in read(path) if record["step"] <= step))


def set_aside(folder: Path, first_step: int) -> Path | None:
    """Moves a run's records from `first_step` on into a new folder, which it returns if there were any.

    The metrics and the settings are copied whole, so that `megarl report` can read that folder.
    """
    logs = [path for name in ("metrics", "samples", "errors") if (path := folder / f"{name}.jsonl").exists()]
    later = {path: [record for record in read(path) if record["step"] >= first_step] for path in logs}
    files = [path for name in STEP_FOLDERS for n, path in by_step(folder / name).items() if n >= first_step]
    if not files and not any(later.values()):
        return None
    aside = next(path for n in itertools.count(1) if not (path := folder / "superseded" / str(n)).exists())
    with writing(aside):
        aside.mkdir(parents=True)
        for path, records in later.items():
            write_atomically(aside / path.name, to_lines(records))
        for path in filter(Path.exists, (folder / "metrics.jsonl", folder / "config.yaml")):
            shutil.copyfile(path, aside / path.name)
        for path in files:
            (aside / path.parent.name).mkdir(exist_ok=True)
            path.rename(aside / path.parent.name / path.name)
    for path in logs:
        keep_up_to(path, first_step - 1)
    return aside
