"""Where the time of a step's generation and training goes, by torch's profiler."""

import json
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

from benchmarks.running import child
from benchmarks.step import GROUP, MODEL, never_ties

PRODUCTS = ("aten::mm", "aten::addmm", "aten::addmm_", "aten::bmm", "mkldnn::_linear_pointwise")
SDPA = "aten::_scaled_dot_product_flash_attention_for_cpu"
# By phase, the operations of each kind. None of them calls another of its phase.
KINDS = {
    "generation": dict.fromkeys(PRODUCTS, "products") | {"vllm::unified_attention_with_output": "attention"},
    "training": dict.fromkeys(PRODUCTS, "products")
    | dict.fromkeys((SDPA, f"{SDPA}_backward"), "attention")
    | dict.fromkeys(("aten::_fused_adamw_", "aten::dot"), "optimizer"),
}
SHOWN = ("products", "attention", "optimizer")


def profiled(folder: Path, data: str, steps: int, prompts: int, tokens: int, every: int, **more: Any) -> dict[str, Any]:
    """Profiles the last step's update, and one of `every` so many of its engine steps."""
    from torch.profiler import ProfilerActivity, profile

    from megarl.runtime import device

    device.select()
    import megarl
    from megarl.rl.buffer import RolloutBuffer
    from megarl.rl.update import Updater
    from megarl.rollout.engine import Engine
    from megarl.run.checkpointer import Checkpointer

    seconds: dict[str, Any] = {phase: Counter() for phase in KINDS}
    calls: Counter[str] = Counter()
    take = RolloutBuffer.take

    def counted(buffer: Any) -> Any:
        calls["steps"] += 1
        return take(buffer)

    def watch(owner: Any, name: str, phase: str, every: int) -> None:
        method = getattr(owner, name)

        def call(*args: Any, **kwargs: Any) -> Any:
            calls[phase] += 1
            if calls["steps"] < steps or calls[phase] % every:
                return method(*args, **kwargs)
            with profile(activities=[ProfilerActivity.CPU]) as profiler:
                started = time.perf_counter()
                result = method(*args, **kwargs)
                seconds[phase]["all"] += every * (time.perf_counter() - started)
            for event in profiler.profiler.kineto_results.events():  # type: ignore[union-attr]
                if kind := KINDS[phase].get(event.name()):
                    seconds[phase][kind] += every * event.duration_ns() / 1e9
            return result

        setattr(owner, name, call)

    RolloutBuffer.take = counted  # type: ignore[method-assign,assignment]
    Checkpointer.save = Checkpointer.export = lambda *_, **__: []
    watch(Engine, "step", "generation", every)
    watch(Updater, "update", "training", 1)
    settings = {"model": MODEL, "data": data, "out": folder / "run", "reward": never_ties, "steps": steps}
    settings |= {"prompts_per_step": prompts, "samples_per_prompt": GROUP, "shuffle": False}
    megarl.train(settings | {"max_prompt_tokens": 256, "max_new_tokens": tokens} | more)
    return seconds


def print_profiles(scratch: Path, workloads: dict[str, dict[str, Any]]) -> None:
    print(f"\n| Profile | s | {' | '.join(SHOWN)} | the rest |\n|---|---|---|---|---|---|")
    for name, workload in workloads.items():
        for phase, seconds in child(scratch, ["benchmarks.profiling"], json.dumps(workload)).items():
            shares = [seconds.get(kind, 0) / seconds["all"] for kind in SHOWN]
            cells = " | ".join(f"{share:.0%}" for share in (*shares, 1 - sum(shares)))
            print(f"| {name}, {phase} | {seconds['all']:.3g} | {cells} |", flush=True)


if __name__ == "__main__":
    place, arguments = sys.argv[1:]
    (Path(place) / "result.json").write_text(json.dumps(profiled(Path(place), **json.loads(arguments))))
