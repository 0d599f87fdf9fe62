"""What surrounds the steps: evaluating, reporting and saving, each when it is due."""

from megarl.errors import RunError
from megarl.families.catalog import training_flops
from megarl.planning.estimate import GIB
from megarl.planning.timing import Timing
from megarl.planning.workload import Workload
from megarl.roles import POLICY
from megarl.run import best
from megarl.run.carry import Carrier
from megarl.run.evaluate import evaluate
from megarl.run.job import Job
from megarl.runtime import device, world
from megarl.samples import Sample, groups_of


def before_the_first_step(job: Job) -> None:
    baseline = evaluate(job) if job.progress.step == 0 else {}
    job.deadline.note(job.phases.collect())  # start-up is not part of the first step
    if baseline:
        job.reporter.log(0, job.prepared.total_steps, baseline)
        if best.is_held_out(job.config.keep_best):
            best.check_is_known(job.config.keep_best, baseline)


def after_a_step(job: Job, carrier: Carrier | None, samples: list[Sample], metrics: dict[str, float]) -> bool:
    """Returns whether there is time for another."""
    job.progress.step += 1
    step, finished = job.progress.step, job.prepared.finished
    if finished or _due(step, job.config.eval_every):
        metrics = metrics | evaluate(job)
    costs = _costs(job, metrics) | _predicted(job, samples, metrics)
    job.deadline.note(costs)
    job.reporter.log(step, job.prepared.total_steps, metrics | costs)
    job.reporter.keep(step, samples, metrics["groups/tied"])
    _check_it_learns(job)
    out_of_time = job.deadline.is_near()
    watched, metrics = job.config.keep_best, metrics | costs
    is_best = bool(watched) and best.note(watched, metrics, job.progress)
    could_be_known = "eval/length/mean" in metrics or not best.is_held_out(watched)
    never_seen = bool(watched) and could_be_known and not job.progress.best
    if finished or out_of_time or is_best or never_seen or _due(step, job.config.save_every):
        job.store.save(job.progress, carrier.stored() if carrier and carrier.groups else "")
    if never_seen:  # after the save, so that the step is not lost
        best.check_is_known(watched, metrics)
    return not out_of_time


def _check_it_learns(job: Job) -> None:
    limit = job.config.max_skipped_updates
    for role, learner in job.trainer.learners.items():
        never_learned = job.prepared.finished and learner.skipped and not learner.updates
        if limit and (learner.skipped >= limit or never_learned):
            raise RunError(
                f"The {role}'s gradient was not finite in {learner.skipped} updates in a row, so they were skipped and "
                "the run is stopped (--max-skipped-updates). Likely causes: too high a learning rate, weights that "
                "hold NaN or infinity, huge rewards or coefficients, or a faulty card (`megarl doctor --train`). "
                "No checkpoint was pruned meanwhile."
            )


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def _costs(job: Job, metrics: dict[str, float]) -> dict[str, float]:
    """Collective. The step's time, memory and traffic."""
    costs, estimate = job.phases.collect(), job.prepared.estimate
    for phase in estimate.stages[0]:
        costs[f"memory/predicted/{phase}_gib"] = estimate.expected(phase) / GIB
    costs["sync/bytes_received"] = int(world.largest(job.bridge.bytes_received)[0])
    tokens = metrics["tokens/prompt"] + metrics["tokens/response"]
    costs["speed/tokens_per_device_second"] = tokens / costs["time/step"] / world.size()
    if peak := device.peak_flops():
        work = training_flops(estimate.models[POLICY]) * metrics["tokens/trained"] * job.config.passes_per_step
        costs["speed/mfu"] = work / (costs["time/policy"] * peak * world.size())
    return costs


def _predicted(job: Job, samples: list[Sample], metrics: dict[str, float]) -> dict[str, float]:
    """For the lengths that the step had."""
    if not samples:
        return {}
    prompts = [len(group[0].prompt.ids) for group in groups_of(samples)]
    work = Workload.seen(prompts, [sample.length for sample in samples], metrics["tokens/trained"])
    phases = Timing(job.prepared.estimate, job.speeds, work).phases()
    return {f"time/predicted/{name}": seconds for name, seconds in phases.items()}
