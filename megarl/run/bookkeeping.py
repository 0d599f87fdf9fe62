"""What surrounds the steps: evaluating, reporting and saving, each when it is due."""

import copy
from collections.abc import Callable
from dataclasses import replace

from megarl.errors import RunError
from megarl.families.model_weights import training_flops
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


def before_the_first_step(job: Job, carrier: Carrier | None) -> bool:
    """Evaluates the starting model, or a resumed step that was saved before its evaluation.

    Returns whether there is time for a step.
    """
    baseline = evaluate(job) if job.progress.step == 0 else {}
    job.deadline.note(job.phases.collect())  # start-up is not part of the first step
    if baseline:
        job.reporter.log(0, job.prepared.total_steps, baseline)
        if best.is_held_out(job.config.keep_best):
            best.check_is_known(job.config.keep_best, baseline)
    return _report_and_save(job, _carried_text(carrier)) if job.progress.unreported else True


def before_the_updates(job: Job) -> None:
    """Waits for a checkpoint that is being written. From here on, a stop lets the step finish first."""
    job.saver.wait()
    job.stop.defer()


def after_a_step(job: Job, carrier: Carrier | None, samples: list[Sample], metrics: dict[str, float]) -> bool:
    """Counts the step as finished, then evaluates, reports and saves. Returns whether there is time for another."""
    job.progress.step += 1
    metrics = metrics | _costs(job, metrics) | _predicted(job, samples, metrics)
    job.reporter.keep(job.progress.step, samples, metrics["groups/tied"])
    if problem := _why_not_learning(job):
        job.reporter.log(job.progress.step, job.prepared.total_steps, metrics)
        if not any(job.progress.updates.values()):
            job.stop.save = lambda: ""  # nothing was learned, so the next start should have those prompts again
        raise RunError(problem)
    job.progress.unreported = metrics
    carried = _carried_text(carrier)
    job.saver.finish_step(carried)
    return _report_and_save(job, carried)


def _report_and_save(job: Job, carried: Callable[[], str]) -> bool:
    step, finished, metrics = job.progress.step, job.prepared.finished, job.progress.unreported
    if job.prepared.held_out is not None and (finished or _due(step, job.config.eval_every)):
        job.stop.allow()  # an evaluation may be long, and the next start can repeat it
        metrics = metrics | evaluate(job)
        metrics |= {name: max(cost, metrics.get(name, 0)) for name, cost in job.phases.collect().items()}
    job.stop.defer()
    job.deadline.note(metrics)
    job.reporter.log(step, job.prepared.total_steps, metrics)
    job.progress.unreported = {}
    watched = job.config.keep_best
    is_best = bool(watched) and best.note(watched, metrics, job.progress)
    job.saver.finish_step(carried)
    out_of_time, by_time = job.deadline.is_near(), job.saver.is_due_by_time()
    scheduled = finished or out_of_time or is_best or _due(step, job.config.save_every)
    if scheduled or by_time:
        job.saver.begin(interim=not scheduled)
    job.stop.allow()
    if finished or out_of_time or not job.saver.in_background:
        job.saver.wait()
    if watched and not job.progress.best and ("eval/length/mean" in metrics or not best.is_held_out(watched)):
        best.check_is_known(watched, metrics)
    return not out_of_time


def _carried_text(carrier: Carrier | None) -> Callable[[], str]:
    """Returns a collective that gives the carried groups as they are now, however far they have got by then.

    A turn that grows gets new tensors, so no token is copied here.
    """
    if not carrier or not carrier.groups:
        return lambda: ""
    frozen = copy.copy(carrier)
    frozen.groups = [
        replace(group, histories=[[copy.copy(turn) for turn in history] for history in group.histories])
        for group in carrier.groups
    ]
    return frozen.stored


def _why_not_learning(job: Job) -> str:
    limit = job.config.max_skipped_updates
    for role, learner in job.trainer.learners.items():
        never_learned = job.prepared.finished and learner.skipped and not learner.updates
        if limit and (learner.skipped >= limit or never_learned):
            return (
                f"The {role}'s gradient was not finite in {learner.skipped} updates in a row, so they were skipped and "
                "the run is stopped (--max-skipped-updates). Likely causes: too high a learning rate, weights that "
                "hold NaN or infinity, huge rewards or coefficients, or a faulty card (`megarl doctor --train`). "
                "No checkpoint was pruned meanwhile, and --resume-from with a new --out goes back to an earlier one."
            )
    return ""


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
