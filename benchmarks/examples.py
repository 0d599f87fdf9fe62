"""Time and memory of the data path of `megarl sft`, `dpo` and `rm`, at N rows and at ten times as many.

    python -m benchmarks.examples FOLDER [ROWS [METHOD [RANKS]]]

Each size runs in new processes, which check the rows, tokenize them and read 100 shuffled batches. They load no model,
so their memory is the least that a growth with the rows could be compared against.
"""

import json
import multiprocessing
import random
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS = 10_000
BATCHES = 100
BATCH_SIZE = 64
WORDS = ("the", "sky", "is", "blue", "because", "air", "scatters", "short", "waves", "more", "than", "long", "ones")


def write_rows(path: Path, rows: int, method: str) -> None:
    """Writes conversations of one to three exchanges, or pairs that differ in their last reply."""
    draw = random.Random(0)

    def message(role: str) -> dict[str, str]:
        return {"role": role, "content": " ".join(draw.choices(WORDS, k=draw.randint(5, 60)))}

    with path.open("w") as file:
        for _ in range(rows):
            chat = [message(role) for role in ("user", "assistant") * draw.randint(1, 3)]
            pair = {"prompt": chat[:-1], "chosen": chat[-1:], "rejected": [message("assistant")]}
            print(json.dumps({"messages": chat} if method == "sft" else pair), file=file)


def on_rank(folder: Path, method: Any, rank: int, size: int) -> dict[str, float]:
    import torch.distributed
    from transformers import AutoTokenizer

    from megarl.config.data import DataSettings
    from megarl.data.chat_template import Template
    from megarl.data.example_set import ExampleSet
    from megarl.runtime.ranks import RankGroup

    torch.distributed.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=size)
    ranks = RankGroup(rank, size, rank, size)
    settings = DataSettings()
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    template = Template(settings, tokenizer)
    dataset = ExampleSet([str(folder / "rows.jsonl")], "train", "--data", settings, method, 4096)
    ranks.barrier()
    started = time.monotonic()
    started_cpu = time.process_time()
    stats = ranks.run_on_first(dataset.validate)
    checked = time.monotonic()
    examples = dataset.tokenized(
        stats, template, len(tokenizer), folder / "cache", ranks, end_tokens=[], pad_token=None
    )
    tokenized = time.monotonic()
    cpu_seconds = time.process_time() - started_cpu
    for batch in range(BATCHES):
        for number in examples.order.take(batch * BATCH_SIZE, BATCH_SIZE, seed=0):
            examples[number]
    return {
        "check_seconds": checked - started,
        "tokenize_seconds": tokenized - checked,
        "cpu_seconds": cpu_seconds,
        "batch_seconds": (time.monotonic() - tokenized) / BATCHES,
        "peak_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
    }


def measure(folder: Path, rows: int, method: str, ranks: int) -> dict[str, float]:
    """Returns each figure's largest value on any rank."""
    folder.mkdir(parents=True)
    write_rows(folder / "rows.jsonl", rows, method)
    with ProcessPoolExecutor(ranks, multiprocessing.get_context("spawn")) as pool:
        running = [pool.submit(on_rank, folder, method, rank, ranks) for rank in range(ranks)]
        results = [future.result() for future in running]
    return {"rows": rows} | {name: max(result[name] for result in results) for name in results[0]}


def scaling(folder: Path, rows: int = ROWS, method: str = "sft", ranks: int = 2) -> dict[str, dict[str, float]]:
    """Returns the figures of both sizes, and their ratios."""
    small, large = (measure(folder.resolve() / str(count), count, method, ranks) for count in (rows, 10 * rows))
    return {"small": small, "large": large, "ratio": {name: large[name] / small[name] for name in small}}


if __name__ == "__main__":
    given: list[Any] = [int(text) if text.isdigit() else text for text in sys.argv[2:]]
    result = json.dumps(scaling(Path(sys.argv[1]), *given), indent=1)
    (Path(sys.argv[1]) / "result.json").write_text(result)
    print(result)
