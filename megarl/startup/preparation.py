"""From checked inputs and a plan to a job that can start: the run folder, the data and the weights' files."""

import hashlib
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from megarl import console
from megarl.algorithms.schedules import learning_rates
from megarl.checkpoint.manifest import Manifest, Progress
from megarl.checkpoint.run_folder import RunFolder
from megarl.config.root_config import Config, ResolvedConfig
from megarl.config.tasks import UNNAMED
from megarl.data.example_set import Examples
from megarl.data.prompts import Prompts
from megarl.data.task_mix import TaskMix
from megarl.errors import UsageError, collecting
from megarl.families.model_weights import parameter_count
from megarl.planning.auto_settings import resolved_config
from megarl.planning.estimate import Estimate, item_size
from megarl.roles import CRITIC, POLICY, REFERENCE, TEACHER, Role
from megarl.run.length import RunLength
from megarl.runtime.ranks import RankGroup
from megarl.startup import branch, stored_run_migration
from megarl.startup.model_specs import warn_of_unsharded_rewards
from megarl.startup.preflight import Inputs
from megarl.startup.resume_checks import check_continues, check_same_method, fingerprint_key, keep_unchanged_tasks
from megarl.startup.tis_default import with_tis_cap
from megarl.startup.tokenization import tokenized, tokenized_examples
from megarl.weights.sources import Source
from megarl.weights.validation import has_tower

_DECIDE_THE_ORDER = ("seed", "shuffle", "max_tokens")


@dataclass
class Prepared[Data: (dict[str, Prompts], Examples)]:
    config: ResolvedConfig
    inputs: Inputs
    estimate: Estimate
    folder: RunFolder
    sources: dict[Role, Source]
    fingerprints: dict[str, str]
    progress: Progress
    train_data: Data  # prompts are by task
    held_out: Data | None
    checkpoint: Path | None = None  # the one that the job begins from
    mix: TaskMix | None = None

    @property
    def length(self) -> RunLength:
        """An epoch has as many prompts as all tasks have rows. A task with no data counts only if none has any."""
        config = self.config
        if not self.mix:
            return RunLength(config, self.progress, len(self.train_data), config.batch_size)
        rows = sum(len(self.mix.streams[name].prompts) for name, task in config.by_task.items() if task.data)
        return RunLength(config, self.progress, rows or config.prompts_per_step, config.prompts_per_step)


def prepare(inputs: Inputs, estimate: Estimate, folder: RunFolder, ranks: RankGroup) -> Prepared[Any]:
    """Collective. Finds where the run begins, and readies its data and weights. The folder must be locked."""
    config = resolved_config(estimate)
    files = inputs.models.files
    checkpoint, manifest = ranks.run_on_first(lambda: _open_checkpoint(config, inputs, folder))
    if not config.is_offline:
        config = with_tis_cap(config, inputs, manifest)
    warn_of_unsharded_rewards(config, inputs.models)
    sources = open_weights(inputs, manifest.fingerprints if manifest else {}, ranks)
    fingerprints = ranks.run_on_first(lambda: files[POLICY].fingerprints("model", sources[POLICY]))
    for name, task in inputs.tasks.items():
        texts = repr((task.template.system, task.template.custom))
        fingerprints[fingerprint_key("template", name)] = hashlib.sha256(texts.encode()).hexdigest()
        fingerprints[fingerprint_key("data", name)] = (
            task.data["--data"][1].fingerprint if "--data" in task.data else ""
        )
    if config.has_critic and config.lora_rank:  # its frozen weights are not in the checkpoint
        fingerprints |= ranks.run_on_first(lambda: files[CRITIC].fingerprints("critic", sources[CRITIC]))
    for role, given in ((REFERENCE, config.reference_model), (TEACHER, config.teacher_model)):
        fingerprints[role.name] = ""
        if given:
            fingerprints |= ranks.run_on_first(partial(files[role].fingerprints, role.name, sources[role]))
    progress, changes = ranks.run_on_first(lambda: _resume_point(config, folder, manifest, fingerprints))
    data: Mapping[str, Any] = (tokenized_examples if config.is_offline else tokenized)(config, inputs, folder, ranks)
    prepared = Prepared(
        config,
        inputs,
        estimate,
        folder,
        sources,
        fingerprints,
        progress,
        data["--data"],
        data.get("--eval-data"),
        checkpoint,
    )
    if not config.is_offline:
        prepared.mix = TaskMix(data["--data"], config.task_weights, progress, config.seed, config.prompts_per_step)
    progress.schedule_steps = config.schedule_steps or progress.schedule_steps or prepared.length.total_steps
    is_branch = checkpoint and checkpoint.parent != folder.checkpoints
    if is_branch and changes and prepared.length.finished:
        raise UsageError(
            f"This branch would train nothing: it begins after step {progress.step}, where its length is used up. "
            f"Give --steps above {progress.step}, or more --epochs."
        )
    if not prepared.length.finished:
        _check_schedule(prepared)
        ranks.run_on_first(lambda: _check_disk(prepared))
    if changes:
        console.warn(f"{'Branching' if is_branch else 'Resuming'} with changes to {', '.join(changes)}.")
    return prepared


