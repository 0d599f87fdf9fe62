"""One card: Qwen2.5-3B's shape with random weights, beside TRL with colocated vLLM. Prints Markdown. Needs no network.

Without a card it runs a small shape on the CPU, where TRL generates with Transformers, so that it cannot rot.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks import random_models
from benchmarks.running import child, median, spread, write
from benchmarks.step import GROUP, needed_flops, never_ties, with_trl

SHAPE = Path(__file__).parents[1] / "tests" / "fixtures" / "shapes" / "Qwen2.5-3B"
SMALL = {"num_hidden_layers": 2, "hidden_size": 128, "intermediate_size": 256, "vocab_size": 512}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "eos_token_id": 0, "bos_token_id": None}
PROMPT_TOKENS = 128


def write_model(folder: Path, on_gpu: bool) -> dict[str, Any]:
    config = json.loads((SHAPE / "config.json").read_text()) | ({} if on_gpu else SMALL)
    config.pop("layer_types", None)
    with torch.device("cuda" if on_gpu else "cpu"):
        parameters = random_models.write_model(folder.parent / "model", transformers.Qwen2Config(**config))
    return {"card": torch.cuda.get_device_name() if on_gpu else "the CPU", "parameters": parameters}


def with_megarl(folder: Path, model: str, data: str, steps: int, prompts: int, tokens: int, **more: Any) -> dict:
    from megarl.runtime import device

    device.prepare_environment()
    device.select()
    from megarl.roles import POLICY
    from megarl.run.callbacks import Callbacks
    from megarl.run.checkpointer import Checkpointer
    from megarl.startup.train_job import launch

    passes, optimizer, planned = [], [], {}
    Checkpointer.save = Checkpointer.export = lambda *_, **__: []  # 43 GB that nothing reads

    def watch(prepared: Any, generator: Any, trainers: Any) -> Callbacks:
        policy = trainers[POLICY]
        backward, begin_step = policy.forward_backward_packed, policy.optimizer.begin_step

        def timed(work: Any, *arguments: Any) -> tuple[Any, float]:
            device.synchronize()
            started, result = time.perf_counter(), work(*arguments)
            device.synchronize()
            return result, time.perf_counter() - started

        def timed_backward(batches: Any, loss: Any, with_gradient: bool) -> Any:
            with policy.offload.using(POLICY, training=True):  # so that the engine's sleep is not timed
                pass
            records, seconds = timed(backward, batches, loss)
            passes.append(needed_flops(policy.model.arch, batches) / seconds)
            return records

        def timed_step(lr: float) -> float:
            (norm, _), seconds = timed(lambda: (begin_step(lr), policy.optimizer.finish_step()))
            optimizer.append(seconds)
            return norm

        policy.forward_backward_packed = timed_backward
        policy.optimizer.begin_step = timed_step
        planned.update(peak_flops=device.peak_flops(), threads=torch.get_num_threads())
        return Callbacks()

    settings = {"model": model, "data": data, "out": folder / "run", "reward": never_ties, "steps": steps}
    settings |= {"prompts_per_step": prompts, "samples_per_prompt": GROUP, "max_prompt_tokens": PROMPT_TOKENS}
    settings |= {"max_new_tokens": tokens, "shuffle": False, "sampling_options": {"ignore_eos": True}}
    out = launch(settings | more, watch)
    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    figures = {name: [row[f"time/{name}"] for row in rows] for name in ("step", "rollout", "train", "sync")}
    return figures | planned | {"pass_flops": passes, "optimizer": optimizer, "last": rows[-1]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3, help="Timed steps, after one warm-up.")
    parser.add_argument("--no-trl", action="store_true")
    args, on_gpu = parser.parse_args(), torch.cuda.device_count() > 0
    prompts, tokens = (16, 512) if on_gpu else (2, 8)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)

        def run(function: str, **arguments: Any) -> dict[str, Any]:
            return child(scratch, ["benchmarks.gpu", "--child", function], json.dumps(arguments))

        model = run("write_model", on_gpu=on_gpu)
        texts = random_models.texts([PROMPT_TOKENS] * prompts * (args.steps + 1))
        job = {"model": str(scratch / "model"), "data": write(scratch / "data.jsonl", texts)}
        job |= {"steps": args.steps + 1, "prompts": prompts, "tokens": tokens}
        print(f"{model['parameters'] / 1e6:,.0f} M parameters on {model['card']}.")
        print(f"{prompts} x {GROUP} samples a step, of {PROMPT_TOKENS} + {tokens} tokens.\n")
        print("| | step, s | generation | training | sync | tokens a second |")
        print("|---|---|---|---|---|---|")

        def row(label: str, times: dict[str, Any]) -> None:
            phases = [f"{median(times[phase]):.2f}" if phase in times else "" for phase in ("rollout", "train", "sync")]
            rate = prompts * GROUP * tokens / median(times["step"])
            print(f"| {label} | {spread(times['step'])} | {' | '.join(phases)} | {rate:,.0f} |", flush=True)

        row("megarl", ours := run("with_megarl", **job))
        row("megarl, optimizer on the host", offloaded := run("with_megarl", optimizer_offload="on", **job))
        if not args.no_trl:
            row("TRL", run("with_trl", on_gpu=on_gpu, **job))
    achieved = median(ours["pass_flops"])
    share = f", an MFU of {achieved / ours['peak_flops']:.0%}" if ours["peak_flops"] else ""
    print(f"\nTraining pass: {achieved / 1e12:.3g} TFLOP/s{share}.")
    rate = model["parameters"] / median(offloaded["optimizer"]) / 1e6
    print(f"Host optimizer: {rate:,.0f} M parameters a second on {offloaded['threads']} cores.")
    print("\n| Phase | planned, GiB | measured |\n|---|---|---|")
    for phase in ("rollout", "policy", "sync"):
        planned, measured = (ours["last"][f"memory/{kind}{phase}_gib"] for kind in ("predicted/", ""))
        print(f"| {phase} | {planned:.1f} | {measured:.1f} |")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        function, place, given = sys.argv[2:]
        work = {"write_model": write_model, "with_megarl": with_megarl, "with_trl": with_trl}[function]
        (Path(place) / "result.json").write_text(json.dumps(work(Path(place), **json.loads(given))))
    else:
        main()
