"""Convert what a reward returned into scores."""

import numbers
from typing import Any

from megarl.reward_types import Score


def as_scores(values: Any, count: int) -> list[Score]:
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, list | tuple) or len(values) != count:
        raise ValueError(f"expected a list of {count} rewards, one for each response, but got {values!r:.200}")
    return [as_score(value) for value in values]


def as_score(result: Any) -> Score:
    extras = dict(result) if isinstance(result, dict) else {"score": result}
    value = extras.pop("score", result)
    if value is None:
        return Score()
    if not (number := finite_numbers({"score": value})):
        return Score(error=f"it returned {result!r:.200}, which is not a finite number or a dict with a score")
    return Score(number["score"], finite_numbers(extras))


def finite_numbers(values: dict[str, Any]) -> dict[str, float]:
    """Return the entries that are finite numbers, as floats."""
    plain = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in values.items()}
    return {str(k): float(v) for k, v in plain.items() if isinstance(v, numbers.Real) and abs(float(v)) < 1e38}
