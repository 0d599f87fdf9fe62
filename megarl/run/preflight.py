"""Everything that can be checked before a model loads, reported in one message."""

import math
import shlex
import sys
from dataclasses import dataclass, field
from pathlib import Path

from megarl.checkpoint.folder import RunFolder
from megarl.config.data import GivenRows
from megarl.config.grid import ranks_needed
from megarl.config.settings import Config
from megarl.data.dialogue import Dialogue
from megarl.data.prompts import DataSet
from megarl.data.survey import Survey
from megarl.data.template import IGNORES_TOOLS, Schema, Template
from megarl.data.turns import end_of_turn
from megarl.environments import host
from megarl.errors import UsageError, collecting
from megarl.families.architecture import Architecture
from megarl.families.splitting import layout_problems
from megarl.rewards import checks as reward_checks
from megarl.rewards.items import Description
from megarl.rewards.kinds import is_model
from megarl.rewards.models import RewardModel
from megarl.roles import CRITIC, POLICY, REFERENCE, Role, reward_role
from megarl.rollout.options import option_problems
from megarl.runtime import device, extensions, world
from megarl.weights.model_files import ModelFiles


@dataclass
class Models:
    """Those with a role run on Megatron. `rewards` has every reward model, by its place in --reward."""

    files: dict[Role, ModelFiles] = field(default_factory=dict)
    architectures: dict[Role, Architecture] = field(default_factory=dict)
    rewards: dict[int, RewardModel] = field(default_factory=dict)


@dataclass
class Inputs:
    models: Models
    template: Template
    data: dict[str, tuple[DataSet, Survey]]  # by flag
    rewards: list[Description]
    end_tokens: list[int]  # each ends a response, in training and in the export


def world_problems(config: Config, ranks: int, ranks_per_node: int, command: str = "") -> list[str]:
    needed = ranks_needed(config)
    if ranks % needed == 0:
        return []
    layout = f"--tp {config.tp} --pp {config.pp}"
    if config.cp > 1:
        layout += f" --cp {config.cp}"
    if config.ep > 1:
        layout += f" --ep {config.ep}"
    if config.rollout_tp != config.tp:
        layout += f" --rollout-tp {config.rollout_tp}"
    problem = f"{layout} needs a multiple of {needed} processes, and this job has {ranks}."
    if not command:
        return [problem]
    per_node = math.gcd(needed, max(ranks_per_node, 8)) if needed > 8 and device.is_gpu() else needed
    nodes = (
        f"--nnodes {needed // per_node} --rdzv-backend c10d --rdzv-endpoint FIRST_NODE " if per_node < needed else ""
    )
    return [f"{problem} Run: torchrun {nodes}--nproc-per-node {per_node} {command}"]


def find_models(config: Config) -> Models:
    """Reads configs only."""
    models, problems = Models(), []

    def add(role: Role, files: ModelFiles) -> None:
        arch = files.architecture.with_value_head() if role.gives_values else files.architecture
        problems.extend(layout_problems(arch, config, files.name, policy=role == POLICY))
        if config.max_tokens > arch.context and role.trains:
            problems.append(
                f"--max-prompt-tokens {config.max_prompt_tokens} and --max-new-tokens {config.max_new_tokens} add up "
                f"to more than {files.name}'s context of {arch.context}. Lower them."
            )
        models.files[role] = files
        models.architectures[role] = arch.with_lora(config) if role.trains else arch

    with collecting(problems):
        policy = ModelFiles.find(config.model)
        add(POLICY, policy)
        if policy.is_classifier:
            problems.append(f"--model {config.model} is a classifier. The policy must be a language model.")
        if config.moe_balance_coef and not policy.architecture.experts:
            problems.append(f"--moe-balance-coef needs an MoE model, and {config.model} has no experts.")
        if config.has_critic:
            add(CRITIC, ModelFiles.find(config.critic_model, "--critic-model", CRITIC))
            if models.architectures[CRITIC].vocab < policy.architecture.vocab and not problems:
                problems.append("--critic-model has a smaller vocabulary than --model, whose tokens it must read.")
        if config.kl_coef and not config.lora_rank:
            models.files[REFERENCE], models.architectures[REFERENCE] = policy, policy.architecture
    with collecting(problems):
        specs = enumerate(reward_checks.specs_of(config, config.swift_arguments))
        models.rewards = {index: RewardModel.find(spec) for index, spec in specs if is_model(spec)}
        for index, model in models.rewards.items():
            if model.sharded:
                add(reward_role(index), model.files)
    if problems:
        raise UsageError(*dict.fromkeys(problems))
    return models


