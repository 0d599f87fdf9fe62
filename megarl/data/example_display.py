"""An example as text for the terminal, with its targets marked."""

from itertools import groupby
from typing import Any

from megarl.console import printable
from megarl.datum import Datum
from megarl.examples import Example

OPEN = "[[["
CLOSE = "]]]"
MAX_RUN_CHARACTERS = 400
MAX_RUNS = 8
MAX_SEQUENCES = 2


def marked(example: Example, tokenizer: Any) -> str:
    """Returns the example's text with each run of targets between `OPEN` and `CLOSE`, shortened if it is long."""
    count = len(example.sequences)
    lines = []
    for number, datum in enumerate(example.sequences[:MAX_SEQUENCES], 1):
        name = f"Row {example.row + 1}" + (f", sequence {number} of {count}" if count > 1 else "")
        lines.append(f"{name}: {len(datum.ids):,} tokens, {int(datum.loss_mask.sum()):,} trained, in {OPEN} {CLOSE}")
        lines += [f"  | {line}" for line in _text(datum, tokenizer).split("\n")]
    return printable("\n".join(lines))


def _text(datum: Datum, tokenizer: Any) -> str:
    ids = datum.ids.tolist()
    hidden = {at for image in datum.images for at in range(image.start + 1, image.stop)}  # one token stands for each
    runs = []
    for is_target, places in groupby(range(len(ids)), key=datum.loss_mask.__getitem__):
        text = tokenizer.decode([ids[at] for at in places if at not in hidden], clean_up_tokenization_spaces=False)
        if len(text) > MAX_RUN_CHARACTERS:
            half = MAX_RUN_CHARACTERS // 2
            text = f"{text[:half]} [... {len(text) - 2 * half:,} characters ...] {text[-half:]}"
        runs.append(f"{OPEN}{text}{CLOSE}" if is_target else text)
    if len(runs) > MAX_RUNS:
        runs[MAX_RUNS // 2 : -MAX_RUNS // 2] = [" [... more turns ...] "]
    return "".join(runs)
