"""The lengths of a step's samples, expected or as they came."""

from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np

from megarl.config.root_config import Config

QUANTILES = 128
SPREAD = 0.8  # the standard deviation of the logarithm of a response's length


def log_normal_lengths(mean: float, limit: float) -> np.ndarray:
    """Returns the quantiles of lengths that have this mean once they are cut at the limit."""
    shape = np.exp([SPREAD * NormalDist().inv_cdf((at + 0.5) / QUANTILES) for at in range(QUANTILES)])
    scales = np.geomspace(0.1, 10 * limit, 2000)
    scale = np.interp(mean, np.clip(scales[:, None] * shape, 1, limit).mean(1), scales)
    return np.clip(scale * shape, 1, limit)


@dataclass(frozen=True)
class Workload:
    prompts: int
    prompt_tokens: float  # the mean
    lengths: np.ndarray  # of a response, at evenly spaced quantiles, rising
    samples: int
    trained_share: float = 1.0  # of the tokens. Tied groups skip the passes
    teacher_prompt_ratio: float = 1.0  # the mean length of the teacher's prompts, over that of the policy's

    @classmethod
    def expected(cls, config: Config, prompt_tokens: float = 0, new_tokens: float = 0) -> "Workload":
        """Log-normal lengths, cut at the limit. Both means default to half of their limits."""
        lengths = log_normal_lengths(new_tokens or config.max_new_tokens / 2, config.max_new_tokens)
        prompt_tokens = prompt_tokens or config.max_prompt_tokens / 2
        ratio = config.teacher_prompt_limit / config.max_prompt_tokens
        return cls(config.prompts_per_step, prompt_tokens, lengths, config.samples_per_step, teacher_prompt_ratio=ratio)

    @classmethod
    def seen(cls, prompts: list[int], lengths: list[int], trained_tokens: float) -> "Workload":
        """`prompts` has one length for each group."""
        quantiles = np.quantile(lengths, (np.arange(QUANTILES) + 0.5) / QUANTILES, method="inverted_cdf").clip(1)
        share = trained_tokens / max(1, sum(prompts) + sum(lengths) - len(lengths))
        return cls(len(prompts), float(np.mean(prompts)), quantiles.astype(float), len(lengths), min(1.0, share))

    def for_teacher_prompts(self) -> "Workload":
        return replace(self, prompt_tokens=self.teacher_prompt_ratio * self.prompt_tokens)

    @property
    def new_tokens(self) -> float:
        return float(self.lengths.mean())

    @property
    def tokens(self) -> float:
        """In one pass over the step: each prompt once, and no response's last token."""
        return self.prompts * self.prompt_tokens + self.samples * (self.new_tokens - 1)

    def pairs(self, window: int | None) -> float:
        """Of a query and a key, in that pass."""

        def upto(length: np.ndarray | float) -> np.ndarray:
            near = np.minimum(length, window or np.inf)
            return near**2 / 2 + (length - near) * near

        prompt = upto(self.prompt_tokens)
        return float(self.prompts * prompt + self.samples * (upto(self.prompt_tokens + self.lengths) - prompt).mean())
