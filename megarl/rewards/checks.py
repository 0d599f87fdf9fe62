"""Check each --reward before any model loads, and say how it will run."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from megarl.config.rewards import RewardSettings
from megarl.data.prompts import Survey
from megarl.errors import UsageError, collecting, suggest
from megarl.families.registry import FAMILIES
from megarl.rewards.builtin import BUILT_IN
from megarl.rewards.items import Description
from megarl.rewards.kinds import Spec
from megarl.rewards.worker import Worker
from megarl.weights.model_files import ModelFiles


@dataclass
class RewardModel:
    files: ModelFiles
    label: int

    @property
    def sharded(self) -> bool:
        return self.files.config.model_type in FAMILIES


def find_models(settings: RewardSettings) -> dict[int, RewardModel]:
    models = {}
    for index, target in enumerate(settings.reward):
        if isinstance(target, str) and target.startswith("model:"):
            files = ModelFiles.find(target.removeprefix("model:"), "--reward model:")
            if not any(name.endswith("ForSequenceClassification") for name in files.config.architectures or ()):
                raise UsageError(
                    f"--reward {target} has no score head: "
                    f"it is a {', '.join(files.config.architectures or ['bare model'])}. "
                    "Give a reward model, whose architecture ends in ForSequenceClassification."
                )
            models[index] = RewardModel(files, label_index(files, settings.reward_label))
    return models


def label_index(files: ModelFiles, label: str) -> int:
    labels = files.config.id2label
    if not label or len(labels) == 1:
        return -1
    for index, name in labels.items():
        if label.lower() in (name.lower(), str(index)):
            return int(index)
    raise UsageError(f"--reward-label {label} is not one of {files.name}'s labels: {', '.join(labels.values())}.")


def specs_of(settings: RewardSettings, models: dict[int, RewardModel]) -> dict[int, Spec]:
    """The rewards that run in worker processes: all but sharded models."""
    specs = {}
    for index, target in enumerate(settings.reward):
        form = settings.reward_form[index % len(settings.reward_form)] if settings.reward_form else "auto"
        if not (isinstance(target, str) and target.startswith("model:")):
            specs[index] = Spec(target, form, settings.reward_timeout)
        elif index in models and not models[index].sharded:
            specs[index] = Spec(f"model:{models[index].files.folder}", label=models[index].label)
    return specs


def describe(settings: RewardSettings) -> list[Description]:
    """Loads the user's code, in a worker. Names come out unique."""
    problems: list[str] = []
    described = {index: Description("model") for index in range(len(settings.reward))}
    for index, spec in specs_of(settings, {}).items():
        with collecting(problems):
            described[index] = _describe(index, spec)
    if problems:
        raise UsageError(*problems)
    names = [re.sub(r"[<>/]", "", description.name) for description in described.values()]
    return [
        replace(description, name=f"{name}_{index + 1}" if names.count(name) > 1 or name in ("mean", "std") else name)
        for (index, description), name in zip(described.items(), names, strict=True)
    ]


def _describe(index: int, spec: Spec) -> Description:
    target = spec.target
    if isinstance(target, str):
        if target in BUILT_IN:
            return Description(target, needs_answer=target == "math")
        place = target if target.endswith(".py") else target.rpartition(":")[0]
        if not place:
            raise UsageError(
                f"--reward {target} is not built in ({', '.join(BUILT_IN)}).{suggest(target, BUILT_IN)} "
                "Your own is file.py:name, package.module:name, model:ID_OR_FOLDER or a URL."
            )
        if place.endswith(".py") and not Path(place).expanduser().is_file():
            raise UsageError(f"--reward {target}: there is no file {place}.")
    worker = Worker({index: spec})
    try:
        return worker.start()[index]
    finally:
        worker.stop()


def missing_columns(descriptions: list[Description], survey: Survey, setting: str) -> list[str]:
    problems = []
    for reward in descriptions:
        # A batched function may take a column that only some rows fill, and return None for the others.
        partly_filled = reward.batched and survey.answers
        if reward.needs_answer and survey.first_without_answer and not partly_filled:
            problems.append(
                f"--reward {reward.name} needs an answer, and {survey.first_without_answer} has none. "
                "Add an answer or solution column, or name yours with --answer-column."
            )
        needed = set(reward.needs_columns)
        if reward.name == "countdown" and not survey.columns & {"numbers", "reward_model"}:
            needed.add("nums")
        problems += [
            f"--reward {reward.name} needs the column {name}, which {setting} lacks.{suggest(name, survey.columns)}"
            for name in sorted(needed - survey.columns)
        ]
    return problems
