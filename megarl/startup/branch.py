"""--resume-from: a new run that begins at another's checkpoint. The other is only ever read."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from megarl.checkpoint.manifest import Manifest, is_checkpoint
from megarl.checkpoint.run_folder import RunFolder, write_atomically
from megarl.config.methods import METHODS
from megarl.config.root_config import Config
from megarl.config.yaml_recipe import read_recipe, setting_name
from megarl.errors import UsageError
from megarl.reporting import records
from megarl.startup.resume_checks import check_same_method

_OF_ONE_START = ("out", "resume_from", "deadline", "accept_changes")


def origin(name: str, out: Path) -> Path:
    """Returns the checkpoint that --resume-from means."""
    path = Path(name).expanduser().resolve()
    if not is_checkpoint(path) and (steps := RunFolder(path).steps()):
        path = RunFolder(path).checkpoint(steps[-1])
    if not is_checkpoint(path):
        raise UsageError(f"--resume-from {name} is neither a checkpoint nor a run folder that has one.")
    if not Manifest.read(path).progress:
        raise UsageError(f"--resume-from {name} is a converted model, with no run to carry on. Give it as --model.")
    if out.resolve().is_relative_to(_run_of(path) or path):
        raise UsageError(f"--out {out} is inside the run that it branches from. Choose a folder beside it.")
    return path


def starting_manifest(config: Config) -> Manifest:
    """Returns the manifest of the checkpoint that a job begins from, or an empty one. `prepare` reports any fault."""
    folder = RunFolder(Path(config.out).expanduser())
    with suppress(UsageError):
        if config.out and (manifest := folder.latest()):
            return manifest
        if config.resume_from:
            return Manifest.read(origin(config.resume_from, folder.path))
    return Manifest()


def with_inherited_settings(given: dict[str, Any]) -> dict[str, Any]:
    """Returns the flags with a stored recipe, if they give no model and no recipe.

    That is the other run's settings at the first start, and the branch's own later.
    """
    named = {setting_name(name): value for name, value in given.items()}
    if not named.get("resume_from") or named.get("model") or named.get("config"):
        return given
    out = RunFolder(Path(named.get("out") or "").expanduser())
    if named.get("out") and out.steps():
        stored = read_recipe(out.path / "config.yaml")
    else:
        stored = Manifest.read(origin(str(named["resume_from"]), out.path)).settings
    if named.get("method") in METHODS:
        check_same_method(named["method"], stored, str(named["resume_from"]))
    replaced = ("steps", "epochs") if named.get("steps") or named.get("epochs") else ()  # one length replaces the other
    return given | {"config": {name: value for name, value in stored.items() if name not in _OF_ONE_START + replaced}}


def copy_history(checkpoint: Path, step: int, folder: Path) -> None:
    """Copies the other run's records up to `step`, so that the branch's report begins where that run began."""
    if run := _run_of(checkpoint):
        for name in ("metrics.jsonl", "samples.jsonl"):
            write_atomically(
                folder / name, records.to_lines(row for row in records.read(run / name) if row["step"] <= step)
            )
        for number, file in records.by_step(run / "eval").items():
            if number <= step:
                (folder / "eval").mkdir(exist_ok=True)
                shutil.copyfile(file, folder / "eval" / file.name)


def _run_of(checkpoint: Path) -> Path | None:
    return checkpoint.parents[1] if checkpoint.parent.name == "checkpoints" else None
