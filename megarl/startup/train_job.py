"""A training job from start to end: check, prepare, loop, export."""

from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from megarl import console
from megarl.checkpoint.run_folder import RunFolder, write_atomically
from megarl.config.loading import load_config
from megarl.reporting import records
from megarl.runtime import failure
from megarl.runtime.ranks import RankGroup
from megarl.runtime.stopping import Stop
from megarl.startup import branch, preflight
from megarl.startup.config_warnings import config_warnings
from megarl.startup.job_plan import plan_training
from megarl.startup.model_specs import within_context
from megarl.startup.overview import overview
from megarl.startup.preparation import Prepared, prepare
from megarl.startup.process_setup import job_process

if TYPE_CHECKING:
    from megarl.startup.build_loop import MakeCallbacks

HELD_OUT = {"reward": "eval/reward/mean", "loss": "eval/loss", "accuracy": "eval/accuracy"}


def launch(given: dict[str, Any], make_callbacks: "MakeCallbacks | None" = None) -> Path:
    """Returns the run folder. `make_callbacks` is called once the models are built."""
    config, problems = load_config(branch.with_inherited_settings(given), required=("model", "data", "reward", "out"))
    folder = RunFolder(Path(config.out).expanduser())
    with job_process(config) as (ranks, cleanup, log_in):
        inputs = preflight.check(config, problems, ranks)
        config = within_context(config, inputs.models.architectures.values())
        estimate = plan_training(config, inputs.models.architectures, ranks)
        if config.resume_from and not folder.steps():  # before --out is made, which might be inside the other run
            ranks.run_on_first(lambda: branch.origin(config.resume_from, folder.path))
        ranks.run_on_first(folder.lock)
        cleanup.callback(folder.unlock)
        unseen = f"Not every node sees --out {folder.path}. Put it on a shared file system."
        ranks.raise_problems([] if folder.path.is_dir() else [unseen])
        log_in(folder.path)
        prepared = prepare(inputs, estimate, folder, ranks)
        if prepared.length.finished and ranks.run_on_first(lambda: folder.status == "finished" and bool(folder.result)):
            more = "Every prompt has retired." if prepared.progress.is_dry else "A larger --steps carries on."
            console.say(f"{folder.path} has finished its {prepared.progress.step} steps. {more}")
        else:
            with failure.together(
                ranks, lambda: folder.set_status("failed"), lambda: folder.set_status("paused")
            ) as stop:
                _announce(prepared, config_warnings(given, config, prepared), ranks)
                _train(prepared, stop, ranks, cleanup, make_callbacks)
    return folder.path


def _prepare_records(prepared: Prepared) -> list[str]:
    """Leaves the folder's records as they were at the checkpoint. Returns a message on work that is done again."""
    path = prepared.folder.path
    step = prepared.progress.step
    checkpoint = prepared.checkpoint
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


def _announce(prepared: Prepared, warnings: list[str], ranks: RankGroup) -> None:
    """Marks the folder as running, stores the settings, and prints the overview."""
    folder = prepared.folder
    ranks.run_on_first(lambda: folder.set_status("running"))
    warnings = ranks.run_on_first(lambda: _prepare_records(prepared)) + warnings
    reusable = prepared.config.replace(deadline=0.0, accept_changes=False)  # these hold for one start only
    ranks.run_on_first(
        lambda: write_atomically(folder.path / "config.yaml", yaml.safe_dump(reusable.plain(), sort_keys=False))
    )
    console.say(overview(prepared))
    for warning in warnings:
        console.warn(warning)


def _train(
    prepared: Prepared, stop: Stop, ranks: RankGroup, cleanup: ExitStack, make_callbacks: "MakeCallbacks | None"
) -> None:
    from megarl.startup.build_loop import build_loop  # these import Megatron's layers, which need the device first
    from megarl.startup.build_offline_loop import build_offline_loop

    folder = prepared.folder
    progress = prepared.progress
    first_step = progress.step
    with folder.explaining_damage():
        build = build_offline_loop if prepared.config.is_offline else build_loop
        loop = build(prepared, stop, ranks, cleanup, make_callbacks)
    if loop is None:
        ranks.run_on_first(lambda: folder.set_status("paused"))
        console.say(
            "Kept the reference log-probs so far, and stopped before the deadline. The same command carries on."
        )
        return
    loop.run()
    # Exporting takes time too.
    if not prepared.length.finished or (progress.step > first_step and loop.bookkeeper.deadline.is_near()):
        stop.defer()
        ranks.run_on_first(lambda: folder.set_status("paused"))
        console.say(f"Saved step {progress.step} and stopped before the deadline. The same command carries on.")
        return
    loop.callbacks.before_export()
    written = loop.bookkeeper.saver.checkpointer.export(merge_lora=prepared.config.lora_export == "merged")
    stop.defer()
    ranks.run_on_first(lambda: folder.set_status("finished"))
    rows = records.read(folder.path / "metrics.jsonl")
    of_tasks = {f"reward of {task.name}": f"eval/task/{task.name}/reward/mean" for task in prepared.config.tasks}
    for name, metric in (HELD_OUT | of_tasks).items():
        if len(scores := [row[metric] for row in rows if row.get(metric) is not None]) > 1:
            console.say(f"Held-out {name}: {scores[0]:.3f} before, {scores[-1]:.3f} after.")
    if best := progress.best:
        console.say(f"The best {best['metric']}, {best['value']:.4g}, is in {folder.checkpoint(best['step'])}.")
    console.say(f"Finished. The model is in {' and '.join(map(str, written))}.")
