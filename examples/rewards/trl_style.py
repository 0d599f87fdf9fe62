"""--reward examples/rewards/trl_style.py:has_number examples/rewards/trl_style.py:variety"""


def _text(completion: str | list[dict[str, str]]) -> str:
    return completion if isinstance(completion, str) else completion[0]["content"]


def has_number(completions: list, **columns: list) -> list[float]:
    return [float(any(character.isdigit() for character in _text(completion))) for completion in completions]


def variety(completion_ids: list[list[int]]) -> list[float]:
    """The share of a response's tokens that are distinct."""
    return [len(set(ids)) / len(ids) for ids in completion_ids]
