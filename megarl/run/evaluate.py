"""Scores on the held-out prompts."""

from dataclasses import dataclass
from functools import partial

from megarl.config.settings import ResolvedConfig
from megarl.data.prompts import Prompts
from megarl.models.sharded import ShardedModel
from megarl.reporting.held_out import eval_metrics
from megarl.reporting.reporter import Reporter
from megarl.reward_types import RewardContext
from megarl.rewards.scorer import Scorer
from megarl.roles import TEACHER
from megarl.rollout.sampler import Sampler
from megarl.run.collect import reward_context
from megarl.run.job import Job
from megarl.runtime.offload import OffloadManager
from megarl.samples import Key, Sample
from megarl.training import distillation


@dataclass
class Examiner:
    """The parts of a job that an evaluation needs."""

    config: ResolvedConfig
    offload: OffloadManager
    sampler: Sampler
    scorer: Scorer
    reporter: Reporter
    teacher: ShardedModel | None

    def examine(self, held_out: Prompts, context: RewardContext) -> dict[str, float]:
        """Collective. With the same seeds each time, so that a change in the score comes from the weights."""
        config, phases, divergences = self.config, self.offload.phases, None
        samples = [
            Sample(Key(group=group, row=prompt.row, number=number, held_out=True), prompt)
            for group, prompt in enumerate(held_out)
            for number in range(config.eval_samples)
        ]
        temperature = config.temperature if config.eval_samples > 1 else 0.0
        with phases.timed("eval"), phases.untimed():
            self.offload.hand_to_engine()
            with phases.phase("rollout"):
                self.sampler.draw(samples, temperature, context.step, partial(self.scorer.begin, context=context))
            self.scorer.finish(samples, context)
            if self.teacher:
                with self.offload.using(TEACHER):
                    divergences = distillation.divergences(
                        self.teacher, samples, config.micro_batch_tokens, temperature or 1.0
                    )
        self.sampler.collect()  # the engines' figures are those of training
        self.reporter.keep_held_out(context.step, samples)
        self.reporter.keep_errors(context.step, samples)
        metrics = eval_metrics(samples, config.eval_samples, config.pass_reward, divergences)
        too_many = metrics["eval/reward/failures"] / len(samples) > config.max_reward_failures
        return metrics | {"eval/too_many_failures": int(too_many)}


def evaluate(job: Job) -> dict[str, float]:
    if job.prepared.held_out is None:
        return {}
    teacher = job.trainer.frozen.get(TEACHER)
    examiner = Examiner(job.config, job.offload, job.sampler, job.scorer, job.reporter, teacher)
    return examiner.examine(job.prepared.held_out, reward_context(job, "--eval-data", job.prepared.total_steps))
