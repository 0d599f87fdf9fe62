"""What a `Generator` is given and returns, and the same once it is scored. Every record is frozen."""

import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from megarl.datum import Datum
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
    teacher: "Prompt | None" = None  # what the teacher reads in its place, with --teacher-prompt-column


class SampleKey(NamedTuple):
    """Which sample this is. Equal keys give equal samples from equal weights, under any layout."""

    step: int = 0  # from 1; an evaluation leaves it at 0, so that each one has the same seeds
    group: int = 0
    row: int = 0
    number: int = 0  # within the group
    held_out: bool = False

    def seed(self, base_seed: int, turn: int = 0) -> int:
        """Returns a hash, because neighbouring seeds share samples in vLLM."""
        parts = (base_seed, self.step, self.group, self.row, self.number)
        text = repr((*parts, turn) if turn else parts)
        return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()) >> 1

    def group_seed(self, base_seed: int) -> int:
        """Returns a seed that is the same for all samples of a group."""
        return self._replace(number=0).seed(base_seed, turn=-2)

    @property
    def name(self) -> str:
        return f"{self.step}.{self.group}.{self.number}"


@dataclass(frozen=True, eq=False)
class RolloutRequest:
    """One episode to generate, from `prompt_ids` or from chat `messages`. Equal requests give equal trajectories."""

    prompt_ids: Sequence[int] | None = None
    seed: int | None = None  # default: one that this generator has not used yet
    _: KW_ONLY
    messages: list[dict[str, Any]] | None = None
    max_new_tokens: int | None = None  # default: the settings'
    columns: Mapping[str, Any] = field(default_factory=dict)  # for the chat template, an environment or an agent
    environment_seed: int | None = None  # episodes that share it begin alike. Default: the episode's own
    task: str = ""  # whose tools, environment or agent and limits it has, if the settings list `tasks`
    # megarl's own loops give these two, and a generator fills them in otherwise.
    key: SampleKey = field(default_factory=SampleKey)
    data_row: Prompt | None = None

    @classmethod
    def for_row(cls, prompt: Prompt, key: SampleKey, seed: int, task: str = "") -> "RolloutRequest":
        return cls(prompt.ids, seed, environment_seed=key.group_seed(seed), task=task, key=key, data_row=prompt)

    @property
    def prompt(self) -> Prompt:
        assert self.data_row
        return self.data_row


@dataclass(frozen=True, eq=False)
class Tokens:
    """Tokens after a prompt. Each array is [tokens]."""

    ids: np.ndarray
    logprobs: np.ndarray  # the engine's, at the sampling temperature; 0 off the mask
    loss_mask: np.ndarray  # whether the policy sampled the token, and so whether it counts in a loss or a denominator
    versions: np.ndarray  # how many steps the weights that sampled the token had finished
    rewards: np.ndarray  # an environment's, on the last token of the turn that earned each

    @classmethod
    def sampled(cls, ids: Sequence[int], logprobs: Sequence[float], version: int = 0) -> "Tokens":
        return cls(
            np.array(ids, np.int32),
            np.array(logprobs, np.float32),
            np.ones(len(ids), np.bool_),
            np.full(len(ids), version, np.int32),
            np.zeros(len(ids), np.float32),
        )

    @classmethod
    def observed(cls, ids: Sequence[int], version: int = 0) -> "Tokens":
        """Tokens that the model reads but did not sample."""
        return replace(cls.sampled(ids, [0.0] * len(ids), version), loss_mask=np.zeros(len(ids), np.bool_))

    @classmethod
    def concatenate(cls, parts: Sequence["Tokens"]) -> "Tokens":
        if len(parts) < 2:
            return parts[0] if parts else cls.observed([])
        return cls(*(np.concatenate([getattr(part, column.name) for part in parts]) for column in fields(cls)))

    def __len__(self) -> int:
        return len(self.ids)

    def first(self, count: int) -> "Tokens":
        return Tokens(*(getattr(self, column.name)[:count] for column in fields(self)))


@dataclass(frozen=True, eq=False)
class TokenSequence:
    """A prompt and all that followed it. `ids`, `loss_mask` and `logprobs` are lists that cover both."""

    prompt: Prompt
    response: Tokens
    messages: list[dict[str, Any]] | None = None  # after the prompt, in an episode with turns
    images: tuple[ImageInput, ...] = ()  # the prompt's and the observations'
    routed_experts: np.ndarray | None = None  # [all tokens but the last, layers, experts a token]; -1 where not known

    @cached_property
    def ids(self) -> list[int]:
        return self.prompt.ids + self.response.ids.tolist()

    @cached_property
    def loss_mask(self) -> list[int]:
        return [0] * len(self.prompt.ids) + self.response.loss_mask.astype(int).tolist()

    @cached_property
    def logprobs(self) -> list[float]:
        return [0.0] * len(self.prompt.ids) + self.response.logprobs.tolist()

    def to_datum(self, **inputs: Any) -> Datum:
        """Returns it as a `Datum` with these inputs, and with its images and routed experts."""
        start = len(self.prompt.ids)
        return Datum(
            np.concatenate([np.array(self.prompt.ids, np.int32), self.response.ids]),
            np.pad(self.response.loss_mask, (start, 0)),
            inputs,
            prompt_length=start,
            images=self.images,
            routed_experts=self.routed_experts,
        )


