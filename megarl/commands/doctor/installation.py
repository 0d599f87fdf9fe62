"""Versions, which code path is active, and whether the collectives give right answers."""

import os
import platform
from collections.abc import Collection
from importlib import metadata

import torch
import torch.distributed as dist

from megarl.errors import collecting
from megarl.planning.auto_settings import host_limit
from megarl.runtime import compilers, device, extensions
from megarl.sandbox.api import HOW_TO_GET_ONE, sandbox_problem

PINS = {"torch": "2.14.0", "megatron-core": "0.21.0", "vllm": "0.35.0", "transformers": "5.25.1"}


def examine(size: int, sandboxes: Collection[str] = ()) -> tuple[dict[str, str], list[str]]:
    """Collective. Returns a description of each part of the installation, and this rank's problems.

    `sandboxes` are the values of --sandbox that have to work. Without any, a missing sandbox is no problem.
    """
    problems = []
    rows = {"Python": platform.python_version()}
    for name, pin in PINS.items():
        rows[name] = _version(name) or "not installed"
        if rows[name].partition("+")[0] != pin:
            problems.append(f"{name} is {rows[name]}, and megarl is written for {pin}. Run `make install`.")
    rows["Host"] = f"{len(os.sched_getaffinity(0))} cores, {host_limit() / 2**30:.0f} GiB allowed"
    if device.is_gpu():
        card = torch.cuda.get_device_properties(device.current())
        rows["Device"] = f"{card.name}, {card.total_memory / 2**30:.1f} GiB, CUDA {torch.version.cuda}, NCCL"
        rows["Attention"] = "torch's packed flash attention in bfloat16; sequence by sequence in float32"
        rows["FlashInfer"] = "on" if compilers.has_flashinfer_kernels() else "off: `make install-gpu` fetches it"
        if card.major < 8:
            problems.append(f"{card.name} has no bfloat16 or flash attention. They need Ampere or newer.")
    else:
        rows["Device"] = "CPU with gloo and megarl's vLLM platform, because torch sees no GPU"
        rows["Attention"] = "sequence by sequence, because flash attention needs a GPU"
        if not metadata.entry_points(group="vllm.platform_plugins", name="megarl_cpu"):
            problems.append("megarl is not installed as a package, so vLLM cannot find its plugin. Run `make install`.")
    for module, name in extensions.NAMES.items():
        rows[name] = "broken"
        with collecting(problems):
            absent = "off: not installed (`make install-gpu` builds it)"
            rows[name] = "on" if extensions.active(module) else absent if device.is_gpu() else "off: it needs a GPU"
    rows["Sandbox"] = "; ".join(_sandbox(choice, problems) for choice in sorted(sandboxes)) or _sandbox("auto", [])
    if size > 1:
        rows["Collectives"] = _collectives(problems)
    return rows, problems


def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def _sandbox(choice: str, problems: list[str]) -> str:
    if problem := sandbox_problem(choice):
        problems.append(f"The model's code cannot run: {problem}. {HOW_TO_GET_ONE}")
        return f"off: {problem}. --reward code and --tools python need one (see docs/sandbox.md)"
    if choice == "none":
        return "none: the model's code runs bare"
    return f"{'bubblewrap' if choice == 'auto' else choice} ran a program"


def _collectives(problems: list[str]) -> str:
    rank, size = dist.get_rank(), dist.get_world_size()
    ranks = torch.arange(size, dtype=torch.float32, device=device.current())
    mine = ranks[rank : rank + 1].clone()
    total = ranks.sum()
    reduced = mine.clone()
    scattered = torch.empty_like(mine)
    received = torch.empty_like(mine)
    gathered = torch.empty_like(ranks)
    exchanged = torch.empty_like(ranks)
    dist.all_reduce(reduced)
    dist.all_gather(list(gathered.split(1)), mine)
    dist.reduce_scatter(scattered, list(ranks.clone().split(1)))
    dist.all_to_all_single(exchanged, mine.repeat(size))
    ring = [dist.P2POp(dist.isend, mine, (rank + 1) % size), dist.P2POp(dist.irecv, received, (rank - 1) % size)]
    for request in dist.batch_isend_irecv(ring):
        request.wait()
    results = {
        "all-reduce": reduced == total,
        "all-gather": gathered == ranks,
        "reduce-scatter": scattered == size * mine,
        "all-to-all": exchanged == ranks,
        "send and receive": received == (rank - 1) % size,
    }
    problems += [f"{name} gave a wrong result on rank {rank}." for name, right in results.items() if not right.all()]
    return f"ran {', '.join(results)} on {size} ranks"
