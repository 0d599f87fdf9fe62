"""Which settings the user left to the planner, and how a run records what the planner made of them."""

from typing import Any

from megarl.config.memory import MemorySettings
from megarl.config.methods import methods_taking
from megarl.config.root_config import Config

TRAINER_SIZES = ("tp", "pp", "cp", "ep")
ENGINE_SIZES = ("rollout_tp", "rollout_dp")
SIZES = (*TRAINER_SIZES, *ENGINE_SIZES)
LAYOUT_FLAGS = (*SIZES, "virtual_stages", "stage_layers")
_MEMORY = (
    "optimizer_offload",
    "weight_offload",
    "recompute",
    "recompute_layers",
    "micro_batch_tokens",
    "engine_sequences",
    "kv_cache_gib",
)
OPEN_MEMORY = {name: MemorySettings.model_fields[name].default for name in _MEMORY}  # the values that leave them open


def taken(config: Config, names: tuple[str, ...]) -> list[str]:
    """Returns those of these settings that the job's method takes."""
    return [name for name in names if config.method in methods_taking(name)]


def given_layout(config: Config) -> dict[str, Any]:
    """Returns the layout flags that the user gave, in a config as it was loaded."""
    return {name: getattr(config, name) for name in taken(config, LAYOUT_FLAGS) if name in config.model_fields_set}


def record(given: Config, resolved: Config, hardware: str) -> dict[str, Any]:
    """Returns the value of `planned`: the hardware, and each setting that was left open, as the job has it."""
    layout = [name for name in taken(given, LAYOUT_FLAGS) if name not in given_layout(given)]
    memory = [name for name in taken(given, tuple(OPEN_MEMORY)) if getattr(given, name) == OPEN_MEMORY[name]]
    return {"hardware": hardware} | resolved.model_dump(include={*layout, *memory})


def left_open(stored: dict[str, Any]) -> set[str]:
    """Returns the names of a run's stored settings that its user did not give, and nobody has edited since.

    Without a record, those are the layout settings that have their default.
    """
    defaults = Config().model_dump(include=set(LAYOUT_FLAGS)) | {"rollout_tp": stored.get("tp", 1)}
    planned = stored["planned"] if isinstance(stored.get("planned"), dict) and stored["planned"] else defaults
    return {name for name in (*LAYOUT_FLAGS, *OPEN_MEMORY) if name in planned and planned[name] == stored.get(name)}
