"""The run folder's JSON-lines files."""

import json
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from megarl.errors import writing


def to_lines(records: Iterable[dict[str, Any]]) -> str:
    """Strict JSON, in which a number that is not finite is null."""

    def strict(value: Any) -> Any:
        if isinstance(value, list):
            return [strict(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return "".join(json.dumps({name: strict(value) for name, value in record.items()}) + "\n" for record in records)


def append(path: Path, records: Iterable[dict[str, Any]]) -> None:
    with writing(path), path.open("a") as file:
        file.write(to_lines(records))
        file.flush()
        os.fsync(file.fileno())  # a checkpoint must never be ahead of its metrics


def read(path: Path) -> list[dict[str, Any]]:
    """A line that a crash or a live run left unfinished is skipped."""
    records = []
    for line in path.read_text(encoding="utf-8", errors="replace").split("\n") if path.exists() else ():
        try:
            record = json.loads(line)
        except ValueError:
            continue
        if isinstance(record, dict) and isinstance(record.get("step"), int):
            records.append(record)
    return records
