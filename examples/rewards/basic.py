"""--reward examples/rewards/basic.py:last_number examples/rewards/basic.py:variety"""

import re


def last_number(response: str, answer: object) -> dict:
    """Score 1 if the response's last number is the answer, and log how often it has a number at all."""
    numbers = re.findall(r"-?\d+", response.replace(",", ""))
    return {"score": float(numbers[-1:] == [str(answer)]), "answered": bool(numbers)}


def variety(response_ids: list[int]) -> float | None:
    """Return the share of the response's tokens that are distinct."""
    return len(set(response_ids)) / len(response_ids) if response_ids else None
