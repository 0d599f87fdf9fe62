"""Brings what any build of release 0.1.0 stored up to date, as it is opened.

| What differs | Migrated by |
|---|---|
| Later settings and fingerprints are missing, and the progress holds `slowest_step_seconds` | `migrate_manifest` |
| The progress has no tasks: all of it is the one task's | `migrate_manifest` |
| An FP8 cache was one of `--engine-options` | `migrate_manifest` |
| A folder's or hub id's data was fingerprinted as `datasets` types it | `migrate_data_fingerprint` |
| The Weights & Biases id came from the path, and was not stored | `migrate_run_folder` |
| Training ignored an adapter beside the weights, and an adapter's `revision` | `migrate_model` |
| In a model with experts, LoRA's default targets were those of attention alone | `migrate_lora_targets` |
| A checkpoint has its source's chat template and processor | `migrate_export` |

A checkpoint's own files are never changed.
"""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from megarl.checkpoint.manifest import Manifest
from megarl.checkpoint.run_folder import RunFolder, write_atomically
from megarl.config.rollout import with_cache_option_as_setting
from megarl.config.root_config import Config
from megarl.config.tasks import UNNAMED
from megarl.data.files import File
from megarl.data.row_checks import RawDataset
from megarl.errors import UsageError
from megarl.families import lora_targets
from megarl.families.architecture import Architecture
from megarl.families.feed_forwards import FeedForward
from megarl.roles import POLICY, Role
from megarl.startup import branch
from megarl.weights.assets import set_chat_template, set_max_pixels
from megarl.weights.model_files import ModelFiles


def migrate_manifest(manifest: Manifest, config: Config) -> Manifest:
    """Returns the manifest with every setting, and with only the fields that `Progress` has.

    A missing setting had its default. A run from before --failure-reward may resume with any value of it.
    """
    defaults = Config(method=manifest.settings.get("method", "rl"), failure_reward=config.failure_reward)
    progress = {name: value for name, value in manifest.progress.items() if name != "slowest_step_seconds"}
    only_task = {name: progress.get(name, 0) for name in ("position", "carried")} | {
        "drawn": progress.get("position", 0)
    }
    return replace(
        manifest,
        progress={"tasks": {UNNAMED: only_task}} | progress,
        settings=defaults.plain() | with_cache_option_as_setting(manifest.settings),
        fingerprints={"reference": "", "teacher": ""} | manifest.fingerprints,
    )


def migrate_data_fingerprint(manifest: Manifest, data: RawDataset, fingerprint: str) -> Manifest:
    """Returns the manifest with the data's present `fingerprint`, if it holds the one that 0.1.0 gave the same data."""
    if manifest.fingerprints["data"] == fingerprint or manifest.fingerprints["data"] != _typed_fingerprint(data):
        return manifest
    return replace(manifest, fingerprints=manifest.fingerprints | {"data": fingerprint})


def _typed_fingerprint(data: RawDataset) -> str | None:
    """Returns 0.1.0's fingerprint, or None for data that it could not read."""
    if not all(isinstance(name, str) for name in data.names):
        return None
    digest = hashlib.sha256()
    for source in data.files():
        for name, part in source.parts.items():
            try:
                digest.update((part.fingerprint() if isinstance(part, File) else _typed_split(name, data)).encode())
            except UsageError:
                return None
    return digest.hexdigest()


def _typed_split(name: str, data: RawDataset) -> str:
    from megarl.data.hf_datasets import load_split, reading_split  # the library is slow to import

    digest = hashlib.sha256()
    with reading_split(name, data.split, data.setting):
        for batch in load_split(name, data.split).with_format("arrow").iter(1024):
            for row in batch.to_pylist():
                digest.update(repr(row).encode(errors="replace"))
    return digest.hexdigest()


def migrate_run_folder(folder: RunFolder) -> None:
    """Stores the Weights & Biases id of a run that has none, so that a resume continues the same run there."""
    file = folder.path / "wandb" / "run_id"
    if file.parent.exists() and not file.exists():
        write_atomically(file, hashlib.sha256(bytes(folder.path.resolve())).hexdigest()[:16] + "\n")


def migrate_model(files: ModelFiles, fingerprint: str | None = None) -> ModelFiles:
    """Returns the model as the run with this `fingerprint` began with it.

    If the model is itself a LoRA checkpoint, its base becomes the one that it was trained on.
    """
    if files.base:
        files.base = migrate_model(files.base)
    if files.lora_config:
        assert files.checkpoint
        stored = Manifest.read(files.checkpoint).fingerprints
        files.lora_base = migrate_model(files.lora_base, stored.get("model" if files.role == POLICY else "critic"))
    if not files.adapter or not fingerprint:
        return files
    if not files.base:
        earlier = replace(files, adapter=None)
    elif files.base.snapshot and fingerprint != files.fingerprint():
        newest = ModelFiles.find(files.base.name, f"{files.name}'s base model")
        earlier = replace(files, folder=newest.folder, base=newest)
    else:
        return files
    return earlier if fingerprint == earlier.fingerprint() else files


def migrate_lora_targets(config: Config, arch: Architecture, role: Role) -> Config:
    """Returns the config with the targets spelled out, if the job carries on a run whose default left out the MLPs."""
    if not (config.lora_rank and arch.experts) or lora_targets.named(config.lora_targets):
        return config
    stored = branch.starting_manifest(config).adapters.get(role.name)
    if not stored or "target_parameters" in stored:
        return config
    mixers = [block for block in arch.blocks if not isinstance(block, FeedForward)]
    return config.replace(lora_targets=lora_targets.adaptable(mixers))


def migrate_export(files: ModelFiles, settings: dict[str, Any], folder: Path) -> None:
    """Writes the run's chat template and --max-pixels into the export in `folder`."""
    if settings.get("chat_template", "auto") not in ("auto", "none"):
        set_chat_template(folder, (folder / "chat_template.jinja").read_text(encoding="utf-8"))
    set_max_pixels(files, folder, settings.get("max_pixels", 0))
