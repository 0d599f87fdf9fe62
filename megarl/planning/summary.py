"""A plan as one JSON object, and as text."""

from typing import Any

from megarl.config.fields import flag
from megarl.config.root_config import Config
from megarl.planning.estimate import GIB, IMBALANCE, Estimate
from megarl.planning.gpu_specs import Speeds
from megarl.planning.layout_search import SIZES, pasted
from megarl.planning.timing import HIGH, LOW, Timing
from megarl.planning.workload import Workload

PLANNED_SETTINGS = (
    "optimizer_offload",
    "weight_offload",
    "recompute",
    "recompute_layers",
    "micro_batch_tokens",
    "engine_sequences",
)
DEFAULT_STEPS = 100  # a plan does not read the data, so it cannot count an epoch


def memory_summary(estimate: Estimate) -> dict[str, Any]:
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
        "kv_block_tokens": estimate.block_tokens,
        "communicators": estimate.communicators,
        "checkpoint_gib": gib(estimate.checkpoint_bytes),
        "activations": "traced" if estimate.traced else "formula",
        "expert_imbalance": IMBALANCE if estimate.grid.ep > 1 else None,
        "warning": estimate.warning,
        "settings": {name: value for name in PLANNED_SETTINGS if (value := getattr(estimate.config, name))},
        "phases": phases,
        "stage_peaks_gib": {
            s: gib(max(sum(p.values()) for p in by_phase.values())) for s, by_phase in estimate.stages.items()
        },
    }


def time_summary(estimate: Estimate, speeds: Speeds, work: Workload) -> dict[str, Any]:
    phases = Timing(estimate, speeds, work).phases()
    steps = estimate.config.steps or DEFAULT_STEPS
    step = phases.pop("step")
    return {
        "step_seconds": step,
        "step_seconds_range": [LOW * step, HIGH * step],
        "phase_seconds": phases,
        "steps": steps,
        "gpu_hours": steps * step * estimate.grid.size / 3600,
        "time_rests_on": f"{speeds.source}, and means of {work.prompt_tokens:,.0f} prompt and "
        f"{work.new_tokens:,.0f} response tokens",
    }


def ranking_summary(given: Config, ranking: list[tuple[float, Estimate]]) -> list[dict[str, Any]]:
    return [
        {name: getattr(estimate.grid, name) for name in SIZES}
        | {"peak_gpu_gib": round(estimate.peak() / GIB, 3), "step_seconds": seconds}
        | {"flags": pasted(given, estimate), "is_tight": bool(estimate.warning)}
        for seconds, estimate in ranking
    ]


def text(answer: dict[str, Any], layouts: int) -> str:
    return "\n\n".join(filter(None, [_memory(answer), answer["fits"] and _time(answer), _ranking(answer, layouts)]))


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"


def _time(answer: dict[str, Any]) -> str:
    low, high = answer["step_seconds_range"]
    hours = answer["gpu_hours"]
    phases = ", ".join(f"{name} {_figure(seconds)}" for name, seconds in answer["phase_seconds"].items())
    return (
        f"A step:      about {_figure(answer['step_seconds'])} s ({_figure(low)} to {_figure(high)}): {phases}\n"
        f"The run:     {_figure(hours)} GPU hours ({_figure(LOW * hours)} to {_figure(HIGH * hours)}) "
        f"for {answer['steps']:,} steps, without evaluation, saving, rewards and tools\n"
        f"Computed from {answer['time_rests_on']}."
    )


def _ranking(answer: dict[str, Any], count: int) -> str:
    layouts = answer["layouts"]
    rows = [
        f"{_figure(each['step_seconds']):>8}{each['peak_gpu_gib']:10.1f}  {each['flags']}"
        + "  (under 5% to spare)" * each["is_tight"]
        for each in layouts[:count]
    ]
    return "\n".join([f" Step, s Peak, GiB  The fastest of {len(layouts)} layouts that fit", *rows]) if rows else ""


def _memory(answer: dict[str, Any]) -> str:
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
    settings = " ".join(f"{flag(name)} {value}" for name, value in answer["settings"].items())
    method = "traced" if answer["activations"] == "traced" else "by formula"
    if answer["expert_imbalance"]:
        method += f", with {answer['expert_imbalance']} times the even load on a rank's experts"
    return "\n".join(
        [
            *(row[0].ljust(23) + "".join(cell.rjust(10) for cell in row[1:]) for row in rows),
            "",
            f"Settings:    {settings}",
            f"KV cache:    {answer['kv_cache_gib']:.1f} GiB more in rollout, "
            f"for {answer['kv_sequences']} full-length sequences an engine",
            f"Host memory: {answer['host_gib_per_node']:.0f} GiB a node",
            f"Checkpoint:  {answer['checkpoint_gib']:.1f} GiB",
            answer["refusal"] or f"It fits, with a peak of {answer['peak_gpu_gib']:.1f} GiB (activations {method}).",
            *([f"Warning: {answer['warning']}"] if answer["warning"] else []),
        ]
    )
