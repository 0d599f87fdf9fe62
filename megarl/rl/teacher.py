"""The teacher's log-probs of sampled tokens, after the policy's prompt or after a prompt of its own."""

from dataclasses import dataclass, replace

import torch

from megarl.rl.advantages import BySequence
from megarl.rl.loss_inputs import teacher_mask
from megarl.rl.train_batch import TrainBatch, pack_samples
from megarl.training.batch_distribution import redistribute
from megarl.training.micro_batch import MicroBatch
from megarl.training.trainer import Trainer
from megarl.trajectories import ScoredTrajectory, TokenSequence


@dataclass(frozen=True)
class Teacher:
    """Every call is collective."""

    trainer: Trainer  # a frozen one, or the policy's, which then runs with its adapters off
    has_own_prompts: bool = False
    micro_batch_tokens: int | None = None  # default: the trainer's

    @property
    def vocab(self) -> int:
        return self.trainer.model.arch.vocab

    def logprobs(self, batch: TrainBatch) -> BySequence:
        """Returns the log-probs of the sequences that this rank trains on, on the last stage alone."""
        if not self.has_own_prompts:
            return self.forward(batch.micro_batches)
        outputs = self.forward(self.pack(batch.samples).micro_batches)
        return redistribute(outputs, batch.micro_batches, self.trainer.model, self.trainer.ranks)

    def divergences(self, samples: list[ScoredTrajectory], temperature: float | None) -> dict[ScoredTrajectory, float]:
        """Returns each sample's sum over its sampled tokens of the engine's log-prob less the teacher's.

        A sample whose row lacks the teacher's prompt is left out.
        """
        samples = [sample for sample in samples if not self.has_own_prompts or sample.request.prompt.teacher]
        if not samples:
            return {}
        batch = self.pack(samples)
        logprobs = self.forward(batch.micro_batches, temperature)
        sums = torch.zeros(len(batch.sample_of), dtype=torch.float64)
        for sequence in batch.sequences if self.trainer.model.reports else ():
            gaps = torch.from_numpy(sequence.inputs["engine_logprobs"]) - logprobs[sequence.index]
            sums[sequence.index] = (gaps * torch.from_numpy(teacher_mask(sequence, self.vocab))).sum()
        return dict(zip(samples, batch.sum_by_sample(self.trainer.ranks.all_reduce(sums).tolist()), strict=True))

    def pack(self, samples: list[ScoredTrajectory]) -> TrainBatch:
        """Returns the samples as the teacher reads them. Their sequences have the numbers that the policy's have."""
        if self.has_own_prompts:
            samples = list(map(_with_teacher_prompts, samples))
        return pack_samples(samples, self.trainer, micro_batch_tokens=self.micro_batch_tokens)

    def forward(self, batches: list[MicroBatch], temperature: float | None = None) -> BySequence:
        return self.trainer.forward_packed(batches, temperature, without_adapters=self.trainer.role.trains)


def _with_teacher_prompts(sample: ScoredTrajectory) -> ScoredTrajectory:
    if not sample.trajectory:
        return sample
    sequences = tuple(map(_with_teacher_prompt, sample.trajectory.sequences))
    return replace(sample, trajectory=replace(sample.trajectory, sequences=sequences))


def _with_teacher_prompt(sequence: TokenSequence) -> TokenSequence:
    """Returns the response, with its images, after the teacher's prompt. Features of an image are not made again."""
    prompt = sequence.prompt.teacher
    assert prompt
    start = len(sequence.prompt.ids)
    features = {image.key: image.features for image in sequence.images}
    images = [replace(image, features=features.get(image.key, image.features)) for image in prompt.images]
    images += [image.moved(len(prompt.ids) - start) for image in sequence.images if image.start >= start]
    return TokenSequence(prompt, sequence.response, images=tuple(images))
