"""A plan as one JSON object, and as text."""

from collections.abc import Iterable
from typing import Any

from megarl.config.fields import flag
from megarl.config.root_config import Config
from megarl.planning.activations import IMBALANCE
from megarl.planning.estimate import GIB, Estimate
from megarl.planning.gpu_specs import Speeds
from megarl.planning.layout_choice import layout_flags, sizes_of
from megarl.planning.offline_timing import OfflineTiming, timing_of
from megarl.planning.timing import HIGH, LOW
from megarl.planning.workload import Workload, task_shares

PLANNED_SETTINGS = (
    "optimizer_offload",
    "weight_offload",
    "recompute",
    "recompute_layers",
    "micro_batch_tokens",
    "engine_sequences",
)
DEFAULT_STEPS = 100  # a plan does not read the data, so it cannot count an epoch


def gib(size: float) -> float:
    return round(size / GIB, 3)


def memory_summary(estimate: Estimate) -> dict[str, Any]:
    config = estimate.config
    planned = [name for name in PLANNED_SETTINGS if not config.is_offline or name != "weight_offload"]
    phases = {}
    for phase in estimate.phases:
        fullest = max((stage[phase] for stage in estimate.stages.values()), key=lambda parts: sum(parts.values()))
        phases[phase] = {part: gib(size) for part, size in fullest.items()}
    return {
        "method": config.method,
        "fits": not estimate.shortfalls,
        "peak_gpu_gib": gib(estimate.peak()),
        "host_gib_per_node": gib(estimate.host_bytes),
        **({} if config.is_offline else _cache_summary(estimate)),
        "communicators": estimate.communicators,
        "checkpoint_gib": gib(estimate.checkpoint_bytes),
        "activations": "traced" if estimate.traced else "formula",
        "expert_imbalance": IMBALANCE if estimate.grid.ep > 1 else None,
        "settings": {name: value for name in planned if (value := getattr(config, name))},
        "phases": phases,
        "stage_peaks_gib": {
            s: gib(max(sum(p.values()) for p in by_phase.values())) for s, by_phase in estimate.stages.items()
        },
    }


def _cache_summary(estimate: Estimate) -> dict[str, Any]:
    return {
        "kv_cache_gib": gib(estimate.kv_bytes),
        "kv_sequences": estimate.kv_sequences * estimate.grid.rollout_dp,  # in an engine
        "kv_block_tokens": estimate.block_tokens,
    }


def time_summary(estimate: Estimate, speeds: Speeds) -> dict[str, Any]:
    work = Workload.expected(estimate.config)
    timing = timing_of(estimate, speeds, work)
    phases = timing.phases()
    reference = timing.reference_seconds() if isinstance(timing, OfflineTiming) else 0.0
    steps = estimate.config.steps or DEFAULT_STEPS
    step = phases.pop("step")
    return {
        "step_seconds": step,
        "step_seconds_range": [LOW * step, HIGH * step],
        "phase_seconds": phases,
        "tokens_per_gpu_second": work.samples * (work.prompt_tokens + work.new_tokens) / step / estimate.grid.size,
        **({"tasks": _task_summaries(estimate, speeds)} if estimate.config.tasks else {}),
        **({"reference_seconds": reference} if reference else {}),
        "steps": steps,
        "gpu_hours": steps * (step + reference) * estimate.grid.size / 3600,
        "time_rests_on": f"{speeds.source}, and means of {work.prompt_tokens:,.0f} prompt and "
        f"{work.new_tokens:,.0f} response tokens",
    }


def _task_summaries(estimate: Estimate, speeds: Speeds) -> list[dict[str, Any]]:
    """Returns each task's lengths, and its cache and time in a step that is all of it."""
    shares = task_shares(estimate.config)
    found = []
    for name, task in estimate.config.by_task.items():
        work = Workload.expected(estimate.config, only=name)
        found.append(
            {
                "name": name,
                "share": shares[name],
                "max_prompt_tokens": task.max_prompt_tokens,
                "max_new_tokens": task.max_new_tokens,
                "mean_prompt_tokens": work.prompt_tokens,
                "mean_new_tokens": work.new_tokens,
                "kv_sequences": estimate.sequences_held(task.sequence_tokens) * estimate.grid.rollout_dp,
                "step_seconds": timing_of(estimate, speeds, work).phases()["step"],
            }
        )
    return found


