"""One trainer on one workload, in a process of its own. Writes each step's seconds and the peak memory."""

import json
import resource
import sys
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUP = 8


def never_ties(completions: list[Any], **_: Any) -> list[float]:
    return [float(number % GROUP) for number in range(len(completions))]


def half_tie(completions: list[Any], **_: Any) -> list[float]:
    return [float(number % GROUP * (number // GROUP % 2)) for number in range(len(completions))]


def with_megarl(
    folder: Path,
    data: str,
    steps: int,
    prompts: int,
    tokens: int,
    ties: bool = False,
    paired: bool = False,
    model: str = MODEL,
    dtype: str = "float32",
) -> dict[str, Any]:
    """`paired` measures the machine around each training pass, which spoils the step's time and memory."""
    import psutil

    import megarl
    from megarl.runtime import device

    device.prepare_environment()
    device.select()
    from megarl.rewards.scorer import Scorer
    from megarl.rollout.engine import Engine
    from megarl.rollout.generator import Generator
    from megarl.run.checkpointer import Checkpointer
    from megarl.training.trainer import Trainer

    Checkpointer.save = Checkpointer.export = lambda *_, **__: []  # TRL saves nothing either
    generating = time_calls(Generator, "poll")
    not_driving = [time_calls(Engine, "step"), time_calls(Engine, "submit"), time_calls(Scorer, "begin")]
    passes, others, machine, backward = [], [], [], Trainer.forward_backward_packed

    def timed(trainer: Trainer, batches: list[Any], *args: Any, **options: Any) -> Any:
        trainer.offload.sleep_engine()  # which is no part of the pass
        before = matmul_rate() if paired else None
        started, records = time.perf_counter(), backward(trainer, batches, *args, **options)
        passes.append(needed_flops(trainer.model.arch, batches) / (time.perf_counter() - started))
        others.append(sum(child.memory_info().rss for child in psutil.Process().children()))
        if before:
            machine.append((before + matmul_rate()) / 2)
        return records

    Trainer.forward_backward_packed = timed  # type: ignore[method-assign,assignment]
    device.reset_peak = lambda: None  # so that the kernel's figure covers the whole run, as it does for TRL
    settings = {
        "model": model,
        "dtype": dtype,
        "data": data,
        "out": folder / "run",
        "reward": half_tie if ties else never_ties,
        "steps": steps,
    }
    settings |= {
        "prompts_per_step": prompts,
        "samples_per_prompt": GROUP,
        "max_prompt_tokens": 256,
        "max_new_tokens": tokens,
    }
    out = megarl.train(settings | {"shuffle": False, "sampling_options": {"ignore_eos": True}})
    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    figures = {name: [row[f"time/{name}"] for row in rows] for name in ("step", "rollout", "train", "sync")}
    lengths = {"prompt_tokens": [row["tokens/prompt"] / prompts / GROUP for row in rows]}
    lengths["driver_share"] = [(sum(generating) - sum(map(sum, not_driving))) / sum(figures["step"])]
    return figures | lengths | {"pass_flops": passes, "machine_flops": machine, "workers_bytes": max(others)}


def needed_flops(arch: Any, batches: list[Any]) -> float:
    """Forward and backward: each prompt once, the head for response tokens only, and causal attention. No recompute."""
    body, pair = sum(block.multiplies for block in arch.blocks), sum(block.pair_multiplies for block in arch.blocks)
    samples = [sample for batch in batches for sample in batch.sequences]
    prompts = {sample.prompt.tobytes(): len(sample.prompt) for sample in samples}
    runs = [(length, 0) for length in prompts.values()] + [(s.length - 1, len(s.prompt)) for s in samples]
    pairs = sum(length * (before + length / 2) for length, before in runs)
    tokens, scored = sum(length for length, _ in runs), sum(sample.length for sample in samples)
    return 6 * (body * tokens + arch.vocab * arch.hidden * scored + pair * pairs)


def with_trl(
    folder: Path,
    data: str,
    steps: int,
    prompts: int,
    tokens: int,
    micro_batch: int = GROUP,
    model: str = MODEL,
    on_gpu: bool = False,
    dtype: str = "float32",
) -> dict[str, Any]:
    import datasets
    import trl

    lengths = {"ignore_eos": True} if on_gpu else {"min_new_tokens": tokens}
    config = trl_config(folder, steps, prompts, tokens, micro_batch, on_gpu, generation_kwargs=lengths)
    config.model_init_kwargs["dtype"] = "bfloat16" if on_gpu else dtype
    rows = datasets.Dataset.from_list([json.loads(line) for line in Path(data).read_text().splitlines()])
    return timed_trl(trl.GRPOTrainer(model, never_ties, config, rows))


def trl_config(
    folder: Path, steps: int, prompts: int, tokens: int, micro_batch: int = GROUP, on_gpu: bool = False, **more: Any
) -> Any:
    import trl

    return trl.GRPOConfig(
        str(folder),
        use_cpu=not on_gpu,
        bf16=on_gpu,
        use_vllm=on_gpu,
        vllm_mode="colocate",
        vllm_max_model_length=256 + tokens,
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        model_init_kwargs={"dtype": "float32", "attn_implementation": "sdpa"},
        beta=0.0,
        max_steps=steps,
        num_generations=GROUP,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=prompts * GROUP // micro_batch,
        max_completion_length=tokens,
        shuffle_dataset=False,
        save_strategy="no",
        report_to="none",
        **more,
    )


def timed_trl(trainer: Any) -> dict[str, Any]:
    rollouts = time_calls(trainer, "_generate")
    seconds = step_seconds(trainer)
    return {"step": seconds, "rollout": rollouts, "train": [s - r for s, r in zip(seconds, rollouts, strict=True)]}


def step_seconds(trainer: Any) -> list[float]:
    """Runs one of TRL's trainers, and returns the time of each step."""
    import transformers

    marks: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
            marks.append(time.perf_counter())

        on_step_end = on_train_begin

    trainer.add_callback(Clock())
    trainer.train()
    return [after - before for before, after in pairwise(marks)]


def time_calls(owner: Any, name: str) -> list[float]:
    """A list that gains the seconds of each call of that method."""
    method, seconds = getattr(owner, name), []

    def timed(*args: Any, **kwargs: Any) -> Any:
        started, result = time.perf_counter(), method(*args, **kwargs)
        seconds.append(time.perf_counter() - started)
        return result

    setattr(owner, name, timed)
    return seconds


def host_optimizer(folder: Path) -> dict[str, Any]:
    """Millions of bfloat16 parameters a second on one core. Without a GPU the copies both ways run on it too."""
    import torch

    from megarl.runtime import device

    device.select()
    from megarl.config.optimizer import OptimizerSettings
    from megarl.training.adam import HostAdam, Shard

    torch.set_num_threads(1)
    weights: Any = torch.randn(1 << 27).bfloat16()
    weights.main_grad = torch.randn(len(weights))
    adam = HostAdam([[Shard("", weights, 0, len(weights))]], weights.dtype, OptimizerSettings())
    seconds = []
    for count in range(1, 7):
        started = time.perf_counter()
        list(adam.steps(1e-6, count))
        seconds.append(time.perf_counter() - started)
    return {"rate": [len(weights) / 1e6 / each for each in seconds]}


def matmul_rate() -> float:
    """Returns the operations a second of twelve large float32 products on all cores."""
    import torch

    left, right, out = torch.randn(3, 2048, 2048)
    torch.mm(left, right, out=out)
    started = time.perf_counter()
    for _ in range(12):
        torch.mm(left, right, out=out)
    return 12 * 2 * 2048**3 / (time.perf_counter() - started)


if __name__ == "__main__":
    name, place, arguments = sys.argv[1:]
    result = globals()[name](Path(place), **json.loads(arguments))
    result["peak_bytes"] = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss + result.get("workers_bytes", 0)
    (Path(place) / "result.json").write_text(json.dumps(result))
