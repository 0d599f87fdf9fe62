"""What travels between data, rollout, rewards and training."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass(frozen=True)
class Prompt:
    row: int  # its place in the data set; equal texts in different rows are different prompts
    ids: list[int]
    content: str | list[dict[str, Any]] = ""  # text or chat messages, before the template
    answer: Any = None
    source: str = ""
    columns: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Response:
    """Host tensors, each [tokens]."""

    ids: torch.Tensor
    logprobs: torch.Tensor  # the engine's, at the sampling temperature
    loss_mask: torch.Tensor  # 1 where the policy chose the token


@dataclass(eq=False)
class Sample:
    """Every rank knows every sample of a step; only those that work on one hold its `response`."""

    group: int
    prompt: Prompt
    holder: int  # the rank that scores the response and passes it on; -1 if every rank has it already
    length: int = 0
    stopped: bool = False  # by an end token, as opposed to the length limit
    response: Response | None = None
    reward: float = math.nan  # NaN: no reward could be given
    scores: dict[str, float] = field(default_factory=dict)
    advantage: float = 0.0
    token_advantages: torch.Tensor | None = None  # [tokens], where advantages differ along the response

    @property
    def tokens(self) -> Response:
        assert self.response is not None, "this rank does not hold the sample"
        return self.response

    @property
    def scored(self) -> bool:
        return not math.isnan(self.reward)


def groups_of(samples: list[Sample]) -> list[list[Sample]]:
    groups: dict[int, list[Sample]] = {}
    for sample in samples:
        groups.setdefault(sample.group, []).append(sample)
    return list(groups.values())


def has_signal(group: list[Sample]) -> bool:
    return len({sample.reward for sample in group if sample.scored}) > 1
