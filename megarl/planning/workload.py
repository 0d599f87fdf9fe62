"""The lengths of a step's samples, expected or as they came."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from statistics import NormalDist

import numpy as np

from megarl.config.fields import flag
from megarl.config.root_config import Config
from megarl.config.tasks import UNNAMED, in_task
from megarl.errors import UsageError
from megarl.planning.offline_sizes import sides

QUANTILES = 128
SPREAD = 0.8  # the standard deviation of the logarithm of a response's length


@cache
def log_normal_lengths(mean: float, limit: float) -> np.ndarray:
    """Returns the quantiles of lengths that have this mean once they are cut at the limit."""
    shape = np.exp([SPREAD * NormalDist().inv_cdf((at + 0.5) / QUANTILES) for at in range(QUANTILES)])
    scales = np.geomspace(0.1, 10 * limit, 2000)
    scale = np.interp(mean, np.clip(scales[:, None] * shape, 1, limit).mean(1), scales)
    return np.clip(scale * shape, 1, limit)


def check_means(config: Config) -> None:
    """Raises unless the expected lengths are possible. A task whose limit is below an inherited mean gets its limit."""
    means = {"mean_prompt_tokens": config.mean_prompt_tokens, "mean_new_tokens": config.mean_new_tokens}
    if config.is_offline:
        total = sum(mean or 1 for mean in means.values())
        if any(0 < mean < 1 for mean in means.values()) or total > max(2, config.max_tokens):
            raise UsageError(
                "--mean-prompt-tokens and --mean-new-tokens must each be 1 or more, and together at most --max-tokens, "
                f"which is {config.max_tokens}."
            )
        return
    problems = _mean_problems(config, means)
    tasks = config.by_task
    for task in config.tasks:
        own = {name: task.settings.get(name, 0) for name in means}
        problems += in_task(task.name, _mean_problems(tasks[task.name], own))
    if problems:
        raise UsageError(*problems)


def _mean_problems(config: Config, means: dict[str, float]) -> list[str]:
    return [
        f"{flag(name)} must be from 1 to {flag(name.replace('mean', 'max'))}, which is {limit}."
        for (name, mean), limit in zip(means.items(), (config.longest_prompt, config.longest_response), strict=True)
        if mean and not 1 <= mean <= limit
    ]


def task_shares(config: Config) -> dict[str, float]:
    """Returns each task's share of the prompts. Tasks that are all only evaluated count equally."""
    weights = config.task_weights if any(config.task_weights.values()) else dict.fromkeys(config.task_weights, 1.0)
    return {name: weight / sum(weights.values()) for name, weight in weights.items()}


