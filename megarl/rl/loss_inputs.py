"""Gather what the policy and value losses need for one micro-batch, and put it on the device."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from megarl.algorithms.losses import PolicyInputs, ValueInputs, token_weight
from megarl.rl.advantages import Advantages, BySequence
from megarl.rl.train_batch import MiniBatch, TrainBatch
from megarl.runtime import device
from megarl.training.micro_batch import MicroBatch
from megarl.training.train_sequence import TrainSequence
from megarl.trajectories import ScoredTrajectory


@dataclass(frozen=True)
class ForwardOutputs:
    """Log-probs and values from before a step's updates. Each is None if the algorithm has no use for it."""

    reference: BySequence | None
    teacher: BySequence | None
    old: BySequence | None
    values: BySequence | None


class LossInputs:
    """For one mini-batch. Each token gets its weight in that mini-batch's loss."""

    def __init__(
        self, batch: TrainBatch, mini_batch: MiniBatch, outputs: ForwardOutputs, advantages: Advantages
    ) -> None:
        self.batch = batch
        self.outputs = outputs
        self.advantages = advantages
        self.samples = len(mini_batch.samples)
        self.tokens = sum(sample.sampled_tokens for sample in mini_batch.samples)
        self.tokens_with_reward = sum(sample.sampled_tokens for sample in mini_batch.samples if sample.has_reward)

    def for_policy(
        self, batch: MicroBatch, aggregation: str, max_new_tokens: int, version: int, teacher_vocab: int
    ) -> PolicyInputs:
        def weight(sequence: TrainSequence) -> float:
            return token_weight(
                aggregation, self._sample(sequence).sampled_tokens, self.samples, self.tokens, max_new_tokens
            )

        columns = {
            "mask": lambda sequence: sequence.loss_mask,
            "weight": weight,
            "advantages": _lookup(self.advantages.values),
            "engine_logprobs": lambda sequence: sequence.inputs["engine_logprobs"],
            "is_fresh": lambda sequence: sequence.loss_mask & (sequence.inputs["versions"] >= version),
        }
        for name in ("old", "reference", "teacher"):
            if (logprobs := getattr(self.outputs, name)) is not None:
                columns[f"{name}_logprobs"] = _lookup(logprobs)
        if self.outputs.teacher is not None:
            columns["teacher_mask"] = lambda sequence: teacher_mask(sequence, teacher_vocab)
        numbers = torch.from_numpy(np.repeat(np.arange(len(batch.lengths)), np.array(batch.lengths, int)))
        return PolicyInputs(sequence=device.upload(numbers), **_on_device(batch, columns))

    def for_critic(self, batch: MicroBatch) -> ValueInputs:
        def weight(sequence: TrainSequence) -> np.ndarray:
            counts = sequence.loss_mask & self._sample(sequence).has_reward
            return counts.astype(np.float32) / max(1, self.tokens_with_reward)

        columns = {"old_values": _lookup(self.outputs.values or {}), "returns": _lookup(self.advantages.returns)}
        return ValueInputs(**_on_device(batch, columns | {"weight": weight}))

    def _sample(self, sequence: TrainSequence) -> ScoredTrajectory:
        return self.batch.samples[self.batch.sample_of[sequence.index]]


def teacher_mask(sequence: TrainSequence, teacher_vocab: int) -> np.ndarray:
    """Returns the sampled tokens, but for padding that only the policy's vocabulary has."""
    return sequence.loss_mask & (sequence.ids < teacher_vocab)


def _lookup(by_index: Mapping[int, Any]) -> Callable[[TrainSequence], Any]:
    return lambda sequence: by_index[sequence.index]


def _on_device(batch: MicroBatch, columns: Mapping[str, Callable[[TrainSequence], Any]]) -> dict[str, torch.Tensor]:
    """Each column gives a number, or one for each token. All go up in one copy."""
    rows = [
        torch.cat([torch.zeros(0), *(torch.as_tensor(of(one)).float().expand(one.length) for one in batch.sequences)])
        for of in columns.values()
    ]
    return dict(zip(columns, device.upload(torch.stack(rows)), strict=True))
