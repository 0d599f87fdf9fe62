"""Fill in the memory settings that the user left open."""

import math
import os
from bisect import bisect_left
from dataclasses import replace
from pathlib import Path

import torch

from megarl.config.process_grid import ProcessGrid
from megarl.config.root_config import Config, ResolvedConfig
from megarl.families.architecture import Architecture
from megarl.planning.estimate import GIB, Estimate, Hardware, pass_tokens
from megarl.roles import POLICY, Role
from megarl.runtime import device
from megarl.runtime.ranks import RankGroup

GOOD_SEQUENCES = 128  # full-length sequences in an engine's cache
ENOUGH_SEQUENCES = 32
CARD_SHARE = 0.9  # activations are kept, not recomputed, while a phase then takes at most this much of a card
HOST_SHARE = 0.25  # without a card, while they take at most this much of a rank's share of the host
# What a micro-batch costs beyond its tokens, in tokens: chiefly reading and writing every float32 gradient once.
PASS_OVERHEAD = 400

Models = dict[Role, Architecture]


def this_hardware(ranks: RankGroup) -> Hardware:
    """Collective. Returns the smallest card and the tightest host in the job."""
    mine = torch.cuda.get_device_properties(device.current()).total_memory if device.is_gpu() else 0
    gpu, host = (-value for value in ranks.all_reduce_max(-mine, -host_limit()))
    return Hardware(ranks.size // ranks.local_size, ranks.local_size, gpu, host)


def host_limit(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """Returns the machine's memory, or the lowest limit of any cgroup above this process if that is less."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers == "" or "memory" in controllers.split(","):
            base, name = (root / "memory", "memory.limit_in_bytes") if controllers else (root, "memory.max")
            for level in (Path(group), *Path(group).parents):
                file = base / level.relative_to("/") / name
                if file.exists() and (text := file.read_text().strip()).isdigit():
                    limits.append(int(text))
    return min(limits)


def choose(config: Config, models: Models, hardware: Hardware) -> Estimate:
    """Returns the plan with the fastest passes that fit, and only the offloads that they need.

    If nothing fits, it returns the closest.
    """
    grid = ProcessGrid.of(config, hardware.ranks)
    on_gpu = bool(hardware.gpu_bytes)
    dtype = _dtype(config, on_gpu)
    budgets = _budgets(config, on_gpu)

    def options(name: str, *ordered: str) -> tuple[str, ...]:
        if (given := getattr(config, name)) != "auto":
            return (given,)
        return ordered if on_gpu else ordered[:1]  # without a GPU, offloading frees nothing

    sequences = config.engine_limits(grid.engines).sequences
    tried = []
    fitting = []
    for optimizer in options("optimizer_offload", "off", "on"):
        for weights in options("weight_offload", "off", "frozen", "all"):
            choice = {"dtype": dtype, "optimizer_offload": optimizer, "weight_offload": weights, "recompute": "on"}
            passes = [
                _least_recompute(
                    config, Estimate(config.resolved(micro_batch_tokens=tokens, **choice), grid, models, hardware)
                )
                for tokens in budgets
            ]
            tried += passes
            if usable := [estimate for estimate in passes if not estimate.shortfalls]:
                fitting.append(min(usable, key=lambda estimate: (not _has_room(estimate), _pass_cost(estimate))))
        # Moving weights takes a second or two a step, so it is worth a larger cache or less recompute.
        if roomy := [e for e in fitting if e.kv_sequences >= min(sequences, GOOD_SEQUENCES) or config.kv_cache_gib]:
            return _widest_engine(min(roomy, key=_pass_cost))
        # Stepping on the host costs more than a somewhat smaller cache does.
        if fitting and max(estimate.kv_sequences for estimate in fitting) >= min(sequences, ENOUGH_SEQUENCES):
            break
    if fitting:
        return max(fitting, key=lambda estimate: estimate.kv_sequences)
    return min(
        tried,
        key=lambda e: max(e.peak() / (hardware.gpu_bytes or hardware.host_bytes), e.host_bytes / hardware.host_bytes),
    )


def without_training(config: Config, models: Models, hardware: Hardware) -> Estimate:
    """Returns the plan for an evaluation, in which only the engine holds the policy."""
    on_gpu = bool(hardware.gpu_bytes)
    choice = {"dtype": _dtype(config, on_gpu), "micro_batch_tokens": _budgets(config, on_gpu)[-1], "recompute": "off"}
    choice |= {"optimizer_offload": "off", "weight_offload": "frozen" if on_gpu else "off"}
    return Estimate(config.resolved(**choice), ProcessGrid.of(config, hardware.ranks), models, hardware, trains=False)


def _dtype(config: Config, on_gpu: bool) -> str:
    return config.dtype if config.dtype != "auto" else "bfloat16" if on_gpu else "float32"


def _budgets(config: Config, on_gpu: bool) -> list[int]:
    """Returns the values of --micro-batch-tokens to try, largest first."""
    wanted = (max(config.cp * tokens, config.sequence_tokens) for tokens in ((8192, 4096, 2048) if on_gpu else (1536,)))
    return [config.micro_batch_tokens] if config.micro_batch_tokens else list(dict.fromkeys(wanted))


def could_fit(config: Config, models: Models, hardware: Hardware) -> bool:
    """Returns False for most layouts that cannot fit, quickly.

    It tries the most frugal passes, with the optimizer on the host and on the card.
    """
    on_gpu = bool(hardware.gpu_bytes)
    grid = ProcessGrid.of(config, hardware.ranks)
    frugal = {"dtype": _dtype(config, on_gpu), "micro_batch_tokens": _budgets(config, on_gpu)[-1], "recompute": "on"}
    frugal |= {"recompute_layers": 0, "weight_offload": "all" if on_gpu else "off"}
    unlimited = replace(hardware, host_bytes=math.inf) if on_gpu else hardware
    if Estimate(config.resolved(**frugal, optimizer_offload="on"), grid, models, unlimited).shortfalls:
        return False
    on_host = Estimate(
        config.resolved(**frugal | {"weight_offload": "off"}, optimizer_offload="on"), grid, models, hardware
    )
    on_card = Estimate(config.resolved(**frugal, optimizer_offload="off"), grid, models, unlimited)
    return on_host.host_bytes <= hardware.host_bytes or not on_card.shortfalls


def _has_room(estimate: Estimate) -> bool:
    hardware = estimate.hardware
    if not hardware.gpu_bytes:
        return estimate.activations(POLICY, 0) <= HOST_SHARE * hardware.host_bytes / hardware.gpus_per_node
    return all(estimate.peak(role.phase) <= CARD_SHARE * hardware.gpu_bytes for role in estimate.models if role.trains)


def _least_recompute(given: Config, estimate: Estimate) -> Estimate:
    layers = max(max(estimate.grid.chunk_layers(arch.layers)) for role, arch in estimate.models.items() if role.trains)

    def with_recomputed(count: int) -> Estimate:
        changes = {"recompute": "on" if count else "off", "recompute_layers": count % layers}
        return replace(estimate, config=estimate.config.replace(**changes))

    if given.recompute == "off":
        return with_recomputed(0)
    if given.recompute == "on" or given.recompute_layers:
        return estimate
    return with_recomputed(bisect_left(range(layers), True, key=lambda count: _has_room(with_recomputed(count))))


def _pass_cost(estimate: Estimate) -> float:
    """Returns the time of a training pass, over that of its arithmetic alone.

    Responses are taken to use half of their room.
    """
    config = estimate.config
    grid = estimate.grid
    layers = max(grid.chunk_layers(estimate.models[POLICY].layers))
    tokens = pass_tokens(config)
    in_an_update = config.samples_per_step * config.max_new_tokens / 2 / config.updates_per_step / grid.dp
    idle = (grid.pp - 1) / grid.virtual_stages / max(2 * grid.pp, in_an_update / tokens)
    return (1 + config.recomputed(layers) / layers / 3) * (1 + PASS_OVERHEAD * grid.cp / tokens) * (1 + idle)


def _widest_engine(estimate: Estimate) -> Estimate:
    """Raises --engine-sequences, if a step has more and the cache holds them at half of their full length."""
    config = estimate.config
    engines = estimate.grid.engines
    for sequences in (1024, 768, 512, 384) if estimate.hardware.gpu_bytes and not config.engine_sequences else ():
        wider = replace(estimate, config=config.replace(engine_sequences=sequences))
        running = wider.config.engine_limits(engines).sequences
        if config.engine_limits(engines).sequences < running <= 2 * wider.kv_sequences and not wider.shortfalls:
            return wider
    return estimate


def resolved_config(estimate: Estimate) -> ResolvedConfig:
    return estimate.config.replace(kv_cache_gib=estimate.kv_bytes / GIB)
