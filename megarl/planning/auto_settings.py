"""Fill in the memory settings that the user left open."""

import math
import os
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from megarl.config.process_grid import ProcessGrid
from megarl.config.root_config import Config, ResolvedConfig
from megarl.planning import offline_settings
from megarl.planning.estimate import GIB, Estimate, Hardware, Models
from megarl.planning.pass_settings import closest, dtype_of, has_room, least_recompute, pass_cost, to_try, token_budgets
from megarl.runtime import device
from megarl.runtime.ranks import RankGroup

GOOD_SEQUENCES = 128  # full-length sequences in an engine's cache
ENOUGH_SEQUENCES = 32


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
    if config.is_offline:
        return offline_settings.choose(config, models, hardware)
    grid = ProcessGrid.of(config, hardware.ranks)
    on_gpu = bool(hardware.gpu_bytes)
    dtype = dtype_of(config, on_gpu)
    budgets = _budgets(config, on_gpu)
    options = partial(to_try, config, on_gpu)
    sequences = config.engine_limits(grid.engines).sequences
    tried = []
    fitting = []
    for optimizer in options("optimizer_offload", "off", "on"):
        for weights in options("weight_offload", "off", "frozen", "all"):
            choice = {"dtype": dtype, "optimizer_offload": optimizer, "weight_offload": weights, "recompute": "on"}
            passes = [
                least_recompute(
                    config, Estimate(config.resolved(micro_batch_tokens=tokens, **choice), grid, models, hardware)
                )
                for tokens in budgets
            ]
            tried += passes
            if usable := [estimate for estimate in passes if not estimate.shortfalls]:
                fitting.append(min(usable, key=lambda estimate: (not has_room(estimate), _pass_cost(estimate))))
        # Moving weights takes a second or two a step, so it is worth a larger cache or less recompute.
        if roomy := [e for e in fitting if e.kv_sequences >= min(sequences, GOOD_SEQUENCES) or config.kv_cache_gib]:
            return _widest_engine(min(roomy, key=_pass_cost))
        # Stepping on the host costs more than a somewhat smaller cache does.
        if fitting and max(estimate.kv_sequences for estimate in fitting) >= min(sequences, ENOUGH_SEQUENCES):
            break
    if fitting:
        return max(fitting, key=lambda estimate: estimate.kv_sequences)
    return closest(tried)


def without_training(config: Config, models: Models, hardware: Hardware) -> Estimate:
    """Returns the plan for an evaluation, in which only the engine holds the policy."""
    on_gpu = bool(hardware.gpu_bytes)
    choice = {"dtype": dtype_of(config, on_gpu), "micro_batch_tokens": _budgets(config, on_gpu)[-1], "recompute": "off"}
    choice |= {"optimizer_offload": "off", "weight_offload": "frozen" if on_gpu else "off"}
    return Estimate(config.resolved(**choice), ProcessGrid.of(config, hardware.ranks), models, hardware, trains=False)


def _budgets(config: Config, on_gpu: bool) -> list[int]:
    """Returns the values of --micro-batch-tokens to try, largest first."""
    wanted = (max(tokens, config.sequence_tokens) for tokens in token_budgets(config, on_gpu))
    return [config.micro_batch_tokens] if config.micro_batch_tokens else list(dict.fromkeys(wanted))


def could_fit(config: Config, models: Models, hardware: Hardware) -> bool:
    """Returns False for most layouts that cannot fit, quickly.

    It tries the most frugal passes, with the optimizer on the host and on the card.
    """
    if config.is_offline:
        return offline_settings.could_fit(config, models, hardware)
    on_gpu = bool(hardware.gpu_bytes)
    grid = ProcessGrid.of(config, hardware.ranks)
    frugal = {"dtype": dtype_of(config, on_gpu), "micro_batch_tokens": _budgets(config, on_gpu)[-1], "recompute": "on"}
    frugal |= {"recompute_layers": 0, "weight_offload": "all" if on_gpu else "off"}
    unlimited = replace(hardware, host_bytes=math.inf) if on_gpu else hardware
    if Estimate(config.resolved(**frugal, optimizer_offload="on"), grid, models, unlimited).shortfalls:
        return False
    on_host = Estimate(
        config.resolved(**frugal | {"weight_offload": "off"}, optimizer_offload="on"), grid, models, hardware
    )
    on_card = Estimate(config.resolved(**frugal, optimizer_offload="off"), grid, models, unlimited)
    return on_host.host_bytes <= hardware.host_bytes or not on_card.shortfalls


def _pass_cost(estimate: Estimate) -> float:
    """Responses are taken to use half of their room."""
    config = estimate.config
    return pass_cost(estimate, config.samples_per_step * config.max_new_tokens / 2 / config.updates_per_step)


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
