"""Check one task's rewards, code and data before a model loads."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from megarl.config.data import GivenRows
from megarl.config.root_config import Config
from megarl.data.chat_template import Schema, Template
from megarl.data.example_set import ExampleSet
from megarl.data.prompts import DataSet
from megarl.data.row_checks import DatasetStats
from megarl.environments import process_pool
from megarl.errors import UsageError, collecting
from megarl.reward_types import RewardInfo
from megarl.rewards import validation
from megarl.runtime.ranks import RankGroup
from megarl.startup.model_specs import Models
from megarl.startup.teacher_prompt_checks import check_teacher_prompts
from megarl.workers import interpreter


@dataclass
class TaskInputs:
    template: Template
    data: dict[str, tuple[Any, DatasetStats]]  # by flag: a `DataSet` of prompts, or an `ExampleSet`
    rewards: list[RewardInfo]

    def columns(self, setting: str) -> tuple[str, ...]:
        return tuple(sorted(self.data[setting][1].columns)) if setting in self.data else ()


def check_task(
    job: Config, name: str, models: Models, template: Template | None, ranks: RankGroup, trains: bool
) -> TaskInputs:
    """Collective. Raises with every problem. There is no `template` if the model has problems of its own."""
    config = job.by_task[name]
    problems: list[str] = []
    if config.python:  # which one node may lack, and the checks below need all ranks
        with collecting(problems):
            interpreter.process_settings(config)
        ranks.raise_problems(problems)
    rewards = []
    with collecting(problems):
        specs = validation.reward_specs(config)
        rewards = ranks.run_on_first(lambda: validation.inspect_rewards(specs))
        for index, model in models.rewards.get(name, {}).items():
            rewards[index] = model.describe(specs[index].name)
    tools: dict[str | None, list[Schema]] = {None: []}
    with collecting(problems):
        if config.has_episodes:
            tools = ranks.run_on_first(lambda: process_pool.tool_schemas(config))
    # An environment or an agent may make every prompt itself.
    blank: list[str | GivenRows] = [GivenRows([{"prompt": ""}] * config.prompts_per_step)]
    data = {}
    for setting, names, split in (
        ("--data", config.data or (blank if config.makes_own_prompts and trains else []), config.data_split),
        ("--eval-data", config.eval_data, config.eval_split),
    ):
        with collecting(problems):
            if names:
                dataset = open_data(config, names, split, setting)
                data[setting] = dataset, ranks.run_on_first(dataset.validate)
                problems += validation.missing_columns(rewards, data[setting][1], setting)
                check_teacher_prompts(config, data[setting][1], setting)
    if problems or not template:
        raise UsageError(*problems)
    template.tools = tools
    return TaskInputs(template, data, rewards)


def open_data(config: Config, names: Sequence[str | GivenRows], split: str, setting: str) -> DataSet | ExampleSet:
    if config.method == "rl":
        return DataSet(names, split, setting, config)
    return ExampleSet(names, split, setting, config, config.method, config.max_tokens)
