"""Read the reward, and the numbers to log, from what an environment or an agent returned."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from megarl.environments.process_messages import EpisodeResult, Info

MAX_NUMBERS = 64  # of one dict, with those inside it
MAX_NAME_CHARACTERS = 100
MAX_ENTRIES = 10_000  # that are looked at
LARGEST = 1e38  # that a float32 holds


def read_reward(reward: Any) -> float | None:
    if reward is None:
        return None
    if isinstance(reward, str) or not hasattr(reward, "__float__") or not abs(reward) <= LARGEST:
        raise ValueError(f"A reward must be a finite number or None, and is {reward!r:.200}")
    return float(reward)


def read_result(result: Any) -> EpisodeResult:
    """Read a reward, or a dict with a `reward` and other numbers."""
    if not isinstance(result, Mapping):
        return EpisodeResult(read_reward(result))
    others = {name: value for name, value in result.items() if name != "reward"}
    return EpisodeResult(read_reward(result.get("reward")), info=read_info(others))


def read_info(info: Any) -> Info:
    """Return a dict's finite numbers and booleans. One inside another dict is named outer/inner."""
    entries = islice(_entries(info, ""), MAX_ENTRIES) if isinstance(info, Mapping) else ()
    numbers = ((name, number) for name, value in entries if name and (number := _as_float(value)) is not None)
    return tuple(islice(numbers, MAX_NUMBERS))


def _entries(info: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    """Yield every entry at any depth. One whose name cannot be a metric's has an empty name."""
    for key, value in info.items():
        name = f"{prefix}{key}"
        is_usable = name != prefix and len(name) <= MAX_NAME_CHARACTERS and name.isprintable()
        yield name if is_usable else "", value
        if is_usable and isinstance(value, Mapping):
            yield from _entries(value, f"{name}/")


def _as_float(value: Any) -> float | None:
    """Return the value of a finite number, numpy's and torch's too, and None for anything else."""
    if getattr(value, "shape", None) == () and hasattr(value, "item"):
        value = value.item()
    return float(value) if isinstance(value, int | float) and abs(value) <= LARGEST else None