@dataclass(frozen=True)
class Workload:
    prompts: int
    prompt_lengths: float | np.ndarray  # their mean, or that of the prompts of the responses at each quantile
    lengths: np.ndarray  # of a response, at quantiles, rising
    samples: int
    trained_share: float = 1.0  # of the tokens. Tied groups skip the passes
    teacher_prompt_ratio: float = 1.0  # the mean length of the teacher's prompts, over that of the policy's
    reward_shares: Mapping[int | None, float] = field(default_factory=dict)  # of the tokens, by a role's reward_index

    @classmethod
    def expected(cls, config: Config, only: str | None = None) -> "Workload":
        """Returns log-normal lengths, cut at the limit, for the mix of tasks or for `only` one of them."""
        if config.is_offline:
            return cls._of_examples(config)
        tasks = config.by_task
        shares = task_shares(config) if only is None else {only: 1.0}
        own = {name: cls._of_task(tasks[name]) for name in shares}
        if not config.tasks:
            return own[UNNAMED]
        prompts, lengths = _mixed([(shares[name], work) for name, work in own.items()])
        tokens = {name: shares[name] * work.tokens for name, work in own.items()}
        rewards = [reward for task in tasks.values() for reward in task.reward]  # as roles are numbered
        scored: dict[int | None, float] = {
            index: sum(tokens[name] for name in own if reward in tasks[name].reward) / sum(tokens.values())
            for index, reward in enumerate(rewards)
            if isinstance(reward, str)
        }
        hinted = sum(shares[name] * work.teacher_prompt_ratio * work.prompt_tokens for name, work in own.items())
        ratio = hinted / prompts.mean()
        return cls(config.prompts_per_step, prompts, lengths, config.samples_per_step, 1.0, ratio, scored)

    @classmethod
    def _of_task(cls, task: Config) -> "Workload":
        """Each mean defaults to half of its limit."""
        lengths = log_normal_lengths(task.mean_new_tokens or task.max_new_tokens / 2, task.max_new_tokens)
        prompt_tokens = min(task.mean_prompt_tokens or task.max_prompt_tokens / 2, task.max_prompt_tokens)
        ratio = task.teacher_prompt_limit / task.max_prompt_tokens
        return cls(task.prompts_per_step, prompt_tokens, lengths, task.samples_per_step, teacher_prompt_ratio=ratio)

    @classmethod
    def _of_examples(cls, config: Config) -> "Workload":
        """Each mean defaults to a quarter of --max-tokens, or to what the other leaves."""
        limit = config.max_tokens
        prompt_tokens = config.mean_prompt_tokens or min(limit / 4, limit - config.mean_new_tokens)
        room = max(1.0, limit - prompt_tokens)
        lengths = log_normal_lengths(config.mean_new_tokens or min(limit / 4, room), room)
        return cls(config.batch_size, prompt_tokens, lengths, sides(config) * config.batch_size)

    @classmethod
    def seen(cls, prompts: list[int], lengths: list[int], trained_tokens: float) -> "Workload":
        """`prompts` has one length for each group."""
        quantiles = np.quantile(lengths, (np.arange(QUANTILES) + 0.5) / QUANTILES, method="inverted_cdf").clip(1)
        share = trained_tokens / max(1, sum(prompts) + sum(lengths) - len(lengths))
        return cls(len(prompts), float(np.mean(prompts)), quantiles.astype(float), len(lengths), min(1.0, share))

    def for_teacher_prompts(self) -> "Workload":
        return replace(self, prompt_lengths=self.teacher_prompt_ratio * self.prompt_lengths)

    @cached_property
    def prompt_tokens(self) -> float:
        return float(np.mean(self.prompt_lengths))

    @cached_property
    def new_tokens(self) -> float:
        return float(self.lengths.mean())

    @cached_property
    def prompt_context(self) -> float:
        """The tokens before a prompt's token, on average."""
        return float(np.mean(np.square(self.prompt_lengths))) / 2 / self.prompt_tokens

    @cached_property
    def response_context(self) -> float:
        """The tokens before a response's token, on average."""
        return float((self.lengths * (self.prompt_lengths + self.lengths / 2)).mean()) / self.new_tokens

    @cached_property
    def unfinished_prompts(self) -> np.ndarray:
        """For each quantile, the mean prompt of the responses that are at least so long."""
        backwards = np.broadcast_to(self.prompt_lengths, self.lengths.shape)[::-1]
        return (backwards.cumsum() / np.arange(1, len(backwards) + 1))[::-1]

    @property
    def tokens(self) -> float:
        """In one pass over the step: each prompt once, and no response's last token."""
        return self.prompts * self.prompt_tokens + self.samples * (self.new_tokens - 1)

    def pairs(self, window: int | None) -> float:
        """Of a query and a key, in that pass."""

        def upto(length: np.ndarray | float) -> np.ndarray:
            near = np.minimum(length, window or np.inf)
            return near**2 / 2 + (length - near) * near

        prompt = upto(self.prompt_lengths)
        return float(
            (self.prompts * prompt + self.samples * (upto(self.prompt_lengths + self.lengths) - prompt)).mean()
        )


def _mixed(parts: list[tuple[float, Workload]]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the mean prompt and the mean response in each quantile of a mix, whose shares add up to 1."""
    lengths = np.concatenate([work.lengths for _, work in parts])
    prompts = np.repeat([work.prompt_tokens for _, work in parts], QUANTILES)
    shares = np.repeat([share / QUANTILES for share, _ in parts], QUANTILES)
    order = [at for at in lengths.argsort(kind="stable") if shares[at]]

    def by_quantile(values: np.ndarray) -> np.ndarray:
        reached = np.append(0, shares[order].cumsum())
        sums = np.append(0, (shares * values)[order].cumsum())
        return np.diff(np.interp(np.linspace(0, 1, QUANTILES + 1), reached, sums)) * QUANTILES

    return by_quantile(prompts), by_quantile(lengths)
