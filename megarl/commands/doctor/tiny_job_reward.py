"""The reward of the doctor's job. Its worker imports this file alone."""


def varies(completion_ids: list[list[int]]) -> list[float]:
    return [sum(ids) % 97 / 97 for ids in completion_ids]
