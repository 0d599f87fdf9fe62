"""From what the user wrote to a `Config`, with every problem found on the way."""

import json
import os
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import TypeAdapter, ValidationError

from megarl.config.algorithm import FP8_LOGPROB_GAP
from megarl.config.contradictions import contradictions
from megarl.config.credentials import placeholder_problems
from megarl.config.data import data_sources
from megarl.config.fields import Amount, flag
from megarl.config.input_size_limits import MAX_SETTING_DEPTH, TOO_MANY_DIGITS, limit_violation, too_deep
from megarl.config.methods import COMMAND_OF, DEFAULTS, METHODS, methods_taking
from megarl.config.planned import left_open
from megarl.config.presets import PRESETS
from megarl.config.rollout import FP8_SETTINGS, with_cache_option_as_setting
from megarl.config.root_config import Config
from megarl.config.tasks import TASK_SETTINGS, Task, in_task, naming_task
from megarl.config.yaml_recipe import read_recipe, setting_name
from megarl.errors import UsageError, collecting, suggest

MAX_SHOWN_CHARACTERS = 200
MAX_TASKS = 256
TASK_NAME = re.compile(r"\w[\w.+-]{0,63}")  # it is part of metrics' and folders' names
_WEIGHT = TypeAdapter(Amount, config={"allow_inf_nan": False})
IMPLIED = {
    "algo": (*{name for preset in PRESETS.values() for name in preset}, "samples_per_prompt", "critic_model"),
    "model": ("critic_model",),
    "tp": ("rollout_tp",),
    "lora_rank": ("lora_alpha",),
    "reward": ("reward_weights",),
    "max_staleness": ("tis_cap",),
    "dtype": ("tis_cap",),
    "loss": ("tis_cap",),
    **dict.fromkeys(FP8_SETTINGS, ("tis_cap", "max_logprob_gap")),
}
# What a user who gave a setting of another method probably wants.
INSTEAD = {"prompts_per_step": "--batch-size", "save_rollouts": "--save-batches"}
INSTEAD |= dict.fromkeys(("max_prompt_tokens", "max_new_tokens"), "--max-tokens")
RL_INSTEAD = {"batch_size": "--prompts-per-step and --samples-per-prompt", "save_batches": "--save-rollouts"}
RL_INSTEAD |= {"max_tokens": "--max-prompt-tokens and --max-new-tokens", "beta": "--kl-coef"}


def load_config(given: dict[str, Any], required: tuple[str, ...] = (), trains: bool = True) -> tuple[Config, list[str]]:
    """Returns the config and its problems. A bad value gets its default, so that later checks still run.

    Of the `required` settings, only those that the method takes are.
    """
    problems: list[str] = []
    given = {setting_name(name): value for name, value in given.items()}
    if recipe := given.pop("config", None):
        with collecting(problems):
            recipe = recipe if isinstance(recipe, dict) else read_recipe(Path(recipe))
            _check_same_method(recipe, given)
            given = _without_outdated(recipe, given) | given
    method = given["method"] if given.get("method") in METHODS else "rl"
    required = tuple(name for name in required if method in methods_taking(name))
    values = {}
    for name, value in given.items():
        if name not in Config.model_fields:
            known = suggest(flag(name), map(flag, Config.model_fields))
            problems.append(f"There is no setting {flag(name)}.{known or ' --help lists them.'}")
        elif value is not None and method not in methods_taking(name):
            problems.append(_of_other_methods(name, method))
        elif value is not None:
            with collecting(problems):
                values[name] = _validated(name, value, method)
    if not all(_is_blank(given.get(name)) for name in ("environment", "agent", "agent_command")):
        optional = ("reward", "data") if given.get("steps") else ("reward",)
        required = tuple(name for name in required if name not in optional)
    if not _is_blank(given.get("teacher_model")) or not _is_blank(given.get("teacher_prompt_column")):
        required = tuple(name for name in required if name != "reward")
    by_tasks = () if _is_blank(given.get("tasks")) else TASK_SETTINGS
    problems += [
        f"{flag(name)} is required." for name in required if name not in by_tasks and _is_blank(given.get(name))
    ]
    if not trains:  # its samples are not compared, whatever the recipe's were
        values["samples_per_prompt"] = max(2, values.get("samples_per_prompt", 8))
    config = _with_defaults(with_cache_option_as_setting(values))
    if by_tasks and not config.tasks:  # they have problems, and what depends on them cannot be checked
        return config, problems
    if by_tasks:
        problems += _missing_in_tasks(config, required)
    return config, problems + placeholder_problems(values) + contradictions(config)


