"""When checkpoints are written, and the thread that writes them."""

import copy
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

import torch

from megarl import console
from megarl.checkpoint.manifest import Progress
from megarl.errors import RunError
from megarl.run.store import Store
from megarl.runtime import device, world
from megarl.runtime.phases import Phases
from megarl.runtime.stopping import Stop

MAX_DELAY_SHARE = 1 / 20  # of the run's time, which saves by time may hold it up for
ANSWER_SECONDS = 60  # for every rank to join the last save


def save_interval(save_minutes: float, delay_seconds: float) -> float:
    """Seconds from one save to the next by time, if the last held the run up for `delay_seconds`."""
    return max(60 * save_minutes, delay_seconds / MAX_DELAY_SHARE)


@dataclass(frozen=True)
class Snapshot:
    """What a checkpoint holds beside its tensors, as it was when a step finished."""

    progress: Progress
    carried: Callable[[], str]  # collective; the text of the carried groups, on rank 0


class Saver:
    """Writes the last finished step, at any time before the next one's updates.

    Every write runs on one thread, whose collectives have a group of their own. Every rank gives it the same writes in
    the same order. The main thread calls `wait` before an update, which is all that changes what a write reads.
    """

    def __init__(self, store: Store, progress: Progress, phases: Phases, stop: Stop) -> None:
        self.store, self.progress, self.phases, self.stop = store, progress, phases, stop
        self.in_background = store.config.optimizer_offload == "on"
        self._thread = ThreadPoolExecutor(1, "checkpoint", initializer=_start_thread)
        self._snapshot: Snapshot | None = None
        self._writing: Future[None] | None = None
        self._write_error: Exception | None = None
        self._saved_step = progress.step
        self._saved_at = time.monotonic()
        self._delay_seconds = 0.0 if self.in_background else progress.save_seconds
        stop.save = self._save_before_stopping

    def finish_step(self, carried: Callable[[], str]) -> None:
        """Makes the present progress the one to save. The next rollout will move it on."""
        trainer = self.store.trainer
        self.progress.kl_coef = trainer.kl_coef
        self.progress.updates = self._update_counts()
        self._snapshot = Snapshot(copy.deepcopy(self.progress), carried)

    def is_due_by_time(self) -> bool:
        """Collective, by rank 0's clock."""
        minutes = self.store.config.save_minutes
        interval = save_interval(minutes, self._delay_seconds)
        return world.on_first(lambda: minutes > 0 and time.monotonic() - self._saved_at >= interval)

    def begin(self, interim: bool) -> None:
        """Collective, while a stop is deferred. Begins to write the last finished step."""
        assert self._snapshot
        self._writing = self._thread.submit(self._write, self._snapshot, interim)
        self._saved_at = time.monotonic()
        world.barrier()  # so that no rank's last save is queued ahead of this one

    def wait(self) -> None:
        """Returns when nothing is being written, or raises what the write raised."""
        if writing := self._writing:
            self._writing = None
            started = time.monotonic()
            with self.phases.timed("save"):
                writing.result()
            self._delay_seconds = time.monotonic() - started

    def close(self) -> None:
        self._thread.shutdown()

    def _update_counts(self) -> dict[str, int]:
        return {role.name: learner.updates for role, learner in self.store.trainer.learners.items()}

    def _write(self, snapshot: Snapshot, interim: bool) -> None:
        try:
            self.store.save(snapshot.progress, snapshot.carried(), interim)
        except Exception as error:
            self._write_error = error
            raise
        self.progress.save_seconds = snapshot.progress.save_seconds
        self._saved_step = snapshot.progress.step

    def _save_before_stopping(self) -> str:
        return self._thread.submit(self._write_last_step).result()

    def _write_last_step(self) -> str:
        if self._write_error and self._writing:
            raise self._write_error
        if self._write_error:  # the main thread has raised it, and the same write would fail again
            return ""
        world.check_all_answer(ANSWER_SECONDS)
        snapshot, counts = self._snapshot, self._update_counts()
        finished = snapshot.progress if snapshot else Progress(step=self._saved_step)
        steps, unchanged = zip(*world.everyones((finished.step, counts == finished.updates)), strict=True)
        if max(steps) == self._saved_step:
            return f"Step {finished.step}, the last that finished, is saved already." if finished.step else ""
        if not snapshot or len(set(steps)) > 1 or not all(unchanged):
            raise RunError("the next one's updates had begun.")
        with suppress(OSError):  # the terminal may be gone
            console.say(f"Saving step {finished.step} before stopping.")
        self._write(snapshot, interim=True)
        return f"Saved step {finished.step}."


def _start_thread() -> None:
    world.use_background_group()
    if device.is_gpu():  # the main thread's stream may wait for ever on a rank that has raised
        torch.cuda.set_device(device.current())
        torch.cuda.set_stream(torch.cuda.Stream(device.current()))
