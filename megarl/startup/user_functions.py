"""Load the user's own advantage and loss, and try each on made-up tensors before any model loads."""

import torch

from megarl.algorithms.user_functions import OFFERED, UserFunction
from megarl.config.root_config import Config
from megarl.errors import RunError, UsageError, first_line
from megarl.rewards.validation import reward_names
from megarl.workers import user_code

TRIED_TOKENS = 5


def load_functions(config: Config) -> dict[str, UserFunction]:
    """Returns the user's functions by kind.

    Unlike rewards, these run in every rank's own process, since a loss needs its gradient.
    """
    found = {kind: _loaded(config, kind) for kind in OFFERED if config.is_users(kind)}
    try:
        if advantage := found.get("advantage"):
            groups = torch.arange(config.samples_per_step) // config.samples_per_prompt
            mask = torch.ones(len(groups), TRIED_TOKENS)
            tensors = {"rewards": torch.linspace(0, 1, len(groups)), "groups": groups, "engine_logprobs": -mask}
            names = list(config.by_task)
            tasks = [names[group % len(names)] for group in groups.tolist()]
            scores = dict.fromkeys(advantage.score_names, tensors["rewards"])
            advantage({**tensors, "mask": mask, "tasks": tasks, "scores": scores}, groups.shape, mask.shape)
        if loss := found.get("loss"):
            _try_loss(config, loss)
    except RunError as error:
        raise UsageError(str(error)) from None
    return found


def _loaded(config: Config, kind: str) -> UserFunction:
    target = getattr(config, kind)
    if isinstance(target, str):
        user_code.check_file(target, f"--{kind}")
        try:
            target = user_code.load_object(target, f"--{kind}")
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(f"--{kind} {target} could not load: {first_line(error)}") from None
    names = (name for task in config.by_task.values() for name in (*reward_names(task), task.episode_kind) if name)
    return UserFunction(kind, config.plain()[kind], target, list(dict.fromkeys(names)))


def _try_loss(config: Config, loss: UserFunction) -> None:
    mask = torch.ones(TRIED_TOKENS)
    tensors = {name: -mask if "logprobs" in name else mask for name in OFFERED["loss"]}
    tensors["logprobs"] = (-mask).requires_grad_()
    for name, flag, given in (
        ("reference", "--kl-coef", config.kl_coef),
        ("teacher", "--teacher-model or --teacher-prompt-column", config.teacher_role),
    ):
        if not given and f"{name}_logprobs" in loss.required:
            raise UsageError(f"{loss.name} requires {name}_logprobs, which exist only with {flag}.")
        if not given:
            del tensors[f"{name}_logprobs"]
    loss(tensors, mask.shape)
