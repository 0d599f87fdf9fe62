"""Predict whether a training job fits, how long it takes and which layout is fastest, before it queues.

Takes the training flags; needs no GPU and no weights.
"""

import json
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from megarl.config.fields import flag
from megarl.config.flags import Parser, parse_settings
from megarl.config.loading import load_config
from megarl.config.root_config import Config
from megarl.errors import UsageError, collecting

HARDWARE = {
    "nodes": (int, "Machines in the job."),
    "gpus_per_node": (int, "GPUs, and so ranks, on each."),
    "gpu_memory_gib": (float, "Memory of one GPU. Default: that of --gpu."),
    "host_memory_gib": (float, "Host memory that the job may use on one machine."),
}
MAX_RANKS = 1 << 16
MEANS = {
    "mean_prompt_tokens": "The expected length of a prompt.",
    "mean_new_tokens": "The expected length of a response.",
}


def _parser() -> Parser:
    parser = Parser("plan", __doc__)
    add = parser.add_argument
    for name, (kind, text) in HARDWARE.items():
        add(flag(name), type=kind, required=name != "gpu_memory_gib", default=None, help=text, metavar="N")
    add("--gpu", default="", metavar="NAME", help="A100, H100, H200, B200, L40S or RTX 4090. Default: by its memory.")
    add("--rates", default=None, type=Path, metavar="FILE", help="The doctor.json of `doctor --train`, for its rates.")
    default = "Default: half of its limit, or a quarter of --max-tokens."
    for name, text in MEANS.items():
        add(flag(name), type=float, default=0.0, metavar="N", help=f"{text} {default}")
    add("--layouts", type=int, default=5, metavar="N", help="How many of the fastest to print. 0 skips the search.")
    add("--json", action="store_true", help="Print one JSON object.")
    add("--quick", action="store_true", help="Estimate activations by formula, as training does.")
    return parser


def main(argv: list[str]) -> int:
    given = parse_settings(_parser(), argv)
    nodes, gpus, gpu_gib, host_gib, *means = (given.pop(name) for name in (*HARDWARE, *MEANS))
    gpu, rates, shown, as_json, quick = (given.pop(name) for name in ("gpu", "rates", "layouts", "json", "quick"))
    if gpu_gib is None and not gpu:
        raise UsageError("Name the card with --gpu, or give its memory with --gpu-memory-gib.")
    if not all(0 < size < 1e9 for size in (nodes, gpus, 1 if gpu_gib is None else gpu_gib, host_gib)):
        raise UsageError("The hardware figures must be above 0.")
    if nodes * gpus > MAX_RANKS:
        raise UsageError(f"A plan can have at most {MAX_RANKS:,} GPUs.")
    config, problems = load_config(given, required=("model",))

    from megarl.planning import gpu_specs, layout_search
    from megarl.planning.auto_settings import choose
    from megarl.planning.estimate import GIB, Hardware
    from megarl.planning.offline_timing import expected_workload
    from megarl.planning.summary import memory_summary, ranking_summary, text, time_summary
    from megarl.planning.workload import Workload
    from megarl.rollout.vllm_options import option_problems
    from megarl.startup.model_specs import find_models, within_context
    from megarl.startup.preflight import world_problems

    problems += world_problems(config, nodes * gpus, gpus) + option_problems(config, on_gpu=True)
    with collecting(problems):
        card = gpu_specs.gpu_named(gpu) if gpu else gpu_specs.gpu_with_memory(gpu_gib)
        speeds = gpu_specs.from_file(rates) if rates else gpu_specs.from_table(card)
    with collecting(problems):
        models = find_models(config).architectures if config.model else {}
        config = within_context(config, models.values())
    problems += (_example_length_problems if config.is_offline else _sample_length_problems)(config, means)
    if problems:
        raise UsageError(*problems)
    hardware = Hardware(nodes, gpus, (gpu_gib or gpu_specs.CARDS[card].gib) * GIB, host_gib * GIB)
    estimate = choose(config, models, hardware)
    work = (expected_workload if config.is_offline else Workload.expected)(config, *means)
    if not quick and not estimate.shortfalls:  # a job that training would refuse needs no trace
        if sys.stderr.isatty():
            print("Tracing a step; a large model takes some minutes.", file=sys.stderr)
        estimate = replace(estimate, traced=_trace_stages(estimate))
    answer = memory_summary(estimate) | time_summary(estimate, speeds, work)
    answer["refusal"] = layout_search.refusal(config, estimate) if estimate.shortfalls else None
    answer["layouts"] = ranking_summary(
        config, layout_search.ranked(config, models, hardware, speeds, work) if shown > 0 else []
    )
    print(json.dumps(answer) if as_json else text(answer, shown))
    return 0 if answer["fits"] else 1


def _sample_length_problems(config: Config, means: list[float]) -> list[str]:
    return [
        f"{flag(name)} must be from 1 to {flag(name.replace('mean', 'max'))}, which is {limit}."
        for name, mean, limit in zip(MEANS, means, (config.max_prompt_tokens, config.max_new_tokens), strict=True)
        if mean and not 1 <= mean <= limit
    ]


def _example_length_problems(config: Config, means: list[float]) -> list[str]:
    if all(mean >= 1 for mean in means if mean) and sum(mean or 1 for mean in means) <= max(2, config.max_tokens):
        return []
    return [
        "--mean-prompt-tokens and --mean-new-tokens must each be 1 or more, and together at most --max-tokens, "
        f"which is {config.max_tokens}."
    ]


def _silence() -> None:
    quiet = os.open(os.devnull, os.O_WRONLY)
    os.dup2(quiet, 1)
    os.dup2(quiet, 2)


def _trace_stages(estimate: Any) -> dict[int, Any]:
    from megarl.planning.trace import trace

    grid = estimate.grid
    stages = list(estimate.stages)
    config = estimate.config.replace(reward=[])
    if config.is_users("advantage") or config.is_users("loss"):  # fake tensors have no values for them
        config = config.replace(loss="clipped", advantage="gae" if config.has_critic else "group_norm")
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(min(4, len(stages)), context, _silence, max_tasks_per_child=1) as pool:
        futures = {stage: pool.submit(trace, config, grid, estimate.models, stage) for stage in stages}
        return {stage: future.result() for stage, future in futures.items()}