def _open_checkpoint(config: Config, inputs: Inputs, folder: RunFolder) -> tuple[Path | None, Manifest | None]:
    """Returns the checkpoint that the job begins from, if any, and its migrated manifest."""
    checkpoint, manifest = _find_checkpoint(config, folder)
    if manifest is None:
        return None, None
    check_same_method(config.method, manifest.settings, config.out if folder.steps() else config.resume_from)
    stored_run_migration.migrate_run_folder(folder)
    if not config.tasks and "data" in manifest.fingerprints:
        dataset, stats = inputs.tasks[UNNAMED].data["--data"]
        manifest = stored_run_migration.migrate_data_fingerprint(manifest, dataset, stats.fingerprint)
    return checkpoint, stored_run_migration.migrate_manifest(manifest, config)


def _find_checkpoint(config: Config, folder: RunFolder) -> tuple[Path | None, Manifest | None]:
    """Returns the folder's newest checkpoint, or else that of --resume-from."""
    if manifest := folder.latest():
        before = manifest.settings.get("resume_from")
        if config.resume_from and (not before or Path(before).resolve() != Path(config.resume_from).resolve()):
            raise UsageError(
                f"{folder.path} holds a run that was not last started with this --resume-from. "
                "Choose a new --out for the branch, or leave that flag out to carry on."
            )
        return folder.checkpoint(folder.steps()[-1]), manifest
    if config.resume_from and not folder.result:
        checkpoint = branch.origin(config.resume_from, folder.path)
        return checkpoint, Manifest.read(checkpoint)
    return None, None


def open_weights(inputs: Inputs, fingerprints: dict[str, str], ranks: RankGroup) -> dict[Role, Source]:
    models = inputs.models
    sources = {}
    problems: list[str] = []
    with collecting(problems):
        for files in [*models.files.values(), *(model.files for model in models.reward_models)]:
            if ranks.local_rank == 0:
                files.download_weights(announce=console.say)
    ranks.raise_problems(problems)
    with collecting(problems):
        same = [role for role, files in models.files.items() if role != POLICY and files is models.files[POLICY]]
        for role, files in models.files.items():
            if role not in same:
                stored = fingerprints.get({POLICY: "model", CRITIC: "critic"}.get(role, ""))
                models.files[role] = stored_run_migration.migrate_model(files, stored)
        sources = {role: files.weights() for role, files in models.files.items() if role not in same}
        for role, source in sources.items():
            if (
                role.reward_index is None
                and (arch := models.architectures[role]).vision
                and not has_tower(source, arch)
            ):
                problems.append(
                    f"The {role}, {models.files[role].name}, was saved without its vision tower, and this job may "
                    "have images. Give a model that has its tower."
                )
    ranks.raise_problems(problems)
    return sources | dict.fromkeys(same, sources[POLICY])


