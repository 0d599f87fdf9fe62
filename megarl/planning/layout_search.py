"""Search the layouts of a job: the fastest that fit, and what would fit when the job does not."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from megarl.config.fields import flag
from megarl.config.memory import MemorySettings
from megarl.config.methods import methods_taking
from megarl.config.process_grid import ranks_needed
from megarl.config.root_config import Config
from megarl.families.parallelism_checks import cp_sizes, tp_sizes
from megarl.planning.auto_settings import choose, could_fit, resolved_config
from megarl.planning.estimate import Estimate, Hardware, Models
from megarl.planning.gpu_specs import Speeds
from megarl.planning.offline_timing import timing_of
from megarl.planning.workload import Workload
from megarl.roles import POLICY, REFERENCE, TEACHER

SIZES = ("tp", "pp", "cp", "ep", "rollout_tp")
MAX_PP = 16
MAX_CP = 16
MAX_ENGINE_NODES = 4
MAX_NODES = 128
OPEN = {name: field.default for name, field in MemorySettings.model_fields.items()}


def candidates(config: Config, models: Models, hardware: Hardware) -> Iterator[Config]:
    """Yields every layout that the models and the ranks allow, with tensor parallelism inside a node."""
    archs = models.values()
    ranks = hardware.ranks
    per_node = hardware.gpus_per_node
    stages = [pp for pp in range(1, min(MAX_PP, *(arch.layers for arch in archs)) + 1) if ranks % pp == 0]
    engines = [tp for tp in tp_sizes(models[POLICY], engine=True) if tp <= MAX_ENGINE_NODES * per_node]
    engines = [tp for tp in engines if ranks % tp == 0 and (per_node % tp == 0 or tp % per_node == 0)]
    experts = [ep for ep in range(1, max(1, models[POLICY].experts) + 1) if all(a.experts % ep == 0 for a in archs)]
    for tp in sorted(set.intersection(*(set(tp_sizes(arch)) for arch in archs))):
        cuts = sorted(set(range(MAX_CP + 1)).intersection(*(cp_sizes(arch, tp) for arch in archs)))
        engine_sizes = [tp] if config.is_offline else engines
        for sizes in product([tp], stages, cuts, experts, engine_sizes) if per_node % tp == 0 else ():
            layout = config.replace(**dict(zip(SIZES, sizes, strict=True)), virtual_stages=1, stage_layers=[])
            if ranks % ranks_needed(layout) == 0:
                yield layout


def ranked(
    config: Config, models: Models, hardware: Hardware, speeds: Speeds, work: Workload
) -> list[tuple[float, Estimate]]:
    """Returns the layouts that fit, with the seconds of a step, fastest first. Memory settings that were given stay."""
    possible = (layout for layout in candidates(config, models, hardware) if could_fit(layout, models, hardware))
    fitting = (estimate for layout in possible if not (estimate := choose(layout, models, hardware)).shortfalls)
    timed = ((timing_of(each, speeds, work).phases()["step"], each) for each in fitting)
    return sorted(timed, key=lambda pair: pair[0])


def sizes_of(estimate: Estimate) -> dict[str, int]:
    """Returns the layout's sizes that its method takes as settings."""
    return {name: getattr(estimate.grid, name) for name in SIZES if estimate.config.method in methods_taking(name)}


def _flags(estimate: Estimate) -> str:
    sizes = sizes_of(estimate).items()
    return " ".join(f"{flag(name)} {size}" for name, size in sizes if name not in ("cp", "ep") or size > 1)


def _nearest(config: Config, models: Models, hardware: Hardware) -> Iterator[Estimate]:
    """Yields the other layouts that fit, those with the fewest changes first."""

    def distance(layout: Config) -> tuple[int, int]:
        changes = sum(getattr(layout, name) != getattr(config, name) for name in SIZES[:-1])
        changes += layout.rollout_tp not in (config.rollout_tp, layout.tp)
        return changes, layout.tp * layout.pp * layout.cp * layout.ep

    seen = set()
    for layout in sorted(candidates(config, models, hardware), key=distance):
        trainer = tuple(getattr(layout, name) for name in SIZES[:-1])
        if trainer in seen or not could_fit(layout, models, hardware):
            continue
        if not (estimate := choose(layout, models, hardware)).shortfalls:
            seen.add(trainer)
            yield estimate


def pasted(given: Config, found: Estimate) -> str:
    """Returns the layout's flags, with those that undo the user's own layout settings."""
    undone = [f"{flag(name)} 1" for name in ("cp", "ep") if getattr(given, name) > 1 == getattr(found.grid, name)]
    undone += ["--virtual-stages 1"] * (given.virtual_stages > 1) + ["and no --stage-layers"] * bool(given.stage_layers)
    return " ".join([_flags(found), *undone])


def remedies(config: Config, models: Models, hardware: Hardware) -> list[str]:
    """Returns changes that would each make the job fit, smallest first."""
    found = []
    open_config = config.replace(**OPEN)
    if not (fixed := choose(open_config, models, hardware)).shortfalls:
        resolved = resolved_config(fixed)
        changed = [name for name in OPEN if getattr(config, name) not in (OPEN[name], getattr(resolved, name))]
        found.append(" ".join(f"{flag(name)} {_shown(getattr(resolved, name))}" for name in changed))
    for other in _nearest(open_config, models, hardware):
        if other.grid != fixed.grid:
            found.append(f"{pasted(config, other)} --optimizer-offload {other.config.optimizer_offload}")
        if len(found) == 3:
            break
    if found := [remedy for remedy in found if remedy]:
        return found
    if not config.lora_rank:
        lora = open_config.replace(lora_rank=16, lora_alpha=32.0)
        adapted = {role: arch.with_lora(lora) if role.trains else arch for role, arch in models.items()}
        adapted.pop(REFERENCE, None)
        if lora.teacher_role == POLICY:
            adapted.pop(TEACHER, None)
        if not choose(lora, adapted, hardware).shortfalls:
            found.append("--lora-rank 16")
    for more in _larger(hardware):
        if other_size := next(_nearest(open_config, models, more), None):
            place = f"{more.nodes} nodes" if more.nodes > 1 else "one node"
            return [*found, f"{more.ranks} GPUs, the fewest that would do: {place} with {pasted(config, other_size)}"]
    return [*found, "GPUs with more memory, a smaller model, or shorter sequences"]


def _larger(hardware: Hardware) -> Iterator[Hardware]:
    """Yields larger hardware: first a fuller node, with the same host memory for each GPU, and then more nodes."""
    while hardware.gpu_bytes and hardware.nodes == 1 and hardware.gpus_per_node <= 4:
        hardware = replace(hardware, gpus_per_node=2 * hardware.gpus_per_node, host_bytes=2 * hardware.host_bytes)
        yield hardware
    while hardware.nodes < MAX_NODES:  # in steps of a quarter at most, so that a hopeless job is refused quickly
        hardware = replace(hardware, nodes=hardware.nodes + max(1, 2 ** (hardware.nodes.bit_length() - 3)))
        yield hardware


def _shown(value: object) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def refusal(given: Config, estimate: Estimate) -> str:
    fixes = "; or ".join(remedies(given, estimate.models, estimate.hardware))
    return f"This job does not fit: {', and '.join(estimate.shortfalls)}. What would: {fixes}."
