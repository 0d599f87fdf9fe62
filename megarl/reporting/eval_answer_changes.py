"""Which held-out prompts went from wrong to right, and back, between a run's first evaluation and its last."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megarl.reporting import records

Record = dict[str, Any]


@dataclass
class Changes:
    first_step: int
    last_step: int
    prompts: int
    gained: list[tuple[Record, Record]]  # a response from before and one from after
    lost: list[tuple[Record, Record]]

    @classmethod
    def read(cls, folder: Path) -> "Changes | None":
        files = records.by_step(folder)
        if len(files) < 2:
            return None
        before, after = _verdicts(files[min(files)]), _verdicts(files[max(files)])
        pairs = [(before[key], after[key]) for key in before if key in after]
        changed = [pair for pair in pairs if pair[0].get("passed") != pair[1].get("passed")]
        gained, lost = ([pair for pair in changed if bool(pair[side].get("passed"))] for side in (1, 0))
        return cls(min(files), max(files), len(pairs), gained, lost) if pairs else None


def _verdicts(file: Path) -> dict[str, Record]:
    """Returns a typical response for each prompt: one that passed if most did, and otherwise one that did not."""
    groups = defaultdict(list)
    for record in records.read(file):
        if record.get("reward") is not None:
            groups[repr((record.get("task", ""), record.get("row"), record.get("prompt")))].append(record)
    ordered = {key: sorted(group, key=lambda record: bool(record.get("passed"))) for key, group in groups.items()}
    return {key: group[(len(group) - 1) // 2] for key, group in ordered.items()}
