"""A mix of tasks, and which settings each may have for itself."""

from dataclasses import dataclass
from typing import Any

from pydantic import InstanceOf

from megarl.config.episodes import EpisodeSettings
from megarl.config.fields import Section, setting
from megarl.config.rewards import RewardSettings

UNNAMED = ""  # the one task of a job that lists none
# A task inherits all but the first row of these from the top level.
NOT_INHERITED = ("data", "data_weights", "eval_data", "environment", "agent", "agent_command")
TASK_SETTINGS = frozenset(
    (
        *NOT_INHERITED,
        *("data_split", "eval_split", "prompt_column", "answer_column", "image_column", "shuffle"),
        *("system_prompt", "chat_template_kwargs", "max_prompt_tokens", "overlong_prompts", "max_new_tokens"),
        *("pass_reward", "retire_above"),
        *EpisodeSettings.model_fields,
        *RewardSettings.model_fields,
    )
)


@dataclass(frozen=True)
class Task:
    name: str
    weight: float
    settings: dict[str, Any]  # those that it sets itself, validated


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
