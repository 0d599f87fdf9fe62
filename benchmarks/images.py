"""The job of examples/recipes/shapes.yaml, with a frozen tower and one tile an image, for one trainer."""

import json
import resource
import sys
from pathlib import Path
from typing import Any

from benchmarks.step import GROUP, never_ties, timed_trl, trl_config
from megarl.commands import prepare_data

MODEL, TILE, PROMPTS, TOKENS = "HuggingFaceTB/SmolVLM-256M-Instruct", 512, 2, 12


def with_megarl(folder: Path, data: Path, steps: int) -> dict[str, Any]:
    import megarl
    from megarl.runtime import device

    device.reset_peak = lambda: None  # so that the kernel's figure covers the whole run, as it does for TRL
    settings = {"model": MODEL, "data": data, "out": folder / "run", "reward": never_ties, "steps": steps}
    settings |= {"prompts_per_step": PROMPTS, "samples_per_prompt": GROUP, "max_pixels": TILE**2, "shuffle": False}
    settings |= {"max_prompt_tokens": 128, "max_new_tokens": TOKENS, "sampling_options": {"ignore_eos": True}}
    rows = [json.loads(line) for line in (megarl.train(settings) / "metrics.jsonl").read_text().splitlines()]
    return {name: [row[f"time/{name}"] for row in rows] for name in ("step", "rollout", "train")}


def with_trl(folder: Path, data: Path, steps: int) -> dict[str, Any]:
    import datasets
    import transformers
    import trl
    from PIL import Image

    rows = [
        {
            "prompt": [{"role": "user", "content": row["question"].removeprefix("<image>")}],
            "image": Image.open(data.parent / row["images"][0]),
        }
        for row in map(json.loads, data.read_text().splitlines())
    ]
    processor = transformers.AutoProcessor.from_pretrained(MODEL, size={"longest_edge": TILE}, padding_side="left")
    config = trl_config(folder, steps, PROMPTS, TOKENS, generation_kwargs={"min_new_tokens": TOKENS})
    trainer = trl.GRPOTrainer(MODEL, never_ties, config, datasets.Dataset.from_list(rows), processing_class=processor)
    for tower in (trainer.model.model.vision_model, trainer.model.model.connector):
        tower.requires_grad_(False)
    return timed_trl(trainer)


if __name__ == "__main__":
    name, folder, steps = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
    prepare_data.main(["shapes", str(folder / "data"), "--rows", str(PROMPTS * steps)])
    result = globals()[name](folder, folder / "data" / "train.jsonl", steps)
    result["peak_bytes"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    (folder / "result.json").write_text(json.dumps(result))
