"""A step's samples as data for the trainers, cut into mini-batches and packed."""

from collections.abc import Container, Iterable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from megarl.datum import Datum
from megarl.training.micro_batch import MicroBatch
from megarl.training.train_sequence import TrainSequence
from megarl.training.trainer import Trainer
from megarl.trajectories import ScoredTrajectory, TokenSequence


@dataclass(frozen=True)
class MiniBatch:
    """What one optimizer step trains on."""

    samples: list[ScoredTrajectory]  # of all ranks, with those that skip the pass
    micro_batches: list[MicroBatch]  # this rank's


@dataclass(frozen=True)
class TrainBatch:
    """Its sequences are numbered through all samples, in order."""

    samples: list[ScoredTrajectory]
    sample_of: list[int]  # for each sequence
    mini_batches: list[MiniBatch]

    @property
    def micro_batches(self) -> list[MicroBatch]:
        return [batch for mini_batch in self.mini_batches for batch in mini_batch.micro_batches]

    @property
    def sequences(self) -> list[TrainSequence]:
        """Those that this rank trains on."""
        return [sequence for batch in self.micro_batches for sequence in batch.sequences]

    def sum_by_sample(self, by_sequence: Iterable[float]) -> list[float]:
        sums = [0.0] * len(self.samples)
        for number, value in zip(self.sample_of, by_sequence, strict=True):
            sums[number] += value
        return sums


def pack_samples(
    samples: list[ScoredTrajectory],
    trainer: Trainer,
    mini_batches: int = 1,
    skipped: Container[int] = (),
    micro_batch_tokens: int | None = None,
) -> TrainBatch:
    """Collective. The cut into mini-batches is the same under every layout. `skipped` samples go through no pass."""
    sample_of = [number for number, sample in enumerate(samples) for _ in sample.sequences]
    count = min(mini_batches, len(samples))
    parts = []
    index = 0
    for start, stop in pairwise(part * len(samples) // count for part in range(count + 1)):
        data, groups = {}, {}
        for number, sample in enumerate(samples[start:stop], start):
            for own, sequence in enumerate(sample.trajectory.sequences if sample.trajectory else (), index):
                if len(sequence.response) and number not in skipped:
                    data[own] = _datum(sequence)
                    groups[own] = sample.key.group
            index += len(sample.sequences)
        parts.append(MiniBatch(samples[start:stop], trainer.pack(data, groups, micro_batch_tokens=micro_batch_tokens)))
    return TrainBatch(samples, sample_of, parts)


def _datum(sequence: TokenSequence) -> Datum:
    response = sequence.response
    inputs = {"engine_logprobs": response.logprobs, "versions": response.versions, "step_rewards": response.rewards}
    return sequence.to_datum(**{name: np.pad(values, (len(sequence.prompt.ids), 0)) for name, values in inputs.items()})
