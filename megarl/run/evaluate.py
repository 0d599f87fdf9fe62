"""Scores on the held-out prompts."""

from megarl.reporting.metrics import eval_metrics
from megarl.run.collect import WholeRound, reward_context
from megarl.run.job import Job
from megarl.samples import Key, Sample


def evaluate(job: Job) -> dict[str, float]:
    """With the same seeds each time, so that a change in the score comes from the weights."""
    config, held_out = job.config, job.prepared.held_out
    if held_out is None:
        return {}
    samples = [
        Sample(Key(group=group, row=prompt.row, number=number, held_out=True), prompt)
        for group, prompt in enumerate(held_out)
        for number in range(config.eval_samples)
    ]
    temperature = config.temperature if config.eval_samples > 1 else 0.0
    round_ = WholeRound(job, samples, temperature, reward_context(job, "--eval-data", job.prepared.total_steps))
    with job.phases.timed("eval"), job.phases.untimed():
        round_.generate()
        round_.score()
    job.sampler.collect()  # the engines' figures are those of training
    return eval_metrics(samples, config.eval_samples, config.pass_reward)
