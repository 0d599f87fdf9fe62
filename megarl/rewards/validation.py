"""Check each --reward before any model loads, and describe how it will run."""

import re
from collections.abc import Callable
from typing import Any

from megarl.compat import swift_rewards
from megarl.config.rewards import RewardSettings, callable_name
from megarl.data.row_checks import DatasetStats
from megarl.errors import UsageError, collecting, suggest
from megarl.reward_types import RewardInfo, RewardSpec
from megarl.rewards.builtin import BUILT_IN, CODE, built_in_info
from megarl.rewards.code_reward import limits_of
from megarl.rewards.kwargs_checks import RewardOptions, read_options
from megarl.rewards.loading import JUDGE, MODEL, SERVER, is_built_in, is_model, is_users_own, service_builder
from megarl.sandbox.api import require_sandbox
from megarl.workers import interpreter
from megarl.workers.user_code import check_file, split_spec
from megarl.workers.worker import START_SECONDS, CallError, Worker


def reward_specs(settings: RewardSettings) -> list[RewardSpec]:
    """Return a spec for each --reward. Given the whole config, ms-swift classes also get the run's other settings."""
    names = reward_names(settings)
    forms = settings.reward_form or ["auto"]
    process = interpreter.process_settings(settings)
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
            process if is_users_own(target) else process._replace(python=""),
            getattr(settings, "max_pixels", 0),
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
    if target == CODE:
        require_sandbox(f"--reward {CODE}", spec.process.sandbox, limits_of(spec))
        return built_in_info(spec)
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
    interpreter.check_can_travel(target, "--reward", spec.process)
    with Worker(service_builder({0: spec}), spec.process) as worker:
        try:
            return worker.call("describe", 0, seconds=START_SECONDS).result()
        except CallError as error:
            raise UsageError(
                f"The reward {spec.name} could not load{interpreter.where(spec.process)}:\n{error}"
            ) from None


def missing_columns(rewards: list[RewardInfo], stats: DatasetStats, setting: str) -> list[str]:
    """Return a message for each answer or column that a reward needs and the data lacks."""
    problems = []
    for reward in rewards:
        # The user's own function gets None for a row without an answer, so long as some row has one.
        if reward.needs_answer and stats.first_without_answer and (reward.built_in or not stats.answers):
            optional = "" if reward.built_in else " If it can do without, give that parameter the default None."
            problems.append(
                f"--reward {reward.name} needs an answer, and {stats.first_without_answer} has none. "
                f"Add an answer or solution column, or name yours with --answer-column.{optional}"
            )
        needed = set(reward.needs_columns)
        if reward.built_in == "countdown" and not stats.columns & {"numbers", "reward_model"}:
            needed.add("nums")
        problems += [
            f"--reward {reward.name} needs the column {name}, which {setting} lacks.{suggest(name, stats.columns)}"
            for name in sorted(needed - stats.columns)
        ]
    return problems
