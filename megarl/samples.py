"""What travels between data, rollout, rewards and training."""

import hashlib
import math
from dataclasses import dataclass, field, fields, replace
from enum import StrEnum
from typing import Any, NamedTuple

import torch

from megarl.images import ImageInput


@dataclass(frozen=True)
class Prompt:
    row: int  # its place in the data set; equal texts in different rows are different prompts
    ids: list[int]
    content: str | list[dict[str, Any]] = ""  # text or chat messages, before the template
    answer: Any = None
    source: str = ""
    columns: dict[str, Any] = field(default_factory=dict)
    images: tuple[ImageInput, ...] = ()


@dataclass(frozen=True)
class Tokens:
    """Everything after a prompt. Host tensors, each [tokens]."""

    ids: torch.Tensor
    logprobs: torch.Tensor  # the engine's, at the sampling temperature; 0 where the policy did not choose
    chosen: torch.Tensor  # whether the policy chose the token, and so whether it counts in a loss or a denominator
    versions: torch.Tensor  # how many steps the weights that drew the token had finished
    rewards: torch.Tensor  # an environment's, on the last token of the turn that earned each

    @classmethod
    def drawn(cls, ids: list[int], logprobs: list[float], version: int = 0) -> "Tokens":
        chosen, versions = torch.ones(len(ids), dtype=torch.bool), torch.full((len(ids),), version, dtype=torch.int32)
        values = torch.tensor(logprobs, dtype=torch.float32)
        return cls(torch.tensor(ids, dtype=torch.long), values, chosen, versions, torch.zeros_like(values))

    @classmethod
    def given(cls, ids: list[int], version: int = 0) -> "Tokens":
        """Tokens that the model reads but did not choose."""
        return replace(cls.drawn(ids, [0.0] * len(ids), version), chosen=torch.zeros(len(ids), dtype=torch.bool))

    @classmethod
    def joined(cls, parts: list["Tokens"]) -> "Tokens":
        if len(parts) < 2:
            return parts[0] if parts else cls.given([])
        return cls(*(torch.cat([getattr(part, column.name) for part in parts]) for column in fields(cls)))

    def __len__(self) -> int:
        return len(self.ids)

    def first(self, count: int) -> "Tokens":
        return Tokens(*(getattr(self, column.name)[:count] for column in fields(self)))

    def to_rows(self) -> torch.Tensor:
        """[tokens, 5] int32, for sending. The floats keep their bits."""
        logprobs, rewards = self.logprobs.view(torch.int32), self.rewards.view(torch.int32)
        return torch.stack([self.ids.int(), logprobs, self.chosen.int(), self.versions, rewards], 1)

    @classmethod
    def from_rows(cls, rows: torch.Tensor) -> "Tokens":
        ids, logprobs, chosen, versions, rewards = rows.unbind(1)
        return cls(ids.long(), logprobs.view(torch.float32), chosen.bool(), versions, rewards.view(torch.float32))


class Key(NamedTuple):
    """Which sample this is. Equal keys draw equal samples from equal weights, under any layout."""

    step: int = 0  # from 1; an evaluation leaves it at 0, so that each one draws with the same seeds
    group: int = 0
    row: int = 0
    number: int = 0  # within the group
    held_out: bool = False

    def seed(self, run_seed: int, turn: int = 0) -> int:
        """Hashed, because neighbouring seeds share samples in vLLM."""
        parts = (run_seed, self.step, self.group, self.row, self.number)
        text = repr((*parts, turn) if turn else parts)
        return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()) >> 1

    def group_seed(self, run_seed: int) -> int:
        """The same for all samples of a group."""
        return self._replace(number=0).seed(run_seed, turn=-2)

    @property
    def name(self) -> str:
        return f"{self.step}.{self.group}.{self.number}"


class Status(StrEnum):
    """A finished sample's status is its `finish_reason`."""

    RUNNING = "running"
    STOPPED = "stop"  # by an end token, a --stop text, its environment or --max-turns
    TRUNCATED = "length"
    FAILED = "error"  # its tools, environment or agent broke


