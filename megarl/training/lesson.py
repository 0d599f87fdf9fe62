"""A step's samples, cut into updates and micro-batches, with each token's weight in its update's loss."""

from dataclasses import dataclass
from itertools import pairwise

import torch

from megarl.algorithms.losses import token_weight
from megarl.config.algorithm import AlgorithmSettings
from megarl.models.sharded import ShardedModel
from megarl.samples import Sample
from megarl.training.batches import MicroBatch, distribute
from megarl.training.credit import credit_groups, is_per_token

MIN_CHECKED_SAMPLES = 4


@dataclass
class Lesson:
    samples: list[Sample]  # the whole step's
    updates: list[list[MicroBatch]]  # this rank's part of each

    @property
    def batches(self) -> list[MicroBatch]:
        return [batch for update in self.updates for batch in update]


def make_lesson(
    samples: list[Sample],
    model: ShardedModel,
    settings: AlgorithmSettings,
    budget: int,
    max_new_tokens: int,
    version: int = 0,
    has_teacher: bool = False,
) -> Lesson:
    """Collective. The cut into updates is the same under every layout."""
    count = min(settings.updates_per_step, len(samples))
    parts = [samples[start:stop] for start, stop in pairwise(i * len(samples) // count for i in range(count + 1))]
    needed = _needed(samples, settings, has_other_terms=has_teacher or bool(model.config.moe_aux_loss_coeff))
    for sample in samples:
        for row in sample.later_rows:
            row.reward, row.errors = sample.reward, sample.errors
    rows = [[row for sample in part if sample in needed for row in sample.rows if row.length] for part in parts]
    updates = distribute(rows, model, budget, with_images=True, with_routes=True)
    if model.is_last_stage:
        for part, update in zip(parts, updates, strict=True):
            _set_columns(update, part, settings.aggregation, max_new_tokens)
            for batch in update:
                batch.set_column("fresh", lambda sample: sample.tokens.chosen & (sample.tokens.versions >= version))
    return Lesson(samples, updates)


def _set_columns(batches: list[MicroBatch], update: list[Sample], aggregation: str, max_new_tokens: int) -> None:
    """`update` has the samples of all ranks, those that skip the pass included."""
    chosen = sum(sample.chosen_in_all for sample in update)
    chosen_and_scored = sum(sample.chosen_in_all for sample in update if sample.scored)
    weights = {
        row: token_weight(aggregation, sample.chosen_in_all, len(update), chosen, max_new_tokens)
        for sample in update
        for row in sample.rows
    }
    for batch in batches:
        batch.set_column("engine", lambda sample: sample.tokens.logprobs)
        batch.set_column("mask", lambda sample: sample.tokens.chosen)
        batch.set_column("weight", weights.__getitem__)
        batch.set_column("value_weight", lambda sample: sample.tokens.chosen & sample.scored)
        batch.columns["value_weight"] /= max(1, chosen_and_scored)
        numbers = [number for number, length in enumerate(batch.lengths) for _ in range(length)]
        batch.columns["sample"] = torch.tensor(numbers, dtype=torch.long)


def _needed(samples: list[Sample], settings: AlgorithmSettings, has_other_terms: bool) -> set[Sample]:
    """A sample with no advantage and no other loss term adds nothing to the gradient, so it skips the pass."""
    if is_per_token(settings) or settings.is_users("advantage"):
        return set(samples)
    credit_groups(samples, str(settings.advantage))
    if settings.kl_coef or settings.entropy_coef or has_other_terms or settings.is_users("loss"):
        return set(samples)
    # Broken weights give tied rewards, so some samples, from every engine, are compared with it regardless.
    needed = {sample for sample in samples if sample.advantage}
    checked = {sample.owner for sample in needed}
    for sample in samples:
        if sample.length and (sample.owner not in checked or len(needed) < MIN_CHECKED_SAMPLES):
            needed.add(sample)
            checked.add(sample.owner)
    return needed
