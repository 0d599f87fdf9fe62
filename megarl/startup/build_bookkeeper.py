"""Wire together what surrounds the steps of every loop: checkpoints, the deadline, evaluation and reporting."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from megarl.reporting.metrics_log import MetricsLog
from megarl.run.async_saver import AsyncSaver, Files
from megarl.run.bookkeeping import Bookkeeper, Metrics
from megarl.run.checkpointer import Checkpointer
from megarl.run.deadline import Deadline, allocation_end
from megarl.runtime.phase_timers import Phases
from megarl.runtime.ranks import RankGroup
from megarl.runtime.stopping import Stop
from megarl.startup.preparation import Prepared
from megarl.training.trainer import Trainer


def restored_checkpointer(prepared: Prepared[Any], trained: list[Trainer]) -> Checkpointer:
    """Returns the run's checkpointer, after giving the optimizers the state that the job begins from."""
    checkpointer = Checkpointer(prepared.folder, trained, prepared.config.keep_checkpoints)
    if prepared.checkpoint:
        checkpointer.restore_optimizers(prepared.checkpoint, prepared.progress)
    return checkpointer


def build_deadline(prepared: Prepared[Any], ranks: RankGroup) -> Deadline:
    end = prepared.config.deadline or ranks.run_on_first(allocation_end)
    return Deadline(end, prepared.progress, prepared.estimate.checkpoint_bytes, ranks)


def build_bookkeeper(
    prepared: Prepared[Any],
    checkpointer: Checkpointer,
    snapshot_files: Callable[[], Files],
    evaluate: Callable[[], Metrics] | None,
    log: MetricsLog,
    phases: Phases,
    stop: Stop,
    ranks: RankGroup,
    cleanup: ExitStack,
) -> Bookkeeper:
    config = prepared.config
    saver = AsyncSaver(
        checkpointer,
        prepared.progress,
        snapshot_files,
        phases,
        stop,
        ranks,
        save_minutes=config.save_minutes,
        in_background=config.optimizer_offload == "on",
    )
    cleanup.callback(saver.close)
    deadline = build_deadline(prepared, ranks)
    trained = checkpointer.trainers
    return Bookkeeper(config, prepared.length, trained, evaluate, log, saver, deadline, stop, phases, ranks)
