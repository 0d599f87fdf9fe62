"""The layout and the memory settings that a job starts with."""

from typing import Any

from megarl import console
from megarl.config.root_config import Config
from megarl.errors import UsageError
from megarl.planning.advice import refusal, tight_warning
from megarl.planning.auto_settings import choose, this_hardware, without_training
from megarl.planning.estimate import GIB, Estimate, Hardware, Models
from megarl.planning.layout_choice import chosen_layout, layout_flags, may_search, with_record
from megarl.planning.layout_search import LayoutSearch
from megarl.planning.workload import check_means
from megarl.runtime.ranks import RankGroup
from megarl.startup import branch

REGARDLESS = "To try it regardless, pass --no-memory-check."


def layout_of(config: Config, models: Models, hardware: Hardware) -> dict[str, Any]:
    """Returns the settings that give a training job its layout, if the planner chooses it."""
    check_means(config)
    stored = branch.starting_manifest(config).settings if may_search(config) else {}
    return chosen_layout(config, models, hardware, stored)


def plan_training(config: Config, models: Models, ranks: RankGroup) -> Estimate:
    """Collective. Returns the job's plan, or raises if it does not fit. The first rank chooses the layout for all."""
    hardware = this_hardware(ranks)
    chosen = config.replace(**ranks.run_on_first(lambda: layout_of(config, models, hardware)))
    estimate = choose(chosen, models, hardware)
    if estimate.shortfalls and config.memory_check:
        raise UsageError(f"{refusal(config, estimate)} {REGARDLESS}")
    if ranks.rank == 0 and (warning := tight_warning(config, estimate)):
        console.warn(warning)
    if not config.is_offline and estimate.kv_sequences < 1:
        least = 2 * estimate.sequence_bytes + estimate.prefill_bytes
        estimate = choose(chosen.replace(kv_cache_gib=least / GIB), models, hardware)
    return with_record(config, estimate)


def plan_evaluation(config: Config, models: Models, ranks: RankGroup) -> Estimate:
    """Collective. The same for `megarl eval`, in which only the engine holds the policy."""
    hardware = this_hardware(ranks)
    sizes = ranks.run_on_first(lambda: chosen_layout(config, models, hardware, {}, trains=False))
    estimate = without_training(config.replace(**sizes), models, hardware)
    if estimate.shortfalls and config.memory_check:
        other = LayoutSearch(config, models, hardware, {"pp": 1, "cp": 1, "ep": 1}, trains=False).fastest()
        fix = f"What would: {layout_flags(config, other.grid)}." if other else "Nor does it in another layout."
        raise UsageError(f"This evaluation does not fit: {', and '.join(estimate.shortfalls)}. {fix} {REGARDLESS}")
    return with_record(config, estimate)