def _resume_point(
    config: Config, folder: RunFolder, manifest: Manifest | None, fingerprints: dict[str, str]
) -> tuple[Progress, list[str]]:
    """Returns where the run begins, and what has changed since its checkpoint."""
    if manifest is None:
        if folder.result:
            raise UsageError(
                f"{folder.path} holds a trained model but no checkpoint to carry on from. Choose a new --out; "
                f"--model {folder.result} starts from that model."
            )
        return Progress(), []
    branches = not folder.steps()
    progress = Progress.from_stored(manifest.progress)
    changes = check_continues(config, fingerprints, manifest, branches)
    same_data = keep_unchanged_tasks(progress, config, fingerprints, manifest)
    if (
        same_data
        and config.is_offline
        and any(manifest.settings[key] != getattr(config, key) for key in _DECIDE_THE_ORDER)
    ):
        changes.append("so the order of the examples: in this epoch some may come twice, and others not at all")
    if branches or (config.keep_best and progress.best.get("metric") != config.keep_best):
        progress.best = {}
    return progress, changes


def _check_schedule(prepared: Prepared) -> None:
    """Refuses steps that would train at a rate of 0 because the schedule has ended."""
    config = prepared.config
    end = prepared.progress.schedule_steps
    total = prepared.length.total_steps
    if not config.lr or learning_rates(config, total, end, config.critic_warmup).policy != 0:
        return
    first = max(end, prepared.progress.step) + 1
    renewed = learning_rates(config, prepared.progress.step + 1, total, config.critic_warmup).policy
    next_rate = f", from a rate of {renewed:.3g} now" if renewed and prepared.progress.step else ""
    accept = " --accept-changes" if prepared.folder.steps() else ""
    ways = [
        f"--schedule-steps {total} for a schedule over the whole run{next_rate}",
        f"--lr-schedule constant --lr RATE{accept} for a fixed rate",
        f"--min-lr-share 0.1{accept} to go on at a tenth of --lr",
    ]
    if prepared.folder.result:
        ways.append(f"--model {prepared.folder.result} and a new --out for a new run with its own schedule")
    raise UsageError(
        f"The {config.lr_schedule} schedule ends at step {end}, so steps {first} to {total} would train at a learning "
        f"rate of 0. Give {'; or '.join(ways)}."
    )


def _check_disk(prepared: Prepared) -> None:
    """Raises if the disk lacks room for the checkpoints.

    A new checkpoint is published before an old one is pruned, so one more than all that are kept must fit.
    """
    config = prepared.config
    size = prepared.estimate.checkpoint_bytes
    at_once = 1
    if config.save_every:
        at_once += (prepared.length.total_steps - 1) // config.save_every - prepared.progress.step // config.save_every
    interim = prepared.folder.interim_steps()
    if config.keep_checkpoints:
        at_once = min(at_once, max(1, config.keep_checkpoints + 1 - len(prepared.folder.steps()) + len(interim)))
    at_once += bool(config.keep_best)
    at_once += bool(config.save_minutes and not interim and prepared.length.total_steps - prepared.progress.step > 1)
    needed = at_once * size
    if not config.lora_rank or config.lora_export == "merged":
        needed += item_size(config) * parameter_count(prepared.estimate.models[POLICY])
    if (free := shutil.disk_usage(prepared.folder.path).free) < needed:
        raise UsageError(
            f"The disk of --out {config.out} has {free / 1e9:.3g} GB free, and this run needs {needed / 1e9:.3g} GB: "
            f"{at_once} x {size / 1e9:.3g} GB of checkpoints, and the final model. "
            "Make room, or lower --keep-checkpoints. Saves by time (--save-minutes) take the room of one."
        )
