"""Supervised training, DPO or a reward model, by megarl or by TRL, in a process of its own. Writes each step's
seconds and the peak memory."""

import json
import random
import resource
import sys
from pathlib import Path
from typing import Any

from benchmarks.step import MODEL, step_seconds

BATCH = 8
WORDS = ["the", "a", "river", "stone", "market", "quickly", "under", "green", "seven", "because"]
WORDS += ["house", "letter", "winter", "after", "small", "voice"]


def write_rows(path: Path, method: str, steps: int) -> str:
    """Sequences of about 60 to 260 tokens, the same lengths in each step. A pair's prompt is three quarters of one."""
    rng = random.Random(0)

    def said(role: str, words: int) -> list[dict[str, str]]:
        return [{"role": role, "content": " ".join(rng.choices(WORDS, k=words))}]

    rows = []
    for _ in range(steps):
        for length in rng.sample([60 + 200 * n // (BATCH - 1) for n in range(BATCH)], BATCH):
            reply = length // 2 if method == "sft" else length // 4
            prompt = [{"role": "system", "content": "Reply."}, *said("user", length - reply - 16)]
            sides = {"chosen": said("assistant", reply - 2), "rejected": said("assistant", reply - 2)}
            rows.append({"prompt": prompt} | ({"completion": sides["chosen"]} if method == "sft" else sides))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def with_megarl(folder: Path, method: str, data: str, steps: int, micro_batch: int) -> dict[str, Any]:
    """The reference's time, which DPO spends before its first step, is shared out over the steps."""
    import megarl
    from benchmarks.step import time_calls
    from megarl.runtime import device

    device.select()
    from megarl.offline.reference import ReferenceLogprobs
    from megarl.run.checkpointer import Checkpointer

    Checkpointer.save = Checkpointer.export = lambda *_, **__: []  # TRL saves nothing either
    device.reset_peak = lambda: None  # so that the kernel's figure covers the whole run, as it does for TRL
    reference = time_calls(ReferenceLogprobs, "fill")
    settings = {"method": method, "model": MODEL, "data": data, "out": folder / "run", "steps": steps}
    settings |= {"micro_batch_tokens": micro_batch}  # 0 leaves it to the planner
    out = megarl.train(settings | {"batch_size": BATCH, "max_tokens": 512, "shuffle": False})
    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    return {"step": [row["time/step"] + sum(reference) / steps for row in rows]}


def with_trl(folder: Path, method: str, data: str, steps: int, micro_batch: int) -> dict[str, Any]:
    import datasets
    import trl

    kinds = {"sft": "SFT", "dpo": "DPO", "rm": "Reward"}
    config = getattr(trl, f"{kinds[method]}Config")(
        str(folder),
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        model_init_kwargs={"dtype": "float32", "attn_implementation": "sdpa"},
        max_steps=steps,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=BATCH // micro_batch,
        train_sampling_strategy="sequential",
        save_strategy="no",
        report_to="none",
    )
    rows = datasets.Dataset.from_list([json.loads(line) for line in Path(data).read_text().splitlines()])
    return {"step": step_seconds(getattr(trl, f"{kinds[method]}Trainer")(MODEL, args=config, train_dataset=rows))}


if __name__ == "__main__":
    name, place, given = sys.argv[1:]
    result = {"with_megarl": with_megarl, "with_trl": with_trl}[name](Path(place), **json.loads(given))
    result["peak_bytes"] = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    (Path(place) / "result.json").write_text(json.dumps(result))