def _check_same_method(recipe: dict[str, Any], flags: dict[str, Any]) -> None:
    theirs = recipe.get("method")
    ours = flags.get("method")
    if theirs in METHODS and ours in METHODS and theirs != ours:
        raise UsageError(
            f"The recipe's method is {theirs}, and the command's is {ours}. "
            f"Run it with megarl {COMMAND_OF[theirs]}, or give another recipe."
        )


def _of_other_methods(name: str, method: str) -> str:
    commands = " and ".join(f"megarl {COMMAND_OF[other]}" for other in methods_taking(name))
    instead = INSTEAD.get(name) if method != "rl" else RL_INSTEAD.get(name)
    advice = f"Use {instead}." if instead else "Leave it out."
    return f"{flag(name)} is a setting of {commands}, and not of megarl {COMMAND_OF[method]}. {advice}"


def _without_outdated(recipe: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """A run's config.yaml spells out what other settings imply. When a flag changes one of those, the rest follow.

    It also spells out what was left to the planner, which is left to it again.
    """
    is_stored = any(
        recipe.keys() >= set(names) for names in (IMPLIED["algo"], ("batch_size", "save_batches", "deadline"))
    )
    if is_stored or recipe.get("planned"):
        not_given = left_open(recipe)
        recipe = {name: value for name, value in recipe.items() if name not in not_given}
    if not is_stored:
        return recipe
    implied = load_config({name: recipe.get(name) for name in ("method", *IMPLIED)})[0]
    # A cap of 0 in a run with no staleness says nothing about stale tokens, whatever the dtype.
    adds_staleness = "max_staleness" in flags and not implied.max_staleness and not recipe.get("tis_cap")
    implied = implied.replace(tis_cap=0.0 if adds_staleness else implied.default_tis_cap)
    followers = {name for leader in IMPLIED.keys() & flags for name in IMPLIED[leader]}
    return {name: value for name, value in recipe.items() if name not in followers or value != getattr(implied, name)}


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | tuple) and not value)


def _validated(name: str, value: Any, method: str) -> Any:
    kind = Config.model_fields[name].annotation
    if name == "tasks":
        return _tasks(value)
    if name in ("data", "eval_data"):
        value = data_sources(value, flag(name))
    elif get_origin(kind) is list:
        value = [_path_as_text(item) for item in (value if isinstance(value, list | tuple) else [value])]
    elif get_origin(kind) is dict and isinstance(value, str):
        value = _json_object(name, value)
    if broken := limit_violation(value, MAX_SETTING_DEPTH):
        raise UsageError(f"{flag(name)} {broken}")
    if get_origin(kind) is Literal and "off" in get_args(kind) and isinstance(value, bool):
        value = "on" if value else "off"  # YAML reads a bare on or off as a boolean
    elif name == "max_logprob_gap" and str(value).lower() in ("off", "false", "none", "inf"):
        value = 0
    elif isinstance(value, bool) and kind is not bool:
        raise UsageError(f"{flag(name)} needs a value, not {str(value).lower()}.")
    try:
        return getattr(Config(**{"method": method, name: _path_as_text(value)}), name)
    except ValidationError as error:
        raise UsageError(f"{flag(name)} {_shown(value)}: {error.errors()[0]['msg']}.") from None


def _tasks(entries: Any) -> list[Task]:
    if not isinstance(entries, list | tuple) or len(entries) > MAX_TASKS:
        raise UsageError(f"tasks takes a list of up to {MAX_TASKS}, such as [{{name: maths, data: maths.jsonl}}].")
    problems: list[str] = []
    tasks = []
    for number, entry in enumerate(entries, 1):
        with collecting(problems):
            tasks.append(_task(_json_object("tasks", entry) if isinstance(entry, str) else entry, number))
    names = Counter(task.name for task in tasks)
    problems += [
        f"{count} tasks are named {name}. Give each its own name." for name, count in names.items() if count > 1
    ]
    if problems:
        raise UsageError(*problems)
    return tasks


