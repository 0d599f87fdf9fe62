"""--keep-best: which step has had the best value of a metric."""

import math

from megarl.checkpoint.manifest import Progress
from megarl.errors import RunError, suggest


def check_is_known(setting: str, metrics: dict[str, float]) -> None:
    """`metrics` has all that a step, or an evaluation, gives."""
    if (name := _name(setting)) not in metrics:
        near = suggest(name, metrics) or " metrics.jsonl shows the names."
        raise RunError(f"--keep-best {name} is not a metric of this run.{near} Correct it, and run the command again.")


def is_held_out(setting: str) -> bool:
    return _name(setting).startswith("eval/")


def note(setting: str, metrics: dict[str, float], progress: Progress) -> bool:
    """Returns whether this step is the best so far. Of equals, the first stays."""
    if is_held_out(setting) and metrics.get("eval/too_many_failures"):
        return False
    value = metrics.get(_name(setting), math.nan)
    is_cost = setting.startswith("min:") or (not setting.startswith("max:") and setting.endswith(("loss", "kl")))
    sign = -1 if is_cost else 1
    if not math.isfinite(value) or (progress.best and sign * value <= sign * progress.best["value"]):
        return False
    progress.best = {"metric": setting, "value": value, "step": progress.step}
    return True


def _name(setting: str) -> str:
    return setting.removeprefix("min:").removeprefix("max:")
