"""Fill in the memory settings that the user left open."""

import os
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path

import torch

from megarl.config.process_grid import ProcessGrid
from megarl.config.root_config import Config, ResolvedConfig
from megarl.planning import offline_settings
from megarl.planning.estimate import GIB, TIGHT, Estimate, Hardware, Models
from megarl.planning.gpu_specs import this_card
from megarl.planning.pass_settings import (
    dtype_of,
    fullness,
    has_room,
    least_recompute,
    pass_cost,
    to_try,
    token_budgets,
)
from megarl.roles import POLICY
from megarl.runtime import device
from megarl.runtime.ranks import RankGroup

GOOD_SEQUENCES = 128  # full-length sequences in an engine's cache
ENOUGH_SEQUENCES = 32


def this_hardware(ranks: RankGroup) -> Hardware:
    """Collective. Returns the smallest card and the tightest host in the job."""
    mine = torch.cuda.get_device_properties(device.current()).total_memory if device.is_gpu() else 0
    gpu, host = (-value for value in ranks.all_reduce_max(-mine, -host_limit()))
    card = ranks.run_on_first(this_card) if gpu else ""
    return Hardware(ranks.size // ranks.local_size, ranks.local_size, gpu, host, card)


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

    It is a tight fit only if no other is possible. If nothing fits, it returns the closest.
    """
    if config.is_offline:
        return offline_settings.choose(config, models, hardware)
    options = partial(to_try, config, bool(hardware.gpu_bytes))
    start = _recomputing(config, models, hardware)

    @cache
    def plans(optimizer: str) -> list[Estimate]:
        """Returns the best one for each choice of the weights to offload."""
        return [
            min(_passes(config, start, optimizer_offload=optimizer, weight_offload=weights), key=_pass_rank)
            for weights in options("weight_offload", "off", "frozen", "all")
            if weights != "frozen" or config.weight_offload == "frozen" or not all(role.trains for role in models)
        ]

    def fewest_offloads(is_usable: Callable[[Estimate], bool]) -> Estimate | None:
        sequences = start.engine_limits.sequences
        fitting: list[Estimate] = []
        for optimizer in options("optimizer_offload", "off", "on"):
            fitting += filter(is_usable, plans(optimizer))
            # Moving weights takes a second or two a step, so it is worth a larger cache or less recompute.
            if roomy := [e for e in fitting if e.kv_sequences >= min(sequences, GOOD_SEQUENCES) or config.kv_cache_gib]:
                return _widest_engine(min(roomy, key=_pass_cost), is_usable)
            # Stepping on the host costs more than a somewhat smaller cache does.
            if any(estimate.kv_sequences >= min(sequences, ENOUGH_SEQUENCES) for estimate in fitting):
                break
        return max(fitting, key=lambda estimate: estimate.kv_sequences, default=None)

    return (
        fewest_offloads(lambda estimate: not estimate.is_tight and not estimate.shortfalls)
        or fewest_offloads(lambda estimate: not estimate.shortfalls)
        or min(
            (one for optimizer in options("optimizer_offload", "off", "on") for one in plans(optimizer)), key=fullness
        )
    )


def _recomputing(config: Config, models: Models, hardware: Hardware) -> Estimate:
    """Returns the plan with the smallest passes, recomputed, and nothing offloaded."""
    on_gpu = bool(hardware.gpu_bytes)
    resolved = config.resolved(
        dtype=dtype_of(config, on_gpu),
        micro_batch_tokens=_budgets(config, on_gpu)[-1],
        recompute="off" if config.recompute == "off" else "on",
        optimizer_offload="off",
        weight_offload="off",
    )
    return Estimate(resolved, ProcessGrid.of(config, hardware.ranks), models, hardware)


def _passes(config: Config, start: Estimate, **offloads: str) -> Iterator[Estimate]:
    """Yields a plan for each size of a micro-batch, with the least recompute that leaves room."""
    for tokens in _budgets(config, bool(start.hardware.gpu_bytes)):
        yield least_recompute(config, start.changed(micro_batch_tokens=tokens, **offloads))


def _pass_peak(estimate: Estimate) -> float:
    return max(estimate.peak(role.phase) for role in estimate.models)


def _pass_rank(estimate: Estimate) -> tuple[float, bool, bool, float]:
    """Sorts passes that fit before those that do not, then those with more room, then the faster."""
    card = estimate.hardware.gpu_bytes
    spare = card - _pass_peak(estimate) if card else 0.0
    return max(0.0, -spare), spare < TIGHT * card, not has_room(estimate), _pass_cost(estimate)


def frugal(config: Config, models: Models, hardware: Hardware) -> list[Estimate]:
    """Returns the plans with the smallest passes, for each place of the optimizer and with or without idle weights."""
    if config.is_offline:
        return [choose(config, models, hardware)]
    options = partial(to_try, config, bool(hardware.gpu_bytes))
    start = _recomputing(config, models, hardware)
    return [
        start.changed(optimizer_offload=optimizer, weight_offload=weights)
        for optimizer in options("optimizer_offload", "off", "on")
        for weights in options("weight_offload", "off", "all")
    ]


def trainer_alone(config: Config, models: Models, hardware: Hardware) -> Iterator[Estimate]:
    """Yields the passes that would fit beside no engine, as if offloading weights took no time and no host memory."""
    options = partial(to_try, config, bool(hardware.gpu_bytes))
    start = _recomputing(config, models, hardware)
    weights = options("weight_offload", "off", "all")[-1]
    card = hardware.gpu_bytes
    for optimizer in options("optimizer_offload", "off", "on"):
        offloads = {"optimizer_offload": optimizer, "weight_offload": weights}
        if card and _pass_peak(start.changed(**offloads)) > card:
            continue
        if card and start.changed(optimizer_offload=optimizer).host_bytes > hardware.host_bytes:
            continue
        for estimate in _passes(config, start, **offloads):
            yield estimate.changed(weight_offload="off")


def engine_alone(config: Config, models: Models, hardware: Hardware) -> list[Estimate]:
    """Returns the plans of the engine with the card to itself, for each value of --engine-sequences to try."""
    alone = without_training(config, {POLICY: models[POLICY]}, hardware)
    return [alone, *_wider_engines(alone)]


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


def _pass_cost(estimate: Estimate) -> float:
    """Responses are taken to use half of their room."""
    config = estimate.config
    return pass_cost(estimate, config.samples_per_step * config.longest_response / 2 / config.updates_per_step)


def _wider_engines(estimate: Estimate) -> Iterator[Estimate]:
    """Yields the plan with larger values of --engine-sequences, if a step has so many, largest first."""
    for sequences in (
        (1024, 768, 512, 384) if estimate.hardware.gpu_bytes and not estimate.config.engine_sequences else ()
    ):
        wider = estimate.changed(engine_sequences=sequences)
        if wider.engine_limits.sequences > estimate.engine_limits.sequences:
            yield wider


def _widest_engine(estimate: Estimate, is_usable: Callable[[Estimate], bool]) -> Estimate:
    """Returns the plan with the most sequences that its cache holds at half of their full length."""
    held = (wider for wider in _wider_engines(estimate) if wider.engine_limits.sequences <= 2 * wider.kv_sequences)
    return next(filter(is_usable, held), estimate)


def resolved_config(estimate: Estimate) -> ResolvedConfig:
    return estimate.config.replace(kv_cache_gib=estimate.kv_bytes / GIB)
