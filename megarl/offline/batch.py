"""A step's examples, packed. Each rank reads only its share of them from disk."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch

from megarl.algorithms.offline_losses import sequence_sums
from megarl.datum import Datum
from megarl.examples import Example
from megarl.runtime import device
from megarl.training.micro_batch import MicroBatch
from megarl.training.trainer import Trainer


class ExampleHeader(NamedTuple):
    """What every rank knows of an example."""

    number: int  # in its data set
    margin: float
    tokens: tuple[int, ...]  # of each sequence
    targets: tuple[int, ...]
    prompt_tokens: int  # of the first sequence


@dataclass(frozen=True)
class ExampleBatch:
    """Its sequences are numbered through all examples, in order. So pair i's sides are 2 i and 2 i + 1."""

    headers: list[ExampleHeader]
    micro_batches: list[MicroBatch]  # this rank's


def pack_examples(
    read: Callable[[int], Example], numbers: Sequence[int], trainer: Trainer, are_pairs: bool
) -> ExampleBatch:
    """Collective. A pair stays in one micro-batch, where its sides share their prompt."""
    ranks = trainer.ranks
    mine = {place: read(numbers[place]) for place in range(ranks.rank, len(numbers), ranks.size)}
    described = {place: _header(numbers[place], example) for place, example in mine.items()}
    everyone = {place: one for theirs in ranks.all_gather(described) for place, one in theirs.items()}
    headers = [everyone[place] for place in range(len(numbers))]
    firsts = [0, *accumulate(len(header.tokens) for header in headers)]
    data = {}
    groups = {}
    for place, example in mine.items():
        for index, datum in enumerate(example.sequences, firsts[place]):
            data[index] = _scored_after_its_end(datum) if trainer.model.arch.value_head else datum
            groups[index] = place
    return ExampleBatch(headers, trainer.pack(data, groups, whole_groups=are_pairs, targets_only=True))


def target_sums(batch: MicroBatch, outputs: torch.Tensor) -> torch.Tensor:
    """Returns each sequence's sum over its targets, from the outputs of a pass, which are 0 for other tokens."""
    return sequence_sums(outputs, device.upload(torch.tensor(batch.lengths, dtype=torch.long).cumsum(0) - 1))


def _header(number: int, example: Example) -> ExampleHeader:
    tokens = tuple(len(datum.ids) for datum in example.sequences)
    targets = tuple(int(datum.loss_mask.sum()) for datum in example.sequences)
    return ExampleHeader(number, example.margin, tokens, targets, example.sequences[0].prompt_length or 0)


def _scored_after_its_end(datum: Datum) -> Datum:
    """A value is read before each target. So the text gets one more token, before which its score is read."""
    ids = np.append(datum.ids, np.int32(0))
    mask = np.arange(len(ids)) == len(datum.ids)
    return Datum(ids, mask, prompt_length=datum.prompt_length, images=datum.images)