@dataclass
class Transcript:
    """What rewards need of an episode with turns, apart from its tokens."""

    messages: list[dict[str, Any]] = field(default_factory=list)  # the whole conversation after the prompt
    last_turn: list[int] = field(default_factory=list)
    reward: float | None = None  # the environment's or the agent's
    error: str = ""
    cut_off: str = ""  # why an agent that ran past the episode's limits never returned
    tool_rewards: list[float] = field(default_factory=list)  # of verl's tools
    environment: bytes = b""  # a pickled copy


EVERY_RANK = -1


@dataclass(eq=False)
class Sample:
    """One episode. Every rank knows every sample of a step; only those that work on one have its tokens.

    An agent that rewrites its history leaves several sequences, its rows. The first is the sample itself.
    """

    key: Key
    prompt: Prompt
    owner: int = EVERY_RANK  # the rank that scores the tokens and passes them on
    length: int = 0  # of all tokens after the prompt, for packing
    chosen: int = 0  # of those that the policy chose, for every denominator
    status: Status = Status.RUNNING
    held: Tokens | None = None
    reward: float = math.nan  # NaN: no reward could be given
    scores: dict[str, float] = field(default_factory=dict)
    errors: dict[str, str] = field(
        default_factory=dict
    )  # by the reward that failed, or the tools, environment or agent
    takes_floor: bool = False  # it failed, and its reward follows the lowest of the others
    advantage: float = 0.0
    token_advantages: torch.Tensor | None = None  # [tokens], where advantages differ along the response
    later_rows: list["Sample"] = field(default_factory=list)
    turns: int = 1
    calls: dict[str, tuple[int, int]] = field(default_factory=dict)  # by tool: how many, and how many failed
    starts_with_group: bool = True  # False: carried by an older checkpoint, whose episodes began from their own seeds
    closing: str = ""  # on the owner: the chat template's closing text, if that ended the last turn
    # These two are on the owner only, and only for episodes with turns.
    messages: list[dict[str, Any]] | None = None  # this row's, after its prompt
    transcript: Transcript | None = None
    # The prompt's images and the observations', where the tokens are. On every rank: the digests of the prompt's.
    images: tuple[ImageInput, ...] = ()
    image_keys: tuple[str, ...] = ()
    # The engine's experts, [prompt and response tokens but the last, layers, experts a token]; -1 where not known.
    # The owner has every layer's. A rank that trains on the sample has its own layers' as `stage_routes`.
    routes: torch.Tensor | None = None
    stage_routes: torch.Tensor | None = None
    prompt_routing: str | None = (
        None  # on every rank: None without routes, else a checksum of the prompt's, if replayed
    )

    def finish(self, tokens: Tokens, status: Status = Status.STOPPED) -> None:
        self.held, self.status = tokens, status
        self.length, self.chosen = len(tokens), int(tokens.chosen.sum())

    @property
    def group(self) -> int:
        return self.key.group

    @property
    def rows(self) -> list["Sample"]:
        return [self, *self.later_rows]

    @property
    def chosen_in_all(self) -> int:
        return sum(row.chosen for row in self.rows)

    @property
    def tokens(self) -> Tokens:
        assert self.held is not None, "this rank does not hold the sample"
        return self.held

    @property
    def chosen_places(self) -> torch.Tensor:
        """Of a size that is known without looking, which the planner's fake tensors need."""
        return self.tokens.chosen.nonzero_static(size=self.chosen)[:, 0]

    @property
    def scored(self) -> bool:
        return not math.isnan(self.reward)

    @property
    def failed(self) -> bool:
        return bool(self.errors)

    def passes(self, pass_reward: float) -> bool:
        return not self.failed and self.reward >= pass_reward


def groups_of(samples: list[Sample]) -> list[list[Sample]]:
    groups: dict[tuple[int, int], list[Sample]] = {}
    for sample in samples:
        groups.setdefault((sample.key.step, sample.group), []).append(sample)
    return list(groups.values())


def rows_of(samples: list[Sample]) -> list[Sample]:
    return [row for sample in samples for row in sample.rows]


def has_signal(group: list[Sample]) -> bool:
    return len({sample.reward for sample in group if sample.scored}) > 1
