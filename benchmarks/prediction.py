"""Short runs of many kinds, each with the step time that the planner predicted from this machine's rates."""

import json
import sys
from pathlib import Path
from typing import Any

from benchmarks.step import MODEL, never_ties

BASE = {"prompts_per_step": 4, "samples_per_prompt": 8, "max_prompt_tokens": 256, "max_new_tokens": 12}
# By name: the ranks, the data, and what differs. No constant in planning/timing.py is fitted to any of them.
# runtime/microbenchmarks.py's way of measuring was settled on the first.
WORKLOADS: dict[str, tuple[int, str, dict[str, Any]]] = {
    "4 x 8 samples of 12 tokens": (1, "short", {}),
    "1 x 8 of 64 tokens": (1, "short", {"prompts_per_step": 1, "max_new_tokens": 64}),
    "GSM8K prompts, 8 x 2 of 4 tokens": (
        1,
        "long",
        {"prompts_per_step": 8, "samples_per_prompt": 2, "max_new_tokens": 4},
    ),
    "PPO with a reference": (1, "short", {"algo": "ppo", "kl_coef": 0.05, "prompts_per_step": 2}),
    "LoRA, two updates, recomputed": (1, "short", {"lora_rank": 8, "updates_per_step": 2, "recompute": "on"}),
    "PP2": (2, "short", {"pp": 2}),
    "DP2": (2, "short", {}),
}

if __name__ == "__main__":
    import megarl

    folder, settings = Path(sys.argv[1]), json.loads(sys.argv[2])
    fixed = {"model": MODEL, "out": folder / "run", "reward": never_ties, "sampling_options": {"ignore_eos": True}}
    out = megarl.train(BASE | fixed | settings)
    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    times = {key.removeprefix("time/"): [row[key] for row in rows] for key in rows[-1] if key.startswith("time/")}
    (folder / "result.json").write_text(json.dumps(times))
