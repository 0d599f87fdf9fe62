"""Predict whether a training job fits, how long it takes and which layout is fastest, before it queues.

Takes the training flags; needs no GPU and no weights.
"""

import json
import multiprocessing
import os
import shlex
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from megarl.config import credentials
from megarl.config.fields import flag
from megarl.config.flags import Parser, parse_settings
from megarl.config.loading import load_config
from megarl.config.methods import COMMAND_OF
from megarl.config.planned import SIZES, given_layout
from megarl.config.root_config import Config
from megarl.errors import UsageError, collecting

HARDWARE = {
    "nodes": (int, "Machines in the job."),
    "gpus_per_node": (int, "GPUs, and so ranks, on each."),
    "gpu_memory_gib": (float, "Memory of one GPU. Default: that of --gpu."),
    "host_memory_gib": (float, "Host memory that the job may use on one machine."),
}
MAX_RANKS = 1 << 16
JSON_LAYOUTS = 100  # a large MoE job has thousands


def _parser() -> Parser:
    parser = Parser("plan", __doc__)
    add = parser.add_argument
    for name, (kind, text) in HARDWARE.items():
        add(flag(name), type=kind, required=name != "gpu_memory_gib", default=None, help=text, metavar="N")
    cards = "A100, H100, H200, H20, B200, L40S or RTX 4090"
    add("--gpu", default="", metavar="NAME", help=f"{cards}. Default: by its memory.")
    add("--rates", default=None, type=Path, metavar="FILE", help="The doctor.json of `doctor --train`, for its rates.")
    add("--layouts", type=int, default=5, metavar="N", help="How many of the fastest to print. 0 ranks none.")
    add("--json", action="store_true", help="Print one JSON object.")
    add("--quick", action="store_true", help="Estimate activations by formula, as training does.")
    return parser


def main(argv: list[str]) -> int:
    given = parse_settings(_parser(), argv)
    nodes, gpus, gpu_gib, host_gib = (given.pop(name) for name in HARDWARE)
    gpu, rates, shown, as_json, quick = (given.pop(name) for name in ("gpu", "rates", "layouts", "json", "quick"))
    if gpu_gib is None and not gpu:
        raise UsageError("Name the card with --gpu, or give its memory with --gpu-memory-gib.")
    if not all(0 < size < 1e9 for size in (nodes, gpus, 1 if gpu_gib is None else gpu_gib, host_gib)):
        raise UsageError("The hardware figures must be above 0.")
    if nodes * gpus > MAX_RANKS:
        raise UsageError(f"A plan can have at most {MAX_RANKS:,} GPUs.")
    config, problems = load_config(given, required=("model",))

    from megarl.planning import advice, gpu_specs, summary
    from megarl.planning.auto_settings import choose
    from megarl.planning.estimate import GIB, Hardware
    from megarl.planning.layout_choice import layout_flags
    from megarl.planning.layout_search import LayoutSearch
    from megarl.rollout.vllm_options import fp8_problems, option_problems
    from megarl.startup.job_plan import layout_of
    from megarl.startup.model_specs import find_models, within_context
    from megarl.startup.preflight import world_problems

    problems += world_problems(config, nodes * gpus, gpus) + option_problems(config, on_gpu=True)
    with collecting(problems):
        card = gpu_specs.gpu_named(gpu) if gpu else gpu_specs.gpu_with_memory(gpu_gib)
        speeds = gpu_specs.from_file(rates) if rates else gpu_specs.from_table(card)
        problems += fp8_problems(config, config.dtype, gpu_specs.CARDS[card].capability)
    with collecting(problems):
        models = find_models(config).architectures if config.model else {}
        config = within_context(config, models.values())
    if problems:
        raise UsageError(*problems)
    hardware = Hardware(nodes, gpus, (gpu_gib or gpu_specs.CARDS[card].gib) * GIB, host_gib * GIB, card)
    estimate = choose(config.replace(**layout_of(config, models, hardware)), models, hardware)
    if not quick and not estimate.shortfalls:  # a job that training would refuse needs no trace
        if sys.stderr.isatty():
            print("Tracing a step; a large model takes some minutes.", file=sys.stderr)
        estimate = replace(estimate, traced=_trace_stages(estimate))
    answer = summary.memory_summary(estimate) | summary.time_summary(estimate, speeds)
    answer["refusal"] = advice.refusal(config, estimate) if estimate.shortfalls else None
    answer["warning"] = advice.tight_warning(config, estimate)
    answer["layout"] = summary.layout_summary(config, estimate)
    flags = layout_flags(config, estimate.grid)
    answer["command"] = _command(given, config, flags, nodes, gpus) if answer["fits"] else None
    search = LayoutSearch(config, models, hardware, given_layout(config) if config.layout == "auto" else {})
    ranking = islice(search.ranked(speeds), max(shown, JSON_LAYOUTS) if as_json else shown) if shown > 0 else ()
    answer["layouts"] = summary.ranking_summary(config, ranking)
    print(json.dumps(answer) if as_json else summary.text(answer))
    return 0 if answer["fits"] else 1


def _command(given: dict[str, Any], config: Config, layout_flags: str, nodes: int, gpus: int) -> str:
    """Returns the command that trains with the user's flags, in the planned layout. It shows no credential."""
    words = ["torchrun", "--nproc-per-node", str(gpus)]
    if nodes > 1:
        words += ["--nnodes", str(nodes), "--rdzv-backend", "c10d", "--rdzv-endpoint", "FIRST_NODE"]
    words += ["-m", "megarl", COMMAND_OF[config.method]]
    censor = credentials.censor_for(dict(config))
    for name, value in given.items():
        if name in (*SIZES, "layout", "method"):
            continue
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        elif isinstance(value, list):
            words += [flag(name), *map(censor, value)]
        else:
            words += [f"{flag(name)}={censor(value)}"] if value.startswith("-") else [flag(name), censor(value)]
    return f"{shlex.join(words)} {layout_flags}"


def _silence() -> None:
    quiet = os.open(os.devnull, os.O_WRONLY)
    os.dup2(quiet, 1)
    os.dup2(quiet, 2)


def _trace_stages(estimate: Any) -> dict[int, Any]:
    from megarl.planning.trace import trace

    grid = estimate.grid
    stages = list(estimate.stages)
    tasks = [task.without(["reward"]) for task in estimate.config.tasks]
    config = estimate.config.replace(reward=[], tasks=tasks)
    if config.is_users("advantage") or config.is_users("loss"):  # fake tensors have no values for them
        config = config.replace(loss="clipped", advantage="gae" if config.has_critic else "group_norm")
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(min(4, len(stages)), context, _silence, max_tasks_per_child=1) as pool:
        futures = {stage: pool.submit(trace, config, grid, estimate.models, stage) for stage in stages}
        return {stage: future.result() for stage, future in futures.items()}