def check(config: Config, problems: list[str]) -> Inputs:
    """Collective. `problems` are those found in the settings themselves."""
    main = sys.modules["__main__"]
    script = ["-m", "megarl"] if getattr(main.__spec__, "name", "") == "megarl.__main__" else sys.argv[:1]
    problems += world_problems(config, world.size(), world.local_size(), shlex.join([*script, *sys.argv[1:]]))
    problems += option_problems(config, device.is_gpu())
    with collecting(problems):
        for module in extensions.NAMES:
            extensions.active(module)
    with collecting(problems):
        if config.out:
            _check_out(config)
    models = Models()
    with collecting(problems):
        if config.model:
            models = find_models(config)
            template = Template(config, models.files[POLICY].tokenizer)
            _check_tokenizers(config, models)

    descriptions, data = [], {}
    problems += reward_checks.kwargs_problems(config)
    with collecting(problems):
        specs = reward_checks.specs_of(config, config.swift_arguments)
        descriptions = world.on_first(lambda: reward_checks.describe(specs))
        for index, model in models.rewards.items():
            descriptions[index] = model.describe(specs[index].name)
    tools: dict[str | None, list[Schema]] = {None: []}
    with collecting(problems):
        if config.has_episodes:
            tools = world.on_first(lambda: host.describe(config))
    # An environment or an agent may make every prompt itself.
    blank: list[str | GivenRows] = [GivenRows([{"prompt": ""}] * config.prompts_per_step)]
    for setting, names, split in (
        ("--data", config.data or (blank if config.makes_own_prompts else []), config.data_split),
        ("--eval-data", config.eval_data, config.eval_split),
    ):
        with collecting(problems):
            if names:
                dataset = DataSet(names, split, setting, config)
                data[setting] = dataset, world.on_first(dataset.survey)
                problems += reward_checks.missing_columns(descriptions, data[setting][1], setting)
    world.agree(problems)
    template.tools = tools
    inputs = Inputs(models, template, data, descriptions, _end_tokens(config, models.files[POLICY], template))
    if any(tools.values()):
        if not template.shows_tools:
            raise UsageError(f"The model is to call tools, but {IGNORES_TOOLS}")
        _ = Dialogue(template, inputs.end_tokens).call_format
    return inputs


def _end_tokens(config: Config, policy: ModelFiles, template: Template) -> list[int]:
    """Those that the model declares, the one with which the chat template closes a reply, and the user's."""
    tokens = {*policy.end_tokens, *config.sampling_options.get("stop_token_ids", ())}
    for next_role in ("user", "tool") if config.has_episodes else ("user",):  # GLM ends a turn by opening the next
        if (closing := end_of_turn(template, next_role)) is not None and closing < policy.architecture.vocab:
            tokens.add(closing)
    return sorted(tokens)


def _check_out(config: Config) -> None:
    out = Path(config.out).expanduser()
    if world.rank() == 0:
        RunFolder(out).check()
    if config.model and Path(config.model).expanduser().resolve().is_relative_to(out.resolve()):
        raise UsageError(f"--model is inside --out {out}, which this run would overwrite. Choose a new --out.")


def _check_tokenizers(config: Config, models: Models) -> None:
    for model in models.rewards.values():
        _ = model.files.tokenizer
    if config.has_critic and config.critic_model != config.model:
        policy, critic = (models.files[role].tokenizer for role in (POLICY, CRITIC))
        known, special = critic.get_vocab(), policy.get_added_vocab()
        if any(known.get(token) != number for token, number in policy.get_vocab().items() if token not in special):
            raise UsageError("--critic-model has another tokenizer than --model, whose token ids it must read.")
