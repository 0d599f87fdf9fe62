"""When checkpoints are written, and the thread that writes them."""

import copy
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

from megarl import console
from megarl.checkpoint.manifest import Progress
from megarl.errors import RunError
from megarl.run.checkpointer import Checkpointer
from megarl.runtime import device
from megarl.runtime.phase_timers import Phases
from megarl.runtime.ranks import RankGroup
from megarl.runtime.stopping import Stop

MAX_DELAY_SHARE = 1 / 20  # of the run's time, which saves by time may hold it up for
ANSWER_SECONDS = 60  # for every rank to join the last save

Files = Callable[[RankGroup], dict[str, str]]  # collective; a checkpoint's further files by name, on rank 0


def save_interval(save_minutes: float, delay_seconds: float) -> float:
    """Seconds from one save to the next by time, if the last held the run up for `delay_seconds`."""
    return max(60 * save_minutes, delay_seconds / MAX_DELAY_SHARE)


@dataclass(frozen=True)
class Snapshot:
    """What a checkpoint holds beside its tensors, as it was when a step finished."""

    progress: Progress
    files: Files


class AsyncSaver:
    """Writes the last finished step, at any time before the next one's updates.

    Every write runs on one thread, whose collectives have a group of their own. Every rank gives it the same writes in
    the same order. The main thread calls `wait` before an update, which is all that changes what a write reads.
    """

    def __init__(
        self,
        checkpointer: Checkpointer,
        progress: Progress,
        snapshot_files: Callable[[], Files],
        phases: Phases,
        stop: Stop,
        ranks: RankGroup,
        *,
        save_minutes: float,
        in_background: bool,
    ) -> None:
        self.checkpointer = checkpointer
        self.progress = progress
        self.snapshot_files = snapshot_files
        self.phases = phases
        self.ranks = ranks
        self.save_minutes = save_minutes
        self.in_background = in_background
        self._thread_ranks = ranks.in_background()
        # The main thread's stream may wait for ever on a rank that has raised.
        self._thread = ThreadPoolExecutor(1, "checkpoint", initializer=device.use_own_stream)
        self._snapshot: Snapshot | None = None
        self._writing: Future[None] | None = None
        self._write_error: Exception | None = None
        self._saved_step = progress.step
        self._saved_at = time.monotonic()
        self._delay_seconds = 0.0 if self.in_background else progress.save_seconds
        stop.save = self._save_before_stopping

    def take_snapshot(self) -> None:
        """Makes the present progress the one to save. The next rollout will move it on."""
        self.progress.updates = self.checkpointer.update_counts
        self._snapshot = Snapshot(copy.deepcopy(self.progress), self.snapshot_files())

    def is_due_by_time(self) -> bool:
        """Collective, by rank 0's clock."""
        interval = save_interval(self.save_minutes, self._delay_seconds)
        return self.ranks.run_on_first(lambda: self.save_minutes > 0 and time.monotonic() - self._saved_at >= interval)

    def begin(self, interim: bool) -> None:
        """Collective, while a stop is deferred. Begins to write the last finished step."""
        assert self._snapshot
        self._writing = self._thread.submit(self._write, self._snapshot, interim)
        self._saved_at = time.monotonic()
        self.ranks.barrier()  # so that no rank's last save is queued ahead of this one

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

    def _write(self, snapshot: Snapshot, interim: bool) -> None:
        try:
            self.checkpointer.save(snapshot.progress, snapshot.files(self._thread_ranks), interim, self._thread_ranks)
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
        self._thread_ranks.monitored_barrier(ANSWER_SECONDS)
        snapshot = self._snapshot
        counts = self.checkpointer.update_counts
        finished = snapshot.progress if snapshot else Progress(step=self._saved_step)
        steps, unchanged = zip(*self._thread_ranks.all_gather((finished.step, counts == finished.updates)), strict=True)
        if max(steps) == self._saved_step:
            return f"Step {finished.step}, the last that finished, is saved already." if finished.step else ""
        if not snapshot or len(set(steps)) > 1 or not all(unchanged):
            raise RunError("the next one's updates had begun.")
        with suppress(OSError):  # the terminal may be gone
            console.say(f"Saving step {finished.step} before stopping.")
        self._write(snapshot, interim=True)
        return f"Saved step {finished.step}."
