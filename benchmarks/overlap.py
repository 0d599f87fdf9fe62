"""What unequal micro-batches and each overlap save: one supervised job, in which every other step goes without."""

import json
import math
import os
import random
import statistics
import sys
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

from benchmarks import random_models
from benchmarks.running import child, median, spread

ROUNDS = 4  # after one to warm up
# By name: the ranks, the lengths of a step's examples, and the settings.
CASES: dict[str, tuple[int, list[int], dict[str, Any]]] = {
    "padding": (2, [96, 120, 136, 152, 176, 200, 224, 256], {"pp": 2}),
    "optimizer": (1, [128, 128], {"optimizer_offload": "on", "micro_batch_tokens": 128}),
    "collectives": (2, [256] * 4, {"tp": 2, "micro_batch_tokens": 1024, "max_tokens": 1024}),
}


def alternate(folder: Path, case: str, model: str, data: str) -> dict[str, Any]:
    """Times each optimizer step together with the pass that follows it."""
    from megarl.runtime import device

    device.select()
    from megarl.run.callbacks import Callbacks
    from megarl.run.checkpointer import Checkpointer
    from megarl.runtime import tp_parts
    from megarl.startup.train_job import launch
    from megarl.training.micro_batch import MicroBatch

    _, lengths, changes = CASES[case]
    marks: list[float] = []
    own_length = MicroBatch.padded_tokens
    Checkpointer.save = Checkpointer.export = lambda *_, **__: []

    class Alternating(Callbacks):
        def before_optim_step(self, trainer: Any) -> None:
            marks.append(time.perf_counter())

        def after_optim_step(self, trainer: Any) -> None:
            is_on = len(marks) % 2
            if case == "padding":
                MicroBatch.padded_tokens = own_length if is_on else lambda *_: max(lengths) - 1  # type: ignore[method-assign,assignment]
            elif case == "collectives":
                tp_parts.PART_ELEMENTS = 1 if is_on else sys.maxsize
            elif not is_on:
                trainer.finish_optim_step()

    settings = {"method": "sft", "model": model, "data": data, "out": folder / "run", "steps": 2 * ROUNDS + 3}
    settings |= {"batch_size": len(lengths), "max_tokens": 256, "micro_batch_tokens": 256, "dtype": "float32"}
    out = launch(settings | changes, lambda *_: Alternating())
    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    seconds = [after - before for before, after in pairwise(marks)]
    shares = [row["pipeline/padding_share"] for row in rows[:2]]  # computed after the switch
    return {"with": seconds[::2], "without": seconds[1::2], "padding": shares}


def print_measured(scratch: Path) -> None:
    model = scratch / "dense"
    random_models.write_model(model, random_models.dense(layers=8))
    print("\n| | with, s | without, s | ratio | padding with | without |\n|---|---|---|---|---|---|")
    for case, (ranks, lengths, _) in CASES.items():
        data = scratch / f"{case}.jsonl"
        rows = [{"text": text} for text in random_models.texts([length - 1 for length in lengths])]
        data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        launcher = ["torch.distributed.run", "--nproc-per-node", str(ranks), "-m", "benchmarks.overlap"]
        run = child(scratch, launcher, case, str(model), str(data), MEGARL_THREADS="1")
        times = f"{spread(run['with'])} | {spread(run['without'])} | {median(run['with']) / median(run['without']):.2f}"
        print(f"| {case} | {times} | {run['padding'][0]:.1%} | {run['padding'][1]:.1%} |", flush=True)


def print_padding_at_full_size() -> None:
    """Packs steps of the 72B recipes, with the planner's lengths. Nothing runs."""
    from megarl.config.process_grid import ProcessGrid
    from megarl.runtime.tp_parts import wanted_parts
    from megarl.training.packing import pack
    from megarl.training.train_sequence import SequenceSize
    from megarl.weights.model_files import ModelFiles

    arch = ModelFiles.find("tests/fixtures/shapes/Qwen2.5-72B").architecture
    rng = random.Random(0)

    def length(mean: int, limit: int) -> int:
        return max(2, min(limit, round(rng.lognormvariate(math.log(mean) - 0.32, 0.8))))

    print("\n| 72B, 8,192 tokens a micro-batch | padding | if all were as long as the longest |\n|---|---|---|")
    for name, prompts, group, prompt, response in (("SFT", 128, 1, 2048, 2048), ("GRPO", 64, 8, 1024, 3072)):
        sizes = []
        for number in range(prompts):
            own = length(prompt, 2 * prompt)
            sizes += [SequenceSize(0, number, b"", own, length(response, 2 * response)) for _ in range(group)]
        (batches,) = pack(sizes, 8192, ProcessGrid(tp=8, pp=2), arch)
        tokens = [sum(shared.tokens - len(shared.sequences) for shared in batch) for batch in batches]
        padded = statistics.fmean(count + -count % (8 * wanted_parts(count, arch.hidden)) for count in tokens)
        mean = statistics.fmean(tokens)
        print(f"| {name} | {1 - mean / padded:.2%} | {1 - mean / max(tokens):.1%} |")


if __name__ == "__main__":
    place, *arguments = sys.argv[1:]
    result = alternate(Path(place), *arguments)
    if os.environ["RANK"] == "0":
        (Path(place) / "result.json").write_text(json.dumps(result))
