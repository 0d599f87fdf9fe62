"""Rewards for the tests, in the forms that users bring."""


def varies(completion_ids, **_):
    return [sum(ids) % 97 / 97 for ids in completion_ids]


def low_tokens(completion_ids):
    """The toy task: use the first third of the vocabulary."""
    return [sum(token < 44 for token in ids) / len(ids) for ids in completion_ids]
