"""The time that a save adds to a step when the optimizer is on the host. Every second step is followed by a save."""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.step import MODEL, never_ties, time_calls

TOKENS, WAIT_SECONDS = 96, 7  # either makes a rollout that is longer than the save


def waits(completions: list[Any], **_: Any) -> list[float]:
    time.sleep(WAIT_SECONDS)
    return never_ties(completions)


def measure(folder: Path, data: str, pairs: int, waiting: bool) -> dict[str, Any]:
    """Times all that a save can delay: from the end of one step's weight sync to the next step's updates.

    The rollout computes on the host, or with `waiting` mostly waits, as the host does while a GPU generates.
    """
    os.environ["MEGARL_THREADS"] = "1"  # on a GPU the rollout leaves the host's cores free, and here it leaves one
    from megarl.runtime import device

    device.prepare_environment()
    device.select()
    from megarl.run.callbacks import Callbacks
    from megarl.run.checkpointer import Checkpointer
    from megarl.startup.train_job import launch

    synced, updating = [], []
    saves = time_calls(Checkpointer, "save")

    class Clock(Callbacks):
        def after_weight_update(self) -> None:
            synced.append(time.perf_counter())

        def before_update(self, samples: Any, step: int) -> None:
            updating.append(time.perf_counter())

    settings = {"model": MODEL, "data": data, "out": folder / "run", "reward": never_ties, "steps": 2 * pairs + 1}
    settings |= {"prompts_per_step": 1, "samples_per_prompt": 2, "max_prompt_tokens": 64, "max_new_tokens": TOKENS}
    settings |= {"optimizer_offload": "on", "save_every": 2, "keep_checkpoints": 1}
    if waiting:
        settings |= {"reward": waits, "max_new_tokens": 4}
    out = launch(settings | {"sampling_options": {"ignore_eos": True}}, lambda *_: Clock())
    spans = [end - start for start, end in zip(synced, updating, strict=False)]
    size = sum(file.stat().st_size for file in out.glob("checkpoints/*/*.distcp"))
    return {"without": spans[1::2], "with": spans[2::2], "save": saves[:-1], "alone": saves[-1], "bytes": size}


if __name__ == "__main__":
    scratch = Path(sys.argv[1])
    (scratch / "result.json").write_text(
        json.dumps(measure(scratch, sys.argv[2], int(sys.argv[3]), sys.argv[4] == "waits"))
    )