class FinishReason(StrEnum):
    RUNNING = "running"  # of a turn that was interrupted
    STOPPED = "stop"  # by an end token, a --stop text, its environment or --max-turns
    TRUNCATED = "length"
    FAILED = "error"  # its tools, environment or agent broke


@dataclass(frozen=True, eq=False)
class Trajectory:
    """A finished episode. It has one sequence, unless an agent rewrote its history."""

    request: RolloutRequest
    sequences: tuple[TokenSequence, ...]
    finish_reason: FinishReason = FinishReason.STOPPED
    text: str = ""  # of the model's last turn, without what ended it
    closing_text: str = ""  # the chat template's, if that ended the last turn
    turns: int = 1
    # The rest is for episodes with tools, an environment or an agent.
    messages: list[dict[str, Any]] | None = None  # the whole conversation after the prompt
    last_turn_ids: list[int] | None = None
    reward: float | None = None  # the environment's or the agent's
    error: str = ""
    cut_off: str = ""  # why an agent that ran past the episode's limits never returned
    tool_calls: Mapping[str, tuple[int, int]] = field(default_factory=dict)  # by tool: how many, and how many failed
    tool_rewards: list[float] = field(default_factory=list)  # of verl's tools
    environment: bytes = b""  # a pickled copy
    info: Mapping[str, float] = field(default_factory=dict)  # the last of each number that `step` or the agent gave


class SequenceHeader(NamedTuple):
    prompt_ids: list[int]
    length: int  # of all tokens after the prompt
    sampled_tokens: int  # of those


@dataclass(frozen=True, eq=False)
class TrajectoryHeader:
    """What every rank knows of a trajectory. Its tokens stay on the `owner` rank, which alone has `trajectory`."""

    request: RolloutRequest
    owner: int
    sequences: tuple[SequenceHeader, ...]
    finish_reason: FinishReason
    turns: int
    tool_calls: Mapping[str, tuple[int, int]]
    info: Mapping[str, float]
    trajectory: Trajectory | None

    @classmethod
    def of(cls, trajectory: Trajectory, owner: int) -> "TrajectoryHeader":
        sequences = tuple(
            SequenceHeader(sequence.prompt.ids, len(sequence.response), int(sequence.response.loss_mask.sum()))
            for sequence in trajectory.sequences
        )
        summary = (trajectory.finish_reason, trajectory.turns, trajectory.tool_calls, trajectory.info)
        return cls(trajectory.request, owner, sequences, *summary, trajectory)

    @property
    def key(self) -> SampleKey:
        return self.request.key

    @property
    def sampled_tokens(self) -> int:
        return sum(sequence.sampled_tokens for sequence in self.sequences)


@dataclass(frozen=True, eq=False)
class ScoredTrajectory(TrajectoryHeader):
    """A sample: a trajectory's header with its scores."""

    reward: float = math.nan  # NaN: no reward could be given
    scores: Mapping[str, float] = field(default_factory=dict)
    errors: Mapping[str, str] = field(default_factory=dict)  # by the reward, tools, environment or agent that failed
    takes_floor: bool = False  # it failed, and its reward follows the lowest of the others

    @property
    def has_reward(self) -> bool:
        return not math.isnan(self.reward)

    @property
    def failed(self) -> bool:
        return bool(self.errors)

    def passes(self, pass_reward: float) -> bool:
        return not self.failed and self.reward >= pass_reward


type Group = list[ScoredTrajectory]  # the samples of one prompt in one step


def groups_of(samples: Iterable[ScoredTrajectory]) -> list[Group]:
    groups: dict[tuple[int, int], Group] = {}
    for sample in samples:
        groups.setdefault((sample.key.step, sample.key.group), []).append(sample)
    return list(groups.values())


def by_task(samples: Iterable[ScoredTrajectory]) -> dict[str, list[ScoredTrajectory]]:
    tasks: dict[str, list[ScoredTrajectory]] = {}
    for sample in samples:
        tasks.setdefault(sample.request.task, []).append(sample)
    return tasks


def rewards_differ(group: Group) -> bool:
    """Whether the group has a non-zero advantage."""
    return len({sample.reward for sample in group if sample.has_reward}) > 1
