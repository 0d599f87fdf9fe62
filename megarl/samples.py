"""What travels between data, rollout, rewards and training."""

import hashlib
import math
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, NamedTuple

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
class Tokens:
    """Everything after a prompt. Host tensors, each [tokens]."""

    ids: torch.Tensor
    logprobs: torch.Tensor  # the engine's, at the sampling temperature; 0 where the policy did not choose
    chosen: torch.Tensor  # whether the policy chose the token, and so whether it counts in a loss or a denominator
    versions: torch.Tensor  # how many steps the weights that drew the token had finished

    @classmethod
    def drawn(cls, ids: list[int], logprobs: list[float], version: int = 0) -> "Tokens":
        chosen, versions = torch.ones(len(ids), dtype=torch.bool), torch.full((len(ids),), version, dtype=torch.int32)
        return cls(torch.tensor(ids, dtype=torch.long), torch.tensor(logprobs, dtype=torch.float32), chosen, versions)

    @classmethod
    def given(cls, ids: list[int], version: int = 0) -> "Tokens":
        """Tokens that the model reads but did not choose."""
        return replace(cls.drawn(ids, [0.0] * len(ids), version), chosen=torch.zeros(len(ids), dtype=torch.bool))

    def __len__(self) -> int:
        return len(self.ids)

    def to_rows(self) -> torch.Tensor:
        """[tokens, 4] int32, for sending. The log-probs keep their bits."""
        return torch.stack([self.ids.int(), self.logprobs.view(torch.int32), self.chosen.int(), self.versions], 1)

    @classmethod
    def from_rows(cls, rows: torch.Tensor) -> "Tokens":
        ids, logprobs, chosen, versions = rows.unbind(1)
        return cls(ids.long(), logprobs.view(torch.float32), chosen.bool(), versions)


class Key(NamedTuple):
    """Which sample this is. Equal keys draw equal samples from equal weights, under any layout."""

    step: int = 0  # from 1; an evaluation leaves it at 0, so that each one draws with the same seeds
    group: int = 0
    row: int = 0
    number: int = 0  # within the group
    held_out: bool = False

    def seed(self, run_seed: int) -> int:
        """Hashed, because neighbouring seeds share samples in vLLM."""
        text = repr((run_seed, self.step, self.group, self.row, self.number))
        return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()) >> 1


class Status(StrEnum):
    """A finished sample's status is its `finish_reason`."""

    RUNNING = "running"
    STOPPED = "stop"  # by an end token
    TRUNCATED = "length"


EVERY_RANK = -1


@dataclass(eq=False)
class Sample:
    """Every rank knows every sample of a step; only those that work on one have its tokens."""

    key: Key
    prompt: Prompt
    holder: int = EVERY_RANK  # the rank that scores the tokens and passes them on
    length: int = 0  # of all tokens after the prompt, for packing
    chosen: int = 0  # of those that the policy chose, for every denominator
    status: Status = Status.RUNNING
    held: Tokens | None = None
    reward: float = math.nan  # NaN: no reward could be given
    scores: dict[str, float] = field(default_factory=dict)
    advantage: float = 0.0
    token_advantages: torch.Tensor | None = None  # [tokens], where advantages differ along the response

    def finish(self, tokens: Tokens, status: Status = Status.STOPPED) -> None:
        self.held, self.status = tokens, status
        self.length, self.chosen = len(tokens), int(tokens.chosen.sum())

    @property
    def group(self) -> int:
        return self.key.group

    @property
    def tokens(self) -> Tokens:
        assert self.held is not None, "this rank does not hold the sample"
        return self.held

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
