"""A training job from start to end: check, prepare, loop, export."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from megarl import console
from megarl.checkpoint.run_folder import RunFolder, write_atomically
from megarl.config.credentials import hiding_credentials
from megarl.config.loading import load_config
from megarl.reporting import records
from megarl.runtime import device, failure, stopping, world
from megarl.startup import branch, preflight
from megarl.startup.config_warnings import config_warnings
from megarl.startup.overview import overview
from megarl.startup.preparation import Prepared, plan_memory, prepare

if TYPE_CHECKING:
    from megarl.run.job import Job


def launch(given: dict[str, Any], watch: Callable[["Job"], None] = lambda job: None) -> Path:
    """`watch` is given the job once it is built, before its first step. The doctor and the benchmarks use it."""
    config, problems = load_config(branch.with_inherited_settings(given), required=("model", "data", "reward", "out"))
    folder = RunFolder(Path(config.out).expanduser())
    with hiding_credentials(dict(config)), console.diverted() as log_to, ExitStack() as cleanup:
        cleanup.enter_context(stopping.ending_with_the_launcher())
        world.start(config.timeout_minutes, config.save_timeout_minutes)
        device.select(world.local_rank())
        inputs = preflight.check(config, problems)
        estimate = plan_memory(config, inputs)
        if config.resume_from and not folder.steps():  # before --out is made, which might be inside the other run
            world.on_first(lambda: branch.origin(config.resume_from, folder.path))
        world.on_first(folder.lock)
        cleanup.callback(folder.unlock)
        _check_shared(folder)
        log_to(folder.path / "logs" / f"rank_{world.rank()}.log")
        prepared = prepare(inputs, estimate, folder)
        if prepared.finished and world.on_first(lambda: folder.status == "finished" and bool(folder.result)):
            console.say(f"{folder.path} has finished its {prepared.progress.step} steps. A larger --steps carries on.")
        else:
            with failure.together(lambda: folder.set_status("failed"), lambda: folder.set_status("paused")) as stop:
                _train(prepared, config_warnings(given, config, prepared), stop, cleanup, watch)
    return folder.path


def _check_shared(folder: RunFolder) -> None:
    problem = f"Not every node sees --out {folder.path}. Put it on a shared file system."
    world.agree([] if folder.path.is_dir() else [problem])


def _prepare_records(prepared: Prepared) -> list[str]:
    """Leaves the folder's records as they were at the checkpoint. Returns what to say of work that is done again."""
    path, step, checkpoint = prepared.folder.path, prepared.progress.step, prepared.checkpoint
    metrics = path / "metrics.jsonl"
    reached = max((row["step"] for row in records.read(metrics)), default=0)
    aside = records.set_aside(path, step + 1 if step else 0)
    if checkpoint and checkpoint.parent != prepared.folder.checkpoints:
        branch.copy_history(checkpoint, step, path)
    if prepared.progress.unreported:  # its line is written after its evaluation
        records.keep_up_to(metrics, step - 1)
    if not aside or reached <= step:
        return []
    saved = f"its last checkpoint is of step {step}" if step else "has no checkpoint"
    return [
        f"{path} had reached step {reached}, but {saved}, so it begins again at step {step + 1}. "
        f"The earlier records are kept in {aside}."
    ]


def _train(
    prepared: Prepared, warnings: list[str], stop: stopping.Stop, cleanup: ExitStack, watch: Callable[["Job"], None]
) -> None:
    from megarl.run import loop  # these import Megatron's layers, which need the device to be chosen first
    from megarl.startup.build import build_job

    folder, progress, first_step = prepared.folder, prepared.progress, prepared.progress.step
    world.on_first(lambda: folder.set_status("running"))
    warnings = world.on_first(lambda: _prepare_records(prepared)) + warnings
    reusable = prepared.config.replace(deadline=0.0, accept_changes=False)  # these hold for one start only
    world.on_first(
        lambda: write_atomically(folder.path / "config.yaml", yaml.safe_dump(reusable.plain(), sort_keys=False))
    )
    console.say(overview(prepared))
    for warning in warnings:
        console.warn(warning)
    with folder.explaining_damage():
        job = build_job(prepared, stop)
    cleanup.callback(job.close)
    watch(job)
    loop.run(job)
    if not prepared.finished or (progress.step > first_step and job.deadline.is_near()):  # exporting takes time too
        stop.defer()
        world.on_first(lambda: folder.set_status("paused"))
        console.say(f"Saved step {progress.step} and stopped before the deadline. The same command carries on.")
        return
    written = job.store.export()
    stop.defer()
    world.on_first(lambda: folder.set_status("finished"))
    scores = [
        row["eval/reward/mean"]
        for row in records.read(folder.path / "metrics.jsonl")
        if row.get("eval/reward/mean") is not None
    ]
    if len(scores) > 1:
        console.say(f"Held-out reward: {scores[0]:.3f} before, {scores[-1]:.3f} after.")
    if best := progress.best:
        console.say(f"The best {best['metric']}, {best['value']:.4g}, is in {folder.checkpoint(best['step'])}.")
    console.say(f"Finished. The model is in {' and '.join(map(str, written))}.")
