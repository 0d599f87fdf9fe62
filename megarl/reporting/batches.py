"""--save-batches: the sequences that a step trained on."""

from collections.abc import Iterable
from pathlib import Path

from megarl.checkpoint.run_folder import write_atomically
from megarl.examples import Example
from megarl.reporting import records

SIDES = ("chosen", "rejected")


def write_batch(folder: Path, step: int, examples: Iterable[Example], are_pairs: bool) -> None:
    rows = [
        {"row": example.row, "ids": datum.ids.tolist(), "loss_mask": datum.loss_mask.astype(int).tolist()}
        | ({"side": SIDES[place]} if are_pairs else {})
        | ({"margin": example.margin} if example.margin else {})
        for example in examples
        for place, datum in enumerate(example.sequences)
    ]
    write_atomically(folder / "batches" / f"step_{step:06d}.jsonl", records.to_lines(rows))
