"""What surrounds a loop's steps: counting, evaluating, reporting and saving, each when it is due."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from megarl.config.run import RunSettings
from megarl.errors import RunError
from megarl.reporting.metrics_log import MetricsLog
from megarl.run import best_checkpoint
from megarl.run.async_saver import AsyncSaver
from megarl.run.deadline import Deadline
from megarl.run.length import RunLength
from megarl.runtime.phase_timers import Phases
from megarl.runtime.ranks import RankGroup
from megarl.runtime.stopping import Stop
from megarl.training.trainer import Trainer

Metrics = dict[str, float]


@dataclass
class Bookkeeper:
    """Every call is collective."""

    settings: RunSettings
    length: RunLength
    trainers: list[Trainer]  # those that train
    evaluate: Callable[[], Metrics] | None
    reporter: MetricsLog
    saver: AsyncSaver
    deadline: Deadline
    stop: Stop
    phases: Phases
    ranks: RankGroup
    out_of_time: bool = False

    def steps(self) -> Iterator[int]:
        """Yields each step's number, until the run is finished or must stop for the deadline.

        Before the first it evaluates the starting model, or a resumed step that was saved before its evaluation.
        """
        progress = self.length.progress
        baseline = self.evaluate() if self.evaluate and progress.step == 0 else {}
        self.deadline.note(self.phases.collect(self.ranks))  # start-up is not part of the first step
        if baseline:
            self.reporter.log_metrics(0, self.length.total_steps, baseline)
            if best_checkpoint.is_held_out(self.settings.keep_best):
                best_checkpoint.check_is_known(self.settings.keep_best, baseline)
        if progress.unreported:
            self._report_and_save()
        while not self.out_of_time and not self.length.finished:
            yield progress.step + 1

    def before_updates(self) -> None:
        """Waits for a checkpoint that is being written. From here on, a stop lets the step finish first."""
        self.saver.wait()
        self.stop.defer()

    def finish_step(self, metrics: Metrics) -> None:
        """Counts the step as finished, and then evaluates, reports and saves."""
        progress = self.length.progress
        progress.step += 1
        if problem := self._why_not_learning():
            self.reporter.log_metrics(progress.step, self.length.total_steps, metrics)
            if not any(progress.updates.values()):
                self.stop.save = lambda: ""  # nothing was learned, so the next start should have those prompts again
            raise RunError(problem)
        progress.unreported = metrics
        self.saver.take_snapshot()
        self._report_and_save()

    def _report_and_save(self) -> None:
        progress = self.length.progress
        finished = self.length.finished
        metrics = progress.unreported
        if self.evaluate and (finished or _is_due(progress.step, self.settings.eval_every)):
            self.stop.allow()  # an evaluation may be long, and the next start can repeat it
            metrics = metrics | self.evaluate()
            metrics |= {name: max(cost, metrics.get(name, 0)) for name, cost in self.phases.collect(self.ranks).items()}
        self.stop.defer()
        self.deadline.note(metrics)
        self.reporter.log_metrics(progress.step, self.length.total_steps, metrics)
        progress.unreported = {}
        watched = self.settings.keep_best
        is_best = bool(watched) and best_checkpoint.note(watched, metrics, progress)
        self.saver.take_snapshot()
        self.out_of_time = self.deadline.is_near()
        by_time = self.saver.is_due_by_time()
        scheduled = finished or self.out_of_time or is_best or _is_due(progress.step, self.settings.save_every)
        if scheduled or by_time:
            self.saver.begin(interim=not scheduled)
        self.stop.allow()
        if finished or self.out_of_time or not self.saver.in_background:
            self.saver.wait()
        was_evaluated = any(name.startswith("eval/") for name in metrics)
        if watched and not progress.best and (was_evaluated or not best_checkpoint.is_held_out(watched)):
            best_checkpoint.check_is_known(watched, metrics)

    def _why_not_learning(self) -> str:
        for trainer in self.trainers:
            optimizer = trainer.optimizer
            limit = optimizer.settings.max_skipped_updates
            never_learned = self.length.finished and optimizer.skipped and not optimizer.updates
            if limit and (optimizer.skipped >= limit or never_learned):
                return (
                    f"The {trainer.role}'s gradient was not finite in {optimizer.skipped} updates in a row, so "
                    "they were skipped and the run is stopped (--max-skipped-updates). Likely causes: too high a "
                    "learning rate, weights that hold NaN or infinity, huge rewards or coefficients, or a faulty card "
                    "(`megarl doctor --train`). No checkpoint was pruned meanwhile, and --resume-from with a new --out "
                    "goes back to an earlier one."
                )
        return ""


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
