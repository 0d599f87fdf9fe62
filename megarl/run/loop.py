"""The training loop. Every rank runs it."""

from megarl.run.job import Job


def run(job: Job) -> None:
    """Train until the run is finished, or until it is time to save before the deadline."""
    config, progress, plan = job.config, job.progress, job.prepared

    job.residency.hand_to_engine()
    baseline = job.evaluate() if progress.step == 0 else {}
    job.costs({})  # start-up is not part of the first step
    if baseline:
        job.reporter.log(0, plan.total_steps, baseline)

    while not plan.finished:
        step = progress.step + 1
        with job.phases.timed("step"):
            samples, metrics = job.collect(step)  # generate with vLLM, and score
            with job.phases.timed("train"):
                metrics |= job.trainer.step(samples, step, progress.schedule_steps)  # learn with Megatron
            job.residency.hand_to_engine()  # stream the new weights back
        progress.step = step

        if plan.finished or _due(step, config.eval_every):
            metrics |= job.evaluate()
        job.reporter.log(step, plan.total_steps, metrics | job.costs(metrics))
        job.reporter.keep(step, samples, metrics["groups/tied"])

        out_of_time = job.out_of_time()
        if plan.finished or out_of_time or _due(step, config.save_every):
            job.store.save(progress)
        if out_of_time:
            return


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
