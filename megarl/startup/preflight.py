"""Everything that can be checked before a model loads, reported in one message."""

import math
import shlex
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megarl.algorithms.user_functions import UserFunction
from megarl.checkpoint.run_folder import RunFolder
from megarl.config.fields import flag
from megarl.config.process_grid import ranks_needed
from megarl.config.root_config import Config
from megarl.config.tasks import naming_task
from megarl.data.chat_template import IGNORES_TOOLS, Template
from megarl.data.end_of_turn import stopping_tokens
from megarl.data.multi_turn_tokenizer import MultiTurnTokenizer
from megarl.errors import UsageError, collecting
from megarl.roles import POLICY
from megarl.rollout.vllm_options import dtype_problems, expert_kernel_problems, fp8_problems, option_problems
from megarl.runtime import device, extensions
from megarl.runtime.ranks import RankGroup
from megarl.startup.model_specs import Models, check_tokenizers, find_models, open_image_processor, within_context
from megarl.startup.reward_kwargs_checks import reward_kwargs_problems
from megarl.startup.task_checks import TaskInputs, check_task
from megarl.startup.user_functions import load_functions
from megarl.weights.image_encoding import ImageProcessor
from megarl.weights.model_files import ModelFiles


@dataclass
class Inputs:
    models: Models
    tasks: dict[str, TaskInputs]
    end_tokens: list[int]  # each ends a response, in training and in the export
    image_processor: ImageProcessor | None = None  # in a job with images
    functions: dict[str, UserFunction] = field(default_factory=dict)
    has_tis_cap: bool = False  # whether the user gave one
    score_config: dict[str, Any] = field(default_factory=dict)  # for the config of a reward model that trains

    @property
    def template(self) -> Template:
        """The first task's. All have the same tokenizer and chat template."""
        return next(iter(self.tasks.values())).template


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
    if config.rollout_dp > 1:
        layout += f" --rollout-dp {config.rollout_dp}"
    problem = f"{layout} needs a multiple of {needed} processes, and this job has {ranks}."
    if not command:
        return [problem]
    per_node = math.gcd(needed, max(ranks_per_node, 8)) if needed > 8 and device.is_gpu() else needed
    nodes = (
        f"--nnodes {needed // per_node} --rdzv-backend c10d --rdzv-endpoint FIRST_NODE " if per_node < needed else ""
    )
    return [f"{problem} Run: torchrun {nodes}--nproc-per-node {per_node} {command}"]


def check(config: Config, problems: list[str], ranks: RankGroup, trains: bool = True) -> Inputs:
    """Collective. Returns the checked inputs, or raises with every problem.

    `problems` are those found in the settings themselves.
    """
    main = sys.modules["__main__"]
    script = ["-m", "megarl"] if getattr(main.__spec__, "name", "") == "megarl.__main__" else sys.argv[:1]
    problems += world_problems(config, ranks.size, ranks.local_size, shlex.join([*script, *sys.argv[1:]]))
    problems += option_problems(config, device.is_gpu()) + fp8_problems(config, config.dtype, device.capability())
    with collecting(problems):
        for module in extensions.NAMES:
            extensions.active(module)
    with collecting(problems):
        if config.out:
            _check_out(config, ranks)
    models = Models()
    templates = {}
    with collecting(problems):
        if config.model:
            models = find_models(config, with_images=False)
            for name, settings in config.by_task.items():
                with naming_task(name):
                    templates[name] = Template(settings, models.files[POLICY].chat_tokenizer)
            check_tokenizers(config, models)
            if not config.is_offline:
                problems += dtype_problems(config.dtype, models.architectures[POLICY], device.capability())
                problems += expert_kernel_problems(config, models.architectures[POLICY])

    config = within_context(config, models.architectures.values())
    functions = {}
    with collecting(problems):
        functions = load_functions(config)
    problems += reward_kwargs_problems(config)
    tasks = {}
    for name in config.by_task:
        with collecting(problems), naming_task(name):
            tasks[name] = check_task(config, name, models, templates.get(name), ranks, trains)
    ranks.raise_problems(problems)
    all_stats = [stats for task in tasks.values() for _, stats in task.data.values()]
    image_processor = open_image_processor(config, models, all_stats)
    inputs = Inputs(models, tasks, _end_tokens(config, models.files[POLICY], tasks), image_processor, functions)
    inputs.has_tis_cap = "tis_cap" in config.model_fields_set
    for name, task in tasks.items():
        task.template.image_processor = image_processor
        if any(task.template.tools.values()):
            with naming_task(name):
                if not task.template.shows_tools:
                    raise UsageError(f"The model is to call tools, but {IGNORES_TOOLS}")
                _ = MultiTurnTokenizer(task.template, inputs.end_tokens).call_format
    return inputs


def _end_tokens(config: Config, policy: ModelFiles, tasks: dict[str, TaskInputs]) -> list[int]:
    """Returns the end tokens: those that the model declares, the chat template's, and the user's."""
    tokens = {*policy.end_tokens, *config.sampling_options.get("stop_token_ids", ())}
    for name, task in config.by_task.items():
        next_roles = ("user", "tool") if task.has_episodes else ("user",)  # some end a turn by opening the next
        closing = stopping_tokens(tasks[name].template, next_roles)
        tokens.update(token for token in closing if token < policy.architecture.vocab)
    return sorted(tokens)


def _check_out(config: Config, ranks: RankGroup) -> None:
    out = Path(config.out).expanduser()
    if ranks.rank == 0:
        RunFolder(out).check()
    for name in ("model", "reference_model", "teacher_model", "resume_from"):
        if (given := getattr(config, name)) and Path(given).expanduser().resolve().is_relative_to(out.resolve()):
            raise UsageError(f"{flag(name)} is inside --out {out}, which this run would overwrite. Choose a new --out.")
