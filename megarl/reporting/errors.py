"""Sort the errors of rewards, environments and agents into kinds, so that each is shown once."""

import re
from collections import Counter, defaultdict
from typing import Any, NamedTuple

from megarl.trajectories import ScoredTrajectory, by_task

MAX_VARIANTS = 5  # of one origin's message; more than that, and it is taken to quote the response
_LAST_FRAME = re.compile(r'.*\n  (File "[^\n]*", line \d+)[^\n]*\n(?: [^\n]*\n)*([\w.]+)(.*)', re.DOTALL)
_PARTICULARS = re.compile(r"""(?<!\w)'[^'\n]*'|"[^"\n]*"|0x[0-9a-f]+|\d+""")


class Kind(NamedTuple):
    origin: str  # an exception's type and line, or the first words of any other error
    message: str  # without numbers and quotations


def kind_of(error: str) -> Kind:
    if found := _LAST_FRAME.match(error):
        return Kind(f"{found[2]} at {found[1]}", _PARTICULARS.sub("", found[3]))
    message = _PARTICULARS.sub("", error)
    return Kind(" ".join(message.split()[:4]), message)


def by_kind(errors: list[str]) -> dict[Kind, list[str]]:
    kinds = {error: kind_of(error) for error in errors}
    variants = Counter(kind.origin for kind in set(kinds.values()))
    found = defaultdict(list)
    for error in errors:
        kind = kinds[error]
        found[kind if variants[kind.origin] <= MAX_VARIANTS else Kind(kind.origin, "")].append(error)
    return found


def error_records(step: int, samples: list[ScoredTrajectory]) -> list[dict[str, Any]]:
    """Returns the lines of errors.jsonl for a step or an evaluation: each kind's count and first text."""
    held_out = samples[0].key.held_out
    return [
        {"step": step, "held_out": held_out, "task": task, "name": name, "count": len(alike), "error": alike[0]}
        for task, own in by_task(samples).items()
        for name in dict.fromkeys(name for sample in own for name in sample.errors)
        for alike in by_kind([sample.errors[name] for sample in own if name in sample.errors]).values()
    ]


def summarized(records: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns the first record of each kind, with the whole run's count, most frequent first."""
    summary = []
    origins = [(record.get("task", ""), record.get("name")) for record in records]
    for origin in dict.fromkeys(origins):
        own = [record for record, its in zip(records, origins, strict=True) if its == origin and "error" in record]
        for alike in map(set, by_kind([record["error"] for record in own]).values()):
            seen = [record for record in own if record["error"] in alike]
            summary.append(seen[0] | {"count": sum(record["count"] for record in seen)})
    return sorted(summary, key=lambda record: -record["count"])
