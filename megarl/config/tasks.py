"""A mix of tasks, and which settings each may have for itself."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from pydantic import InstanceOf

from megarl.config.episodes import EpisodeSettings
from megarl.config.fields import Section, setting
from megarl.config.rewards import RewardSettings
from megarl.errors import UsageError

UNNAMED = ""  # the one task of a job that lists none
NOT_INHERITED = ("data", "data_weights", "eval_data", "environment", "agent", "agent_command")
TASK_SETTINGS = frozenset(
    (
        *NOT_INHERITED,
        *("data_split", "eval_split", "prompt_column", "answer_column", "image_column", "shuffle"),
        *("system_prompt", "chat_template_kwargs", "max_prompt_tokens", "overlong_prompts", "max_new_tokens"),
        *("retire_above", "mean_prompt_tokens", "mean_new_tokens"),
        *EpisodeSettings.model_fields,
        *RewardSettings.model_fields,
    )
)


@dataclass(frozen=True)
class Task:
    name: str
    weight: float
    settings: dict[str, Any]  # those that it sets itself, validated

    def without(self, names: Collection[str]) -> "Task":
        return replace(self, settings={name: value for name, value in self.settings.items() if name not in names})


def in_task(task: str, problems: Collection[str]) -> list[str]:
    """Returns the problems, each with the name of the task that has it."""
    return [f"Task {task}: {problem}" if task else problem for problem in problems]


@contextmanager
def naming_task(task: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        if not task:
            raise
        raise UsageError(*in_task(task, error.problems)) from None


class TaskSettings(Section):
    """Tasks"""

    tasks: list[InstanceOf[Task]] = setting(
        [], "In a recipe, in place of --data: a list, each with a name, a weight, and its own data, rewards and limits."
    )
    retire_above: float | None = setting(
        None, "Do not draw a prompt again once a group of it has this mean reward, or more. Default: never."
    )

    @property
    def task_weights(self) -> dict[str, float]:
        return {task.name: task.weight for task in self.tasks} or {UNNAMED: 1.0}
