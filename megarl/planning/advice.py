"""What to change in a job that does not fit, or barely does. Each change has been planned, and does what is claimed."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

from megarl.config.fields import flag
from megarl.config.planned import OPEN_MEMORY, given_layout
from megarl.config.root_config import Config
from megarl.planning.auto_settings import choose
from megarl.planning.estimate import GIB, TIGHT, Estimate, Hardware, Models
from megarl.planning.layout_choice import layout_flags, sizes_of
from megarl.planning.layout_search import LayoutSearch
from megarl.planning.pass_settings import token_budgets
from megarl.roles import REFERENCE, TEACHER

MAX_NODES = 128
LAYOUTS_ADVISED = 2
LAYOUTS_TRIED = 100  # of the fastest that fit, for one with room to spare
LORA = {"lora_rank": 16, "lora_alpha": 32.0}

Goal = Callable[[Estimate], bool]


def refusal(given: Config, estimate: Estimate) -> str:
    """Returns why the job does not fit, and what would. `given` is the config as the user gave it."""
    was_searched = estimate.config.layout == "auto" and not estimate.traced
    where = ""
    if was_searched and estimate.grid.size > 1:
        rule = " that keeps the given flags" * bool(given_layout(given))
        where = f" in any layout{rule}. In the closest ({layout_flags(given, estimate.grid)})"
    reason = f"This job does not fit{where}: {', and '.join(estimate.shortfalls)}."
    goal = _goal(estimate, spare=0.0)
    if fixes := _on_this_hardware(given, estimate, goal) or list(_larger_changes(given, estimate, goal)):
        return f"{reason} What would: {'; or '.join(fixes)}."
    return f"{reason} No layout holds this model and these lengths on up to {MAX_NODES} such nodes."


def tight_warning(given: Config, estimate: Estimate) -> str | None:
    if not estimate.is_tight or estimate.shortfalls:
        return None
    card = estimate.hardware.gpu_bytes
    fixes = _on_this_hardware(given, estimate, _goal(estimate, spare=TIGHT))
    return (
        f"The plan leaves only {(card - estimate.peak()) / GIB:.1f} GiB of the {card / GIB:.1f} GiB card, and its "
        "allowances are estimates." + f" What would leave over {TIGHT:.0%}: {'; or '.join(fixes)}." * bool(fixes)
    )


def _goal(estimate: Estimate, spare: float) -> Goal:
    """Returns a test of whether another plan fits and leaves this share of the card.

    Others are sized by formula, so they must also leave whatever a trace of this one found beyond its formula.
    """
    excess = max(0.0, estimate.peak() - replace(estimate, traced=None).peak())
    limit = (1 - spare) * estimate.hardware.gpu_bytes - excess
    return lambda other: not other.shortfalls and (not other.hardware.gpu_bytes or other.peak() <= limit)


def _on_this_hardware(given: Config, estimate: Estimate, goal: Goal) -> list[str]:
    """Returns other memory settings for this layout, and then the fastest other layouts."""
    models = estimate.models
    hardware = estimate.hardware
    found = []
    if changes := _memory_changes(given.replace(**sizes_of(given, estimate.grid)), models, hardware, goal):
        pinned = [layout_flags(given, estimate.grid)] * (estimate.config.layout == "auto")
        found.append(" ".join([*pinned, changes]))
    others = (flags for flags, other in _layouts(given, models, hardware, goal) if other.grid != estimate.grid)
    return found + list(islice(others, LAYOUTS_ADVISED))


def _memory_changes(config: Config, models: Models, hardware: Hardware, goal: Goal) -> str:
    """Returns the flags of a small change of memory settings that meets the goal, or nothing.

    It tries the planner's own choice for what the user gave, and then the most frugal values: each alone, then all.
    """
    given = [name for name, value in OPEN_MEMORY.items() if getattr(config, name) != value]

    def planned_anew(names: list[str]) -> dict[str, Any]:
        reopened = {name: OPEN_MEMORY[name] for name in names}
        resolved = choose(config.replace(**reopened), models, hardware).config
        return {name: getattr(resolved, name) for name in names}

    smallest = max(config.sequence_tokens, token_budgets(config, bool(hardware.gpu_bytes))[-1])
    frugal: list[dict[str, Any]] = [{"recompute": "on", "recompute_layers": 0}, {"optimizer_offload": "on"}]
    frugal += [{"micro_batch_tokens": smallest}] + [{"weight_offload": "all"}] * (not config.is_offline)
    singles = [*(planned_anew([name]) for name in given), *frugal]
    together = {name: value for change in frugal for name, value in change.items()}
    for changes in [*singles, planned_anew(given), together]:
        changes = {name: value for name, value in changes.items() if value != getattr(config, name)}
        if changes and goal(choose(config.replace(**changes), models, hardware)):
            return " ".join(f"{flag(name)} {value}" for name, value in changes.items())
    return ""


def _layouts(given: Config, models: Models, hardware: Hardware, goal: Goal) -> Iterator[tuple[str, Estimate]]:
    """Yields the flags of layouts that meet the goal, fastest first, and then of those that need other memory flags."""
    reopened = given.replace(**OPEN_MEMORY)
    for config in [given] + [reopened] * (reopened != given):
        for _, estimate in islice(LayoutSearch(config, models, hardware, {}).ranked(), LAYOUTS_TRIED):
            flags = layout_flags(given, estimate.grid)
            layout = given.replace(**sizes_of(given, estimate.grid), virtual_stages=1, stage_layers=[])
            if goal(choose(layout, models, hardware)):
                if config is given:
                    yield flags, estimate
            elif config is reopened and (changes := _memory_changes(layout, models, hardware, goal)):
                yield f"{flags} {changes}", estimate


def _larger_changes(given: Config, estimate: Estimate, goal: Goal) -> Iterator[str]:
    """Yields LoRA and the fewest GPUs, each if it would do."""
    models = estimate.models
    if not given.lora_rank:
        lora = given.replace(**LORA)
        adapted = {role: arch.with_lora(lora) if role.trains else arch for role, arch in models.items()}
        if not lora.has_own_reference:
            adapted.pop(REFERENCE, None)
        if lora.teacher_role != TEACHER:
            adapted.pop(TEACHER, None)
        if found := next(_layouts(lora, adapted, estimate.hardware, goal), None):
            yield f"--lora-rank {lora.lora_rank} {found[0]}"

    def flags_on(hardware: Hardware) -> str:
        return next((flags for flags, _ in _layouts(given, models, hardware, goal)), "")

    larger = list(_larger(estimate.hardware))
    # Powers of two have the most layouts, so a job that none of them holds is refused without trying the rest.
    if enough := next((more for more in larger if more.nodes.bit_count() == 1 and flags_on(more)), None):
        fewest, flags = next((more, flags) for more in larger[: larger.index(enough) + 1] if (flags := flags_on(more)))
        place = f"{fewest.nodes} nodes" if fewest.nodes > 1 else "one node"
        devices = "GPUs" if fewest.gpu_bytes else "ranks"
        yield f"{fewest.ranks} {devices}, the fewest that would do: {place} with {flags}"


def _larger(hardware: Hardware) -> Iterator[Hardware]:
    """Yields larger hardware: first a fuller node, with the same host memory for each GPU, and then more nodes."""
    host_share = hardware.host_bytes / hardware.gpus_per_node
    while hardware.gpu_bytes and hardware.nodes == 1 and hardware.gpus_per_node < 8:
        gpus = hardware.gpus_per_node + 1
        hardware = replace(hardware, gpus_per_node=gpus, host_bytes=gpus * host_share)
        yield hardware
    for nodes in range(hardware.nodes + 1, MAX_NODES + 1):
        yield replace(hardware, nodes=nodes)