def _task(entry: Any, number: int) -> Task:
    if not isinstance(entry, Mapping):
        raise UsageError(f"Task {number} is not a mapping of settings. Write it as {{name: maths, data: maths.jsonl}}.")
    given = {setting_name(key): value for key, value in entry.items()}
    name = given.pop("name", None)
    if not isinstance(name, str) or not TASK_NAME.fullmatch(name):
        has = "has no name" if name is None else f"has the name {_shown(name)}"
        raise UsageError(f"Task {number} {has}. Give it a `name` of up to 64 letters, digits and _ . + -")
    problems = []
    settings = {}
    try:
        weight = _WEIGHT.validate_python(given.pop("weight", 1))
    except ValidationError:
        problems.append("its weight is a share of the prompts. Give a number of 0 or more.")
    for key, value in given.items():
        if key not in TASK_SETTINGS and key in Config.model_fields:
            problems.append(f"{key} is a setting of the whole run. Move it to the recipe's top level.")
        elif key not in TASK_SETTINGS:
            problems.append(f"there is no setting {key}.{suggest(key, [*TASK_SETTINGS, 'weight'])}")
        elif value is not None or key == "retire_above":  # whose null turns it off
            with collecting(problems):
                settings[key] = _validated(key, value, "rl")
    with naming_task(name):
        if problems:
            raise UsageError(*problems)
    return Task(name, weight, settings)


def _missing_in_tasks(config: Config, required: tuple[str, ...]) -> list[str]:
    """Returns a problem for each task that lacks its data or its reward. One of weight 0 is only evaluated."""
    tasks = config.by_task
    has_length = config.steps or any(task.data for task in tasks.values())
    problems = []
    for name, task in tasks.items():
        lacks_data = not task.data and config.task_weights[name] and not (task.makes_own_prompts and has_length)
        if "data" in required and lacks_data:
            otherwise = ", or --steps for the run's length" if task.makes_own_prompts else ""
            problems += in_task(name, [f"it needs data{otherwise}."])
        if "reward" in required and not (task.reward or task.makes_own_prompts or task.teacher_role):
            problems += in_task(name, ["it needs a reward, its own or the top level's."])
    if "eval_data" in required and not config.has_eval_data:
        problems.append("No task has eval_data. Give it to those that are to be evaluated.")
    return problems


def _json_object(name: str, text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError:
        raise UsageError(f"{flag(name)} takes a JSON object, such as '{{\"key\": 1}}', not {_shown(text)}.") from None
    except ValueError:
        raise UsageError(f"{flag(name)} {TOO_MANY_DIGITS}") from None
    except RecursionError:
        raise UsageError(f"{flag(name)} {too_deep(MAX_SETTING_DEPTH)}") from None


def _shown(value: Any) -> str:
    """A value as a message echoes it."""
    text = repr(value)
    return text if len(text) <= MAX_SHOWN_CHARACTERS else text[:MAX_SHOWN_CHARACTERS] + "..."


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _with_defaults(values: dict[str, Any]) -> Config:
    """Returns the config with the defaults that follow from other settings. They do not count as set."""
    config = Config(**DEFAULTS[values.get("method", "rl")] | PRESETS[values.get("algo", "grpo")] | values)
    is_open = config.layout == "auto"  # its sizes then start as the smallest that suit the given ones
    least_pp = max(min(2, config.virtual_stages), len(config.stage_layers) // config.virtual_stages)
    filled = config.replace(
        pp=least_pp if is_open and "pp" not in values else config.pp,
        critic_model=config.critic_model or (config.model if config.has_critic else ""),
        rollout_tp=config.rollout_tp or (1 if is_open else config.tp),
        lora_alpha=config.lora_alpha or 2.0 * config.lora_rank,
        reward_weights=config.reward_weights or [1.0] * len(config.reward),
        samples_per_prompt=values.get("samples_per_prompt", 1 if config.has_critic else 8),
        max_logprob_gap=values.get("max_logprob_gap", FP8_LOGPROB_GAP if config.uses_fp8 else config.max_logprob_gap),
    )
    given = config.model_fields_set if config.rollout_tp else config.model_fields_set - {"rollout_tp"}
    return Config.model_construct(given, **dict(filled))
