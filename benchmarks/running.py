"""What the benchmarks share: a process for each trainer, and medians."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any


def child(scratch: Path, command: list[str], *arguments: str, **environment: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        line = [sys.executable, "-m", *command, folder, *arguments]
        done = subprocess.run(line, capture_output=True, text=True, env=os.environ | environment)
        if done.returncode:
            sys.exit(done.stdout[-2000:] + done.stderr[-4000:])
        return json.loads((Path(folder) / "result.json").read_text())


def median(values: list[float]) -> float:
    """The first value is a warm-up."""
    return statistics.median(values[1:])


def spread(values: list[float]) -> str:
    return f"{median(values):.3g} ({min(values[1:]):.3g}-{max(values[1:]):.3g})"


def write(path: Path, chats: list[Any]) -> str:
    path.write_text("".join(json.dumps({"prompt": chat}) + "\n" for chat in chats))
    return str(path)
