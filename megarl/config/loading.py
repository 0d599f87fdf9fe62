"""From what the user wrote to a `Config`, with every problem found on the way."""

import json
import os
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import ValidationError

from megarl.config.credentials import placeholder_problems
from megarl.config.data import data_sources
from megarl.config.fields import flag
from megarl.config.input_size_limits import MAX_SETTING_DEPTH, TOO_MANY_DIGITS, limit_violation, too_deep
from megarl.config.methods import COMMAND_OF, DEFAULTS, METHODS, methods_taking
from megarl.config.presets import PRESETS
from megarl.config.root_config import Config
from megarl.config.yaml_recipe import read_recipe, setting_name
from megarl.errors import UsageError, collecting, suggest

MAX_SHOWN_CHARACTERS = 200
MAX_SAMPLES_PER_STEP = 1 << 22
IMPLIED = {
    "algo": (*{name for preset in PRESETS.values() for name in preset}, "samples_per_prompt", "critic_model"),
    "model": ("critic_model",),
    "tp": ("rollout_tp",),
    "lora_rank": ("lora_alpha",),
    "reward": ("reward_weights",),
    "max_staleness": ("tis_cap",),
    "dtype": ("tis_cap",),
    "loss": ("tis_cap",),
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
    problems += [f"{flag(name)} is required." for name in required if _is_blank(given.get(name))]
    if not trains:  # its samples are not compared, whatever the recipe's were
        values["samples_per_prompt"] = max(2, values.get("samples_per_prompt", 8))
    config = _with_defaults(values)
    return config, problems + placeholder_problems(values) + _contradictions(config)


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
    """A run's config.yaml spells out what other settings imply. When a flag changes one of those, the rest follow."""
    if not any(recipe.keys() >= set(names) for names in (IMPLIED["algo"], ("batch_size", "save_batches", "deadline"))):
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
    config = Config(**DEFAULTS[values.get("method", "rl")] | PRESETS[values.get("algo", "grpo")] | values)
    return config.replace(
        critic_model=config.critic_model or (config.model if config.has_critic else ""),
        rollout_tp=config.rollout_tp or config.tp,
        lora_alpha=config.lora_alpha or 2.0 * config.lora_rank,
        reward_weights=config.reward_weights or [1.0] * len(config.reward),
        samples_per_prompt=values.get("samples_per_prompt", 1 if config.has_critic else 8),
    )


def _contradictions(config: Config) -> list[str]:
    rewards = len(config.reward)
    grouped = config.advantage in ("group_norm", "group_mean", "leave_one_out")
    rules = [
        (config.steps and config.epochs, "Give --steps or --epochs, not both. 0 unsets one that a recipe gives."),
        (
            rewards and len(config.reward_weights) != rewards,
            f"--reward-weights has {len(config.reward_weights)} values for {rewards} rewards. Give one for each.",
        ),
        (
            config.data and config.data_weights and len(config.data_weights) != len(config.data),
            f"--data-weights has {len(config.data_weights)} values for {len(config.data)} of --data. "
            "Give one for each. A pattern in quotes counts as one.",
        ),
        (config.data_weights and not any(config.data_weights), "--data-weights are all 0. Make one larger."),
        (
            len(config.reward_form) not in (0, 1, rewards),
            f"--reward-form has {len(config.reward_form)} values for {rewards} rewards. Give one, or one for each.",
        ),
        (
            config.samples_per_prompt == 1 and (grouped or config.resample_rounds) and not config.only_distils,
            f"--algo {config.algo} compares responses to one prompt, so --samples-per-prompt must be at least 2. "
            "ppo and reinforce_pp can learn from 1.",
        ),
        (
            config.updates_per_step > config.samples_per_step,
            f"--updates-per-step {config.updates_per_step} exceeds a step's {config.samples_per_step} samples. "
            "Lower it, or use --passes-per-step to go over them again.",
        ),
        (
            config.samples_per_step > MAX_SAMPLES_PER_STEP,
            f"A step may have up to {MAX_SAMPLES_PER_STEP:,} samples. Lower --prompts-per-step.",
        ),
        (
            config.has_agent and (config.tools or config.environment),
            "An --agent runs its own tools and environment. Give it alone, or leave it out.",
        ),
        (config.agent and config.agent_command, "Give --agent or --agent-command, not both."),
        (config.max_turns > 1 and not config.has_episodes, "--max-turns needs --tools, --environment or --agent."),
        (
            config.chat_template == "none" and (config.tools or config.has_agent),
            "--tools and --agent need a chat template. Leave out --chat-template none, or use an --environment.",
        ),
        (config.kl_target and not config.kl_coef, "--kl-target adapts --kl-coef, so give that a starting value."),
        (
            config.reference_model and not config.kl_coef and not config.is_offline,
            "--reference-model needs --kl-coef, which is 0.",
        ),
        (
            config.batch_size > MAX_SAMPLES_PER_STEP,
            f"A step may have up to {MAX_SAMPLES_PER_STEP:,} examples. Lower --batch-size.",
        ),
        (
            config.teacher_coef != 1 and not config.teacher_role,
            "--teacher-coef needs --teacher-model or --teacher-prompt-column.",
        ),
        (
            config.max_teacher_prompt_tokens and not config.teacher_prompt_column,
            "--max-teacher-prompt-tokens needs --teacher-prompt-column.",
        ),
        (
            config.teacher_prompt_column and config.has_agent,
            "--teacher-prompt-column stands in for a row's prompt, and an --agent writes its own prompts. "
            "Use --tools or an --environment, or a --teacher-model that reads the agent's prompts.",
        ),
        (
            config.only_distils and (config.has_critic or config.resample_rounds),
            f"--algo {config.algo} needs a --reward for its critic or its dynamic sampling. Give one, or use grpo.",
        ),
        ("eval/" in config.keep_best and not config.eval_data, f"--keep-best {config.keep_best} needs --eval-data."),
        (config.eval_every and not config.eval_data, "--eval-every needs --eval-data."),
        (config.lora_targets and not config.lora_rank, "--lora-targets needs --lora-rank."),
        (config.virtual_stages > 1 and config.pp == 1, "--virtual-stages needs --pp of 2 or more."),
        (config.critic_warmup and not config.has_critic, "--critic-warmup needs a critic: use --algo ppo."),
        (config.critic_model and not config.has_critic, "--critic-model needs a critic: use --algo ppo."),
    ]
    for name in ("max_num_seqs", "max_num_batched_tokens"):  # the memory plan reads these
        limit = config.engine_options.get(name, 1)
        rules.append((type(limit) is not int or limit < 1, f"--engine-options: {name} must be a whole number above 0."))
    return [message for broken, message in rules if broken]
