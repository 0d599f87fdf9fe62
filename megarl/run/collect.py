"""Generating and scoring samples, and choosing those that a step trains on."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from megarl.algorithms.advantages import overlong_penalty
from megarl.reporting.metrics import rollout_metrics
from megarl.rewards.items import Context
from megarl.run.job import Job
from megarl.samples import Key, Sample, groups_of, has_signal


@dataclass
class Round:
    """Samples that are generated together."""

    samples: list[Sample]
    temperature: float
    context: Context
    is_last: bool = False  # the engine can go to sleep while its rewards finish


def reward_context(job: Job, data: str, total_steps: int) -> Context:
    """`data` is --data or --eval-data."""
    columns = tuple(sorted(job.prepared.inputs.data[data][1].columns))
    epoch = job.progress.position / len(job.prepared.prompts)
    return Context(job.progress.step, total_steps, epoch, job.config.max_new_tokens, columns)


def generate(job: Job, round_: Round) -> None:
    """Per-sample rewards start as each sample finishes."""
    job.residency.hand_to_engine()
    with job.phases.phase("rollout"):
        begin_scoring = partial(job.scorer.begin, context=round_.context)
        job.sampler.draw(round_.samples, round_.temperature, job.progress.step, begin_scoring)


def score(job: Job, round_: Round) -> None:
    with job.phases.timed("scoring"):
        job.scorer.finish(round_.samples, round_.context, job.residency.leave_engine if round_.is_last else None)


class Collection:
    """One step's rounds. There is one, unless dynamic sampling replaces groups with equal rewards by new prompts."""

    def __init__(self, job: Job) -> None:
        self.job, self.config = job, job.config
        self.drawn: list[list[Sample]] = []  # by round

    def rounds(self) -> Iterator[Round]:
        """Each must be generated and scored before the next is asked for."""
        config, prepared, progress = self.config, self.job.prepared, self.job.progress
        wanted, total_steps, groups = config.prompts_per_step, prepared.total_steps, 0
        for rounds_left in range(config.resample_rounds, -1, -1):
            missing = wanted - len(self._groups_that_teach())
            count = int(min(wanted, 2 * missing, prepared.prompt_limit - progress.position))
            if count <= 0:
                return
            prompts = prepared.prompts.take(progress.position, count, config.seed)
            samples = [
                Sample(Key(progress.step + 1, group, prompt.row, number), prompt)
                for group, prompt in enumerate(prompts, groups)
                for number in range(config.samples_per_prompt)
            ]
            progress.position += count
            groups += count
            self.drawn.append(samples)
            yield Round(samples, config.temperature, reward_context(self.job, "--data", total_steps), not rounds_left)

    def finish(self) -> tuple[list[Sample], dict[str, float]]:
        """The samples to train on, and the metrics of all that were drawn."""
        config = self.config
        self.job.scorer.end_step()
        metrics = rollout_metrics([sample for samples in self.drawn for sample in samples])
        groups = self._groups_that_teach()[: config.prompts_per_step] or groups_of(self.drawn[-1])
        samples = [sample for group in groups for sample in group]
        for sample in samples:
            share = overlong_penalty(sample.chosen_in_all, config.max_new_tokens, config.overlong_share)
            sample.reward -= config.overlong_penalty * share
        return samples, metrics | self.job.sampler.collect() | {"groups/trained": len(groups)}

    def _groups_that_teach(self) -> list[list[Sample]]:
        groups = [group for samples in self.drawn for group in groups_of(samples)]
        return list(filter(has_signal, groups)) if self.config.resample_rounds else groups