def layout_summary(given: Config, estimate: Estimate) -> dict[str, Any]:
    flags = layout_flags(given, estimate.grid)
    return sizes_of(given, estimate.grid) | {"flags": flags, "is_planners_choice": estimate.config.layout == "auto"}


def ranking_summary(given: Config, ranking: Iterable[tuple[float, Estimate]]) -> list[dict[str, Any]]:
    return [
        sizes_of(given, estimate.grid)
        | {"peak_gpu_gib": gib(estimate.peak()), "step_seconds": seconds}
        | {"flags": layout_flags(given, estimate.grid), "is_tight": estimate.is_tight}
        for seconds, estimate in ranking
    ]


def text(answer: dict[str, Any]) -> str:
    parts = [_memory(answer), *([_time(answer), _tasks(answer)] if answer["fits"] else []), _ranking(answer)]
    if command := answer["command"]:
        parts.append(f"To train, on each node:\n{command}")
    return "\n\n".join(filter(None, parts))


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"


def _time(answer: dict[str, Any]) -> str:
    low, high = answer["step_seconds_range"]
    hours = answer["gpu_hours"]
    phases = ", ".join(f"{name} {_figure(seconds)}" for name, seconds in answer["phase_seconds"].items())
    step = f"A step:      about {_figure(answer['step_seconds'])} s ({_figure(low)} to {_figure(high)})"
    lines = [f"{step}: {phases}" if len(answer["phase_seconds"]) > 1 else step]
    lines.append(f"Throughput:  {_figure(answer['tokens_per_gpu_second'])} prompt and response tokens a second a GPU")
    if reference := answer.get("reference_seconds"):
        lines.append(f"Reference:   about {_figure(reference)} s for each batch of the first epoch, before training")
    left_out = "evaluation, saving, rewards and tools" if answer["method"] == "rl" else "evaluation and saving"
    lines.append(
        f"The run:     {_figure(hours)} GPU hours ({_figure(LOW * hours)} to {_figure(HIGH * hours)}) "
        f"for {answer['steps']:,} steps, without {left_out}"
    )
    return "\n".join([*lines, f"Computed from {answer['time_rests_on']}."])


def _tasks(answer: dict[str, Any]) -> str:
    rows = [
        f"{task['share']:6.0%}{task['max_prompt_tokens']:9,}{task['max_new_tokens']:10,}{task['mean_new_tokens']:9,.0f}"
        f"{task['kv_sequences']:11,}{_figure(task['step_seconds']):>9}  {task['name']}"
        for task in answer.get("tasks", [])
    ]
    heading = " Share   Prompt  Response     Mean  Sequences  Step, s  Each task, in a step that is all of it"
    return "\n".join([heading, *rows]) if rows else ""


def _ranking(answer: dict[str, Any]) -> str:
    rows = [
        f"{_figure(each['step_seconds']):>8}{each['peak_gpu_gib']:10.1f}  {each['flags']}"
        + "  (under 5% to spare)" * each["is_tight"]
        for each in answer["layouts"]
    ]
    return "\n".join([" Step, s Peak, GiB  The fastest layouts that fit", *rows]) if rows else ""


def _cache(answer: dict[str, Any]) -> str:
    return (
        f"KV cache:    {answer['kv_cache_gib']:.1f} GiB more in rollout, "
        f"for {answer['kv_sequences']} full-length sequences an engine"
    )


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
        "CUDA, NCCL",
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
            f"Layout:      {answer['layout']['flags']}"
            + "  (the planner's choice)" * answer["layout"]["is_planners_choice"],
            f"Settings:    {settings}",
            *([_cache(answer)] if "kv_cache_gib" in answer else []),
            f"Host memory: {answer['host_gib_per_node']:.0f} GiB a node",
            f"Checkpoint:  {answer['checkpoint_gib']:.1f} GiB",
            answer["refusal"] or f"It fits, with a peak of {answer['peak_gpu_gib']:.1f} GiB (activations {method}).",
            *([f"Warning: {answer['warning']}"] if answer["warning"] else []),
        ]
    )
