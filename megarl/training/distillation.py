"""What a teacher thinks of the policy's samples."""

import torch

from megarl.models.sharded import ShardedModel
from megarl.runtime import world
from megarl.samples import Sample, rows_of
from megarl.training import pipeline
from megarl.training.batches import MicroBatch, distribute


def ask(teacher: ShardedModel, batches: list[MicroBatch], temperature: float) -> None:
    """Sets `teacher`, and `taught`: the chosen tokens, but for padding that only the policy's vocabulary has."""
    pipeline.infer(teacher, batches, "teacher", temperature)
    for batch in batches if teacher.is_last_stage else ():
        batch.set_column("taught", lambda sample: sample.tokens.chosen & (sample.tokens.ids < teacher.arch.vocab))


def divergences(teacher: ShardedModel, samples: list[Sample], budget: int, temperature: float) -> dict[Sample, float]:
    """Collective. For each sample, the sum over its chosen tokens of the engine's log-prob less the teacher's."""
    rows = [row for row in rows_of(samples) if row.length]
    (batches,) = distribute([rows], teacher, budget, with_images=True)
    ask(teacher, batches, temperature)
    sums, numbers = torch.zeros(len(rows), dtype=torch.float64), {row: at for at, row in enumerate(rows)}
    for batch in batches if teacher.reports else ():
        taught = batch.by_sample("taught")
        for row, logprobs in batch.by_sample("teacher").items():
            sums[numbers[row]] = ((row.tokens.logprobs - logprobs) * taught[row]).sum()
    by_row = dict(zip(rows, world.total(sums).tolist(), strict=True))
    return {sample: sum(by_row.get(row, 0.0) for row in sample.rows) for sample in samples}
