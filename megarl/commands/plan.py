"""Say whether a training job fits, before it queues. Takes the training flags; needs no GPU and no weights."""

import json
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from typing import Any

from megarl.config.flags import Parser, parse_settings
from megarl.config.resolve import resolve
from megarl.errors import UsageError, collecting
from megarl.roles import POLICY

HARDWARE = {
    "nodes": (int, "Machines in the job."),
    "gpus_per_node": (int, "GPUs, and so ranks, on each."),
    "gpu_memory_gib": (float, "Memory of one GPU."),
    "host_memory_gib": (float, "Host memory that the job may use on one machine."),
}
MAX_RANKS = 1 << 16
CHOSEN = (
    "optimizer_offload",
    "weight_offload",
    "recompute",
    "recompute_layers",
    "micro_batch_tokens",
    "engine_sequences",
)


def main(argv: list[str]) -> int:
    parser = Parser("plan", __doc__)
    for name, (kind, text) in HARDWARE.items():
        parser.add_argument("--" + name.replace("_", "-"), type=kind, required=True, help=text, metavar="N")
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    parser.add_argument("--quick", action="store_true", help="Estimate activations by formula, as training does.")
    given = parse_settings(parser, argv)
    nodes, gpus, gpu_gib, host_gib, as_json, quick = (given.pop(name) for name in (*HARDWARE, "json", "quick"))
    if not all(0 < value < 1e9 for value in (nodes, gpus, gpu_gib, host_gib)) or nodes * gpus > MAX_RANKS:
        raise UsageError(f"The hardware figures must be above 0, with at most {MAX_RANKS:,} GPUs.")
    config, problems = resolve(given, required=("model",))

    from megarl.planning.choose import choose, refusal
    from megarl.planning.estimate import GIB, Hardware
    from megarl.rollout.options import option_problems
    from megarl.run.preflight import find_models, world_problems

    problems += world_problems(config, nodes * gpus, gpus) + option_problems(config, on_gpu=True)
    with collecting(problems):
        models = find_models(config).architectures if config.model else {}
    if problems:
        raise UsageError(*problems)
    estimate = choose(config, models, Hardware(nodes, gpus, gpu_gib * GIB, host_gib * GIB))
    # Routing decides an MoE layer's shapes and fake tensors have none. A job that training would refuse needs no trace.
    if not quick and not estimate.shortfalls and not any(arch.experts for arch in models.values()):
        if sys.stderr.isatty():
            print("Tracing a step; a large model takes about a minute.", file=sys.stderr)
        estimate = replace(estimate, traced=_trace_stages(estimate))
    answer = summary(estimate) | {"refusal": refusal(config, estimate) if estimate.shortfalls else None}
    print(json.dumps(answer) if as_json else table(answer))
    return 0 if answer["fits"] else 1


def _silence() -> None:
    quiet = os.open(os.devnull, os.O_WRONLY)
    os.dup2(quiet, 1)
    os.dup2(quiet, 2)


def _trace_stages(estimate: Any) -> dict[int, dict[str, int]]:
    """The first stage has the most in flight and the last has the head. Others count only if they are deeper."""
    from megarl.planning.trace import trace

    grid = estimate.grid
    depths = [len(grid.layers_on(stage, estimate.models[POLICY].layers)) for stage in range(grid.pp)]
    stages = sorted({0, depths.index(max(depths)), grid.pp - 1})
    config = estimate.config.replace(reward=[])
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(len(stages), context, _silence, max_tasks_per_child=1) as pool:
        futures = {stage: pool.submit(trace, config, grid, estimate.models, stage) for stage in stages}
        return {stage: future.result() for stage, future in futures.items()}


def summary(estimate: Any) -> dict[str, Any]:
    def gib(size: float) -> float:
        return round(size / 2**30, 3)

    phases = {}
    for phase in next(iter(estimate.stages.values())):
        fullest = max((stage[phase] for stage in estimate.stages.values()), key=lambda parts: sum(parts.values()))
        phases[phase] = {part: gib(size) for part, size in fullest.items()}
    return {
        "fits": not estimate.shortfalls,
        "peak_gpu_gib": gib(estimate.peak()),
        "host_gib_per_node": gib(estimate.host_bytes),
        "kv_cache_gib": gib(estimate.kv_bytes),
        "kv_sequences": estimate.kv_sequences,
        "checkpoint_gib": gib(estimate.checkpoint_bytes),
        "activations": "traced" if estimate.traced else "formula",
        "settings": {name: value for name in CHOSEN if (value := getattr(estimate.config, name))},
        "phases": phases,
        "stage_peaks_gib": {
            s: gib(max(sum(p.values()) for p in by_phase.values())) for s, by_phase in estimate.stages.items()
        },
    }


def table(answer: dict[str, Any]) -> str:
    phases = answer["phases"]
    last = [
        "gradients",
        "activations",
        "engine weights",
        "engine workspace",
        "bridge buffers",
        "fragmentation",
        "CUDA, NCCL, graphs",
    ]
    names = sorted(
        {part for parts in phases.values() for part in parts}, key=lambda n: (last.index(n) if n in last else -1, n)
    )
    rows = [["GiB on the fullest GPU", *phases]]
    rows += [[name, *(f"{p[name]:.1f}" if p.get(name, 0) >= 0.05 else "." for p in phases.values())] for name in names]
    rows.append(["total", *(f"{sum(parts.values()):.1f}" for parts in phases.values())])
    chosen = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in answer["settings"].items())
    method = "traced" if answer["activations"] == "traced" else "by formula"
    return "\n".join(
        [
            *(row[0].ljust(23) + "".join(cell.rjust(10) for cell in row[1:]) for row in rows),
            "",
            f"Settings:    {chosen}",
            f"KV cache:    {answer['kv_cache_gib']:.1f} GiB more in rollout, "
            f"for {answer['kv_sequences']} full-length sequences an engine",
            f"Host memory: {answer['host_gib_per_node']:.0f} GiB a node",
            f"Checkpoint:  {answer['checkpoint_gib']:.1f} GiB",
            answer["refusal"] or f"It fits, with a peak of {answer['peak_gpu_gib']:.1f} GiB (activations {method}).",
        ]
    )
