"""Generating and scoring samples, and choosing those that a step trains on."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

import torch

from megarl.algorithms.advantages import overlong_penalty
from megarl.algorithms.failures import apply_floors
from megarl.reporting.metrics import rollout_metrics
from megarl.reward_types import RewardContext
from megarl.run.carry import Carrier, Group
from megarl.run.job import Job
from megarl.runtime import world
from megarl.samples import Key, Sample, groups_of, has_signal, rows_of


class Round(Protocol):
    def generate(self) -> None: ...

    def score(self) -> None: ...


@dataclass
class WholeRound:
    """Samples that are generated together, to their ends."""

    job: Job
    samples: list[Sample]
    temperature: float
    context: RewardContext
    is_last: bool = False  # the engine can go to sleep while its rewards finish

    def generate(self) -> None:
        """Per-sample rewards start as each sample finishes."""
        job = self.job
        job.offload.hand_to_engine()
        with job.phases.phase("rollout"):
            begin_scoring = partial(job.scorer.begin, context=self.context)
            job.sampler.draw(self.samples, self.temperature, job.progress.step, begin_scoring)

    def score(self) -> None:
        job = self.job
        with job.phases.timed("scoring"):
            job.scorer.finish(self.samples, self.context, job.offload.leave_engine if self.is_last else None)


@dataclass
class CarriedRound:
    """The first groups to finish, of those that are under way."""

    job: Job
    carrier: Carrier
    context: RewardContext
    chosen: list[Group] = field(default_factory=list)
    dropped: list[Group] = field(default_factory=list)

    def generate(self) -> None:
        self.job.offload.hand_to_engine()
        with self.job.phases.phase("rollout"):
            self.chosen, self.dropped = self.carrier.gather(self.context)
        for number, group in enumerate(self.chosen + self.dropped):
            for row in rows_of(group.samples):
                row.key = row.key._replace(step=self.job.progress.step + 1, group=number)

    def score(self) -> None:
        with self.job.phases.timed("scoring"):
            self.carrier.score(self.chosen, self.context, is_last=True)


def reward_context(job: Job, data: str, total_steps: int) -> RewardContext:
    """`data` is --data or --eval-data."""
    columns = tuple(sorted(job.prepared.inputs.data[data][1].columns))
    epoch = job.progress.position / len(job.prepared.prompts)
    return RewardContext(job.progress.step, total_steps, epoch, job.config.max_new_tokens, columns)


def carrier_for(job: Job) -> Carrier | None:
    """Collective. It takes up the work that the checkpoint carries."""
    if not job.config.max_staleness and not job.progress.carried:
        return None
    return Carrier(job, reward_context(job, "--data", job.prepared.total_steps))


class Collection:
    """One step's rounds. There is one, unless dynamic sampling replaces groups with equal rewards by new prompts."""

    def __init__(self, job: Job, carrier: Carrier | None) -> None:
        self.job, self.config, self.carrier = job, job.config, carrier
        self.drawn: list[list[Sample]] = []  # by round
        self.chosen: list[list[Sample]] = []  # the groups to train on

    def rounds(self) -> Iterator[Round]:
        """Each must be generated and scored before the next is asked for."""
        if self.carrier:
            round_ = CarriedRound(
                self.job, self.carrier, reward_context(self.job, "--data", self.job.prepared.total_steps)
            )
            yield round_
            self.drawn = [group.samples for group in round_.chosen + round_.dropped]
            self.chosen = [group.samples for group in round_.chosen] or self.drawn[-1:]
        else:
            yield from self._whole_rounds()
            self.chosen = self._groups_that_teach()[: self.config.prompts_per_step] or groups_of(self.drawn[-1])

    def _whole_rounds(self) -> Iterator[Round]:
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
            context = reward_context(self.job, "--data", total_steps)
            yield WholeRound(self.job, samples, config.temperature, context, is_last=not rounds_left)

    def finish(self) -> tuple[list[Sample], dict[str, float]]:
        """The samples to train on, and the metrics of all that were drawn."""
        config, drawn = self.config, [sample for samples in self.drawn for sample in samples]
        self.job.reporter.keep_errors(self.job.progress.step + 1, drawn)
        self.job.scorer.end_step()
        metrics = rollout_metrics(drawn)
        samples = [sample for group in self.chosen for sample in group]
        for sample in samples:
            if not sample.failed:
                share = overlong_penalty(sample.chosen_in_all, config.max_new_tokens, config.overlong_share)
                sample.reward -= config.overlong_penalty * share
        apply_floors(samples)
        return samples, metrics | self.job.sampler.collect() | self._staleness(samples) | {
            "groups/trained": len(self.chosen)
        }

    def _staleness(self, samples: list[Sample]) -> dict[str, float]:
        """Collective. Over chosen tokens: how many steps the weights have taken since they drew each."""
        if not self.carrier:
            return {"staleness/mean": 0.0, "staleness/max": 0}
        mine = [row.tokens.versions[row.tokens.chosen] for row in rows_of(samples) if row.owner == world.rank()]
        ages = self.job.progress.step - torch.cat([torch.zeros(0, dtype=torch.int32), *mine])
        total, count = world.total(torch.tensor([ages.sum(), len(ages)])).tolist()
        (oldest,) = world.largest(max(ages.tolist(), default=0))
        carried = self.job.progress.carried
        return {"staleness/mean": total / max(1, count), "staleness/max": int(oldest), "groups/carried": carried}

    def _groups_that_teach(self) -> list[list[Sample]]:
        groups = [group for samples in self.drawn for group in groups_of(samples)]
        return list(filter(has_signal, groups)) if self.config.resample_rounds else groups
