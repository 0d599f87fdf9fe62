"""Whether each entry of --reward-kwargs names a reward. Nothing here imports torch."""

from typing import Any

from megarl.config.root_config import Config
from megarl.config.tasks import in_task
from megarl.errors import suggest
from megarl.rewards.validation import reward_names


def reward_kwargs_problems(config: Config) -> list[str]:
    """A task's own entries must name its rewards. Each at the top level must name a reward of some task."""
    tasks = config.by_task
    problems = []
    for task in config.tasks:
        problems += in_task(
            task.name, _problems(task.settings.get("reward_kwargs", {}), reward_names(tasks[task.name]))
        )
    names = [name for task in (config, *tasks.values()) for name in reward_names(task)]
    return problems + _problems(config.reward_kwargs, list(dict.fromkeys(names)))


def _problems(kwargs: dict[str, Any], names: list[str]) -> list[str]:
    """Returns a message for each entry that is not an object under one of these names."""
    problems = []
    for name, given in kwargs.items():
        if name not in names or not isinstance(given, dict):
            example = f'{{"{name if name in names else next(iter(names), "NAME")}": {{"argument": 1}}}}'
            problems.append(
                f"--reward-kwargs has {name}, but takes an object of arguments under a reward's name, as in "
                f"'{example}'. The names are {', '.join(names)}.{'' if name in names else suggest(name, names)}"
            )
    return problems
