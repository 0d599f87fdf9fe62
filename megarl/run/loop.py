"""The algorithm. Every rank runs it."""

from megarl.algorithms.schedules import Rates, learning_rates
from megarl.run.bookkeeping import after_a_step, before_the_first_step, before_the_updates
from megarl.run.collect import Collection, carrier_for
from megarl.run.job import Job
from megarl.samples import Sample
from megarl.training.trainer import Trainer


def run(job: Job) -> None:
    """Train until the run is finished, or until it is time to save before the deadline."""
    config, progress = job.config, job.progress
    sync_weights(job)
    carrier = carrier_for(job)  # with --max-staleness, it keeps unfinished episodes for later steps
    in_time = before_the_first_step(job, carrier)
    while in_time and not job.prepared.finished:
        with job.phases.timed("step"):
            collection = Collection(job, carrier)
            for round_ in collection.rounds():  # one, unless groups with equal rewards are replaced
                round_.generate()
                round_.score()
            samples, metrics = collection.finish()
            rates = learning_rates(config, progress.step + 1, progress.schedule_steps, config.critic_warmup)
            before_the_updates(job)
            with job.phases.timed("train"):
                metrics |= learn(job.trainer, samples, rates, progress.step)
            sync_weights(job)
        in_time = after_a_step(job, carrier, samples, metrics)  # evaluate, report and save when due


def learn(trainer: Trainer, samples: list[Sample], rates: Rates, version: int = 0) -> dict[str, float]:
    """A pass that the algorithm has no use for does nothing."""
    lesson = trainer.pack(samples, version)
    trainer.reference_logprobs(lesson)
    trainer.teacher_logprobs(lesson)
    trainer.old_logprobs(lesson)
    trainer.critic_values(lesson)
    metrics = trainer.advantages(lesson)
    metrics |= trainer.update_critic(lesson, rates.critic)
    return metrics | trainer.update_policy(lesson, rates.policy)


def sync_weights(job: Job) -> None:
    """Stream the policy's shards into vLLM, and give it the GPU."""
    job.offload.hand_to_engine()
