"""Tokenized examples on disk. Neither writing nor reading them takes memory that grows with their number.

Each rank writes the rows of its share to one file, and where each starts to another. The index joins those.
"""

import json
import math
import pickle
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from megarl.data.prompt_order import ComputedEpochs, Mixture
from megarl.data.token_cache import writing_cache
from megarl.examples import Example

INDEX = "index.bin"  # for each example that was kept, its part and its offset there
_SUMMARY = "summary.json"
_ENTRY = np.dtype([("part", "<i8"), ("offset", "<i8")])
_JOINED_ROWS = 1 << 16


def write_part(folder: Path, part: int, results: Iterable[tuple[Example | None, str]]) -> None:
    """Writes one rank's rows. Each is an example with its form, or None with the reason for dropping it."""
    forms = set()
    dropped: Counter[str] = Counter()
    checksum = 0
    path = folder / f"{part}.pickle"
    with writing_cache(path):
        with path.open("wb") as file, path.with_suffix(".offsets").open("wb") as offsets:
            for example, label in results:
                offsets.write((file.tell() if example else -1).to_bytes(8, "little", signed=True))
                if example:
                    pickle.dump(example, file)
                    checksum += _digest(example)
                    forms.add(label)
                else:
                    dropped[label] += 1
        summary = {"forms": sorted(forms), "dropped": dropped, "checksum": checksum}
        path.with_suffix(".json").write_text(json.dumps(summary))


def _digest(example: Example) -> int:
    digest = xxhash.xxh3_64(f"{example.row} {example.margin}".encode())
    for datum in example.sequences:
        digest.update(f"{len(datum.ids)} {datum.prompt_length} {[image.key for image in datum.images]}".encode())
        digest.update(datum.ids.tobytes() + datum.loss_mask.tobytes())
    return digest.intdigest()


def join_parts(folder: Path, parts: int, ends: Sequence[int]) -> None:
    """Writes the index. Row r is in part r modulo `parts`, and `ends` are the rows at which the sources end."""
    kept_ends = np.zeros(len(ends), dtype=np.int64)
    each = max(1, _JOINED_ROWS // parts)
    with (folder / INDEX).open("wb") as index:
        for start in range(0, math.ceil(ends[-1] / parts), each):
            offsets = np.full((each, parts), -1, dtype=np.int64)
            for part in range(parts):
                found = np.fromfile(folder / f"{part}.offsets", dtype="<i8", count=each, offset=8 * start)
                offsets[: len(found), part] = found
            rows = np.flatnonzero(offsets >= 0)
            index.write(np.rec.fromarrays([rows % parts, offsets.ravel()[rows]], dtype=_ENTRY).tobytes())
            kept_ends += np.searchsorted(start * parts + rows, ends)
    summaries = [json.loads((folder / f"{part}.json").read_text()) for part in range(parts)]
    summary = {
        "ends": kept_ends.tolist(),
        "forms": sorted({form for one in summaries for form in one["forms"]}),
        "dropped": sum((Counter(one["dropped"]) for one in summaries), Counter[str]()),
        "key": f"{sum(one['checksum'] for one in summaries) % 2**64:016x}",
    }
    (folder / _SUMMARY).write_text(json.dumps(summary))


class Examples:
    """The examples that were kept, numbered from 0 in the order of their rows."""

    def __init__(self, folder: Path, shuffle: bool, weights: Sequence[float] = ()) -> None:
        summary = json.loads((folder / _SUMMARY).read_text())
        self.folder = folder
        self.key: str = summary["key"]  # a digest of the examples, whatever the number of ranks that wrote them
        self.dropped: dict[str, int] = dict(sorted(summary["dropped"].items()))
        self.forms: list[str] = summary["forms"]
        self.reward_format: dict[str, Any] = {}
        self.sources = [range(*bounds) for bounds in pairwise([0, *summary["ends"]])]
        self.order = (
            Mixture(self.sources, weights, shuffle, ComputedEpochs)
            if weights
            else ComputedEpochs(range(len(self)), shuffle)
        )

    def __len__(self) -> int:
        return self.sources[-1].stop

    def __getitem__(self, number: int) -> Example:
        place = range(len(self))[number] * _ENTRY.itemsize
        part, offset = np.fromfile(self.folder / INDEX, dtype=_ENTRY, count=1, offset=place)[0]
        with (self.folder / f"{part}.pickle").open("rb") as file:
            file.seek(offset)
            return pickle.load(file)

    def __iter__(self) -> Iterator[Example]:
        return (self[number] for number in range(len(self)))
