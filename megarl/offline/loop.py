"""The loop of supervised training, DPO and reward models. Every rank runs it."""

from collections.abc import Callable
from dataclasses import dataclass

from megarl.offline.batch import ExampleBatch, pack_examples
from megarl.offline.example_stream import ExampleStream
from megarl.offline.update import Metrics, OfflineUpdater, Reference
from megarl.run.bookkeeping import Bookkeeper
from megarl.run.callbacks import Callbacks
from megarl.runtime.phase_timers import Phases


@dataclass(frozen=True)
class OfflineLoop:
    stream: ExampleStream
    updater: OfflineUpdater
    reference: Reference | None
    learning_rate: Callable[[int], float]  # of a step
    log_batch: Callable[[int, list[int]], None]
    step_costs: Callable[[ExampleBatch, Metrics], Metrics]  # time and memory
    bookkeeper: Bookkeeper
    phases: Phases
    callbacks: Callbacks

    def run(self) -> None:
        """Trains until the run is finished, or until it is time to save before the deadline."""
        read = self.stream.examples.__getitem__
        for step in self.bookkeeper.steps():
            with self.phases.timed("step"):
                numbers = self.stream.take()
                batch = pack_examples(read, numbers, self.updater.trainer, are_pairs=self.updater.method != "sft")
                self.bookkeeper.before_updates()
                self.callbacks.before_batch(numbers, step)
                metrics = self.updater.update(batch, self.learning_rate(step), self.reference, wait=False)
            metrics |= self.step_costs(batch, metrics)
            self.log_batch(step, numbers)
            self.bookkeeper.finish_step(metrics)  # evaluates, reports and saves when due
