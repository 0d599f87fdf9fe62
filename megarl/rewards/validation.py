"""Check each --reward before any model loads, and describe how it will run."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from megarl.compat import swift_rewards
from megarl.config.rewards import RewardSettings, callable_name
from megarl.data.row_checks import DatasetStats
from megarl.errors import UsageError, collecting, suggest
from megarl.reward_types import RewardInfo, RewardSpec
from megarl.rewards.builtin import BUILT_IN, built_in_info
from megarl.rewards.kwargs_checks import RewardOptions, read_options
from megarl.rewards.loading import JUDGE, MODEL, SERVER, LoadedRewards, is_built_in, is_model
from megarl.workers.user_code import check_file, split_spec
from megarl.workers.worker import START_SECONDS, CallError, Worker


def reward_specs(settings: RewardSettings) -> list[RewardSpec]:
    """Return a spec for each --reward. Given the whole config, ms-swift classes also get the run's other settings."""
    names = reward_names(settings)
    forms = settings.reward_form or ["auto"]
    return [
        RewardSpec(
            name,
            target,
            forms[index % len(forms)],
            settings.reward_timeout,
            kwargs if isinstance(kwargs := settings.reward_kwargs.get(name), dict) else {},
            settings.reward_label,
            settings.reward_text == "full",
            swift_rewards.run_arguments(dict(settings)),
        )
        for index, (name, target) in enumerate(zip(names, settings.reward, strict=True))
    ]


def reward_names(settings: RewardSettings) -> list[str]:
    """Return a unique name for each --reward."""
    names = [re.sub(r"[<>/]", "", _name(target)) for target in settings.reward]
    return [
        f"{name}_{number}" if names.count(name) > 1 or name in ("mean", "std") else name
        for number, name in enumerate(names, 1)
    ]


def _name(target: str | Callable[..., Any]) -> str:
    if not isinstance(target, str):
        return callable_name(target).partition(":")[2]
    for prefix, name in ((MODEL, "model"), (JUDGE, "judge"), (SERVER, "server")):
        if target.startswith(prefix):
            return name
    return split_spec(target)[1] or "compute_score"


def kwargs_problems(settings: RewardSettings) -> list[str]:
    """Return a message for each entry of --reward-kwargs that is not an object under a reward's name."""
    names = reward_names(settings)
    problems = []
    for name, given in settings.reward_kwargs.items():
        if name not in names or not isinstance(given, dict):
            example = f'{{"{name if name in names else next(iter(names), "NAME")}": {{"argument": 1}}}}'
            problems.append(
                f"--reward-kwargs has {name}, but takes an object of arguments under a reward's name, as in "
                f"'{example}'. The names are {', '.join(names)}.{'' if name in names else suggest(name, names)}"
            )
    return problems


def inspect_rewards(specs: list[RewardSpec]) -> list[RewardInfo]:
    """Return each reward's info. The user's code is loaded in a worker for that; a model is not loaded."""
    problems: list[str] = []
    infos = []
    for spec in specs:
        with collecting(problems):
            infos.append(_inspect(spec))
    if problems:
        raise UsageError(*problems)
    return infos


def _inspect(spec: RewardSpec) -> RewardInfo:
    target = spec.target
    if is_built_in(spec):
        read_options(RewardOptions, spec)
        return built_in_info(spec)
    if is_model(spec):
        return RewardInfo(spec.name)
    if isinstance(target, str) and not target.startswith((JUDGE, *SERVER)):
        if not split_spec(target)[0]:
            raise UsageError(
                f"--reward {target} is not built in ({', '.join(BUILT_IN)}).{suggest(target, BUILT_IN)} "
                "Your own is file.py:name, package.module:name, model:ID_OR_FOLDER, judge:URL or a URL."
            )
        check_file(target, "--reward")
    with Worker(partial(LoadedRewards, {0: spec})) as worker:
        try:
            return worker.call("describe", 0, seconds=START_SECONDS).result()
        except CallError as error:
            raise UsageError(f"The reward {spec.name} could not load:\n{error}") from None


def missing_columns(rewards: list[RewardInfo], stats: DatasetStats, setting: str) -> list[str]:
    """Return a message for each answer or column that a reward needs and the data lacks."""
    problems = []
    for reward in rewards:
        # A batched function may take a column that only some rows fill, and return None for the others.
        partly_filled = reward.batched and stats.answers
        if reward.needs_answer and stats.first_without_answer and not partly_filled:
            problems.append(
                f"--reward {reward.name} needs an answer, and {stats.first_without_answer} has none. "
                "Add an answer or solution column, or name yours with --answer-column."
            )
        needed = set(reward.needs_columns)
        if reward.built_in == "countdown" and not stats.columns & {"numbers", "reward_model"}:
            needed.add("nums")
        problems += [
            f"--reward {reward.name} needs the column {name}, which {setting} lacks.{suggest(name, stats.columns)}"
            for name in sorted(needed - stats.columns)
        ]
    return problems
