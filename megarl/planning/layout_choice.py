"""Which layout a job gets. `plan` and every kind of job ask here, so they agree."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from megarl.config import planned
from megarl.config.fields import flag
from megarl.config.process_grid import ProcessGrid
from megarl.config.root_config import Config
from megarl.planning.auto_settings import resolved_config
from megarl.planning.estimate import GIB, Estimate, Hardware, Models
from megarl.planning.layout_search import LayoutSearch


def may_search(config: Config) -> bool:
    """Returns whether the layout is the planner's to choose."""
    return config.layout == "auto" or not planned.given_layout(config)


def chosen_layout(
    config: Config, models: Models, hardware: Hardware, stored: Mapping[str, Any], trains: bool = True
) -> dict[str, Any]:
    """Returns the settings that give the job its layout, or nothing if it has the one in `config`.

    `stored` has the settings of the checkpoint that it begins from. If no layout fits, it gets the closest.
    """
    if not may_search(config):
        return {}
    search = LayoutSearch(config, models, hardware, planned.given_layout(config), trains)

    def is_accepted(estimate: Estimate) -> bool:
        return not estimate.shortfalls or not config.memory_check

    if not (kept := _kept(search, stored)) or not is_accepted(estimate := search.plan(kept)):
        if config.layout != "auto" and is_accepted(search.plan({})):
            return {}
        estimate = search.fastest() or search.closest()
    return {"layout": "auto"} | sizes_of(config, estimate.grid)


def _kept(search: LayoutSearch, stored: Mapping[str, Any]) -> dict[str, int]:
    """Returns the sizes that an earlier search chose, if it had the same hardware and the same flags to go by."""
    config = search.config
    if stored.get("layout") != "auto" or stored["planned"].get("hardware") != _described(search.hardware):
        return {}
    names = set(planned.taken(config, planned.LAYOUT_FLAGS)) - stored["planned"].keys()
    if {name: stored.get(name) for name in names} != search.fixed:
        return {}
    layouts = (trainer | engine for trainer in search.trainers for engine in search.engines)
    return next((sizes for sizes in layouts if sizes.items() <= stored.items()), {})


def _described(hardware: Hardware) -> str:
    """Leaves out the host's memory, whose limit may differ a little from one allocation to the next."""
    device = f"{hardware.card or 'GPU'} of {hardware.gpu_bytes / GIB:.0f} GiB" if hardware.gpu_bytes else "CPU"
    return f"{hardware.nodes} x {hardware.gpus_per_node} {device}"


def with_record(given: Config, estimate: Estimate) -> Estimate:
    """Returns the plan with a record, for the run's stored settings, of all that the user's config left open."""
    record = planned.record(given, resolved_config(estimate), _described(estimate.hardware))
    return replace(estimate, config=estimate.config.replace(planned=record))


def sizes_of(config: Config, grid: ProcessGrid) -> dict[str, int]:
    """Returns the layout's sizes that the job's method takes as settings."""
    return {name: getattr(grid, name) for name in planned.taken(config, planned.SIZES)}


def layout_flags(given: Config, grid: ProcessGrid) -> str:
    """Returns the flags that turn the user's command into one for this layout."""
    flags = [
        f"{flag(name)} {size}"
        for name, size in sizes_of(given, grid).items()
        if name in ("tp", "pp", "rollout_tp") or max(size, getattr(given, name)) > 1 or given.layout == "auto"
    ]
    if given.virtual_stages != grid.virtual_stages:
        flags.append(f"--virtual-stages {grid.virtual_stages}")
    if given.stage_layers and not grid.stage_layers:
        flags.append("and no --stage-layers")
    return " ".join(flags)
