"""Answers that end when they will, so that a few are long: waiting for them, carrying them, and TRL."""

import json
import sys
from pathlib import Path
from typing import Any

from benchmarks.step import GROUP, MODEL, never_ties, timed_trl, trl_config

PROMPTS, MAX_TOKENS = 2, 384


def with_megarl(folder: Path, data: str, steps: int, staleness: int) -> dict[str, Any]:
    import megarl
    from megarl.runtime import device

    device.select()
    from megarl.run.checkpointer import Checkpointer

    Checkpointer.save = Checkpointer.export = lambda *_, **__: []  # TRL saves nothing either
    settings = {"model": MODEL, "data": data, "out": folder / "run", "reward": never_ties, "steps": steps}
    settings |= {"prompts_per_step": PROMPTS, "samples_per_prompt": GROUP, "shuffle": False}
    out = megarl.train(settings | {"max_prompt_tokens": 256, "max_new_tokens": MAX_TOKENS, "max_staleness": staleness})
    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    names = {"step": "time/step", "rollout": "time/rollout", "tokens": "tokens/response"}
    return {name: [row[key] for row in rows] for name, key in names.items()}


def with_trl(folder: Path, data: str, steps: int) -> dict[str, Any]:
    import datasets
    import trl

    tokens = []

    def counting(completions: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float]:
        tokens.append(sum(map(len, completion_ids)))
        return never_ties(completions)

    rows = datasets.Dataset.from_list([json.loads(line) for line in Path(data).read_text().splitlines()])
    config = trl_config(folder, steps, PROMPTS, MAX_TOKENS)
    return timed_trl(trl.GRPOTrainer(MODEL, counting, config, rows)) | {"tokens": tokens}


if __name__ == "__main__":
    name, place, arguments = sys.argv[1:]
    (Path(place) / "result.json").write_text(json.dumps(globals()[name](Path(place), **json.loads(arguments))))
