"""Whether a command continues the run that a checkpoint came from."""

from typing import Any

from megarl.checkpoint.manifest import Manifest, Progress
from megarl.config import credentials
from megarl.config.fields import flag
from megarl.config.methods import COMMAND_OF
from megarl.config.root_config import Config
from megarl.config.tasks import UNNAMED
from megarl.errors import UsageError
from megarl.roles import CRITIC
from megarl.weights.model_files import EVERY_KIND

CONTENTS = {
    "data": "the content of --data{task} (which is taken from its start)",
    "model": "the weights of --model",
    "critic": "the weights of --critic-model",
    "reference": "the weights of --reference-model",
    "teacher": "the weights of --teacher-model",
    "template": "the text of the system prompt or chat template{task}",
}


def fingerprint_key(kind: str, task: str) -> str:
    return f"{kind}/{task}" if task else kind


def stored_tasks(settings: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Returns what each task sets itself, by its name, from settings as they are stored."""
    return {task["name"]: task for task in settings.get("tasks", ())} or {UNNAMED: {}}


def _changed_tasks(before: dict[str, Any], now: dict[str, Any]) -> dict[str, str]:
    old = stored_tasks(before)
    new = stored_tasks(now)
    if list(old) != list(new):  # their order decides between equal weights, and the held-out seeds
        return {"tasks": f"its tasks ({', '.join(old) or 'none'}, now {', '.join(new) or 'none'})"}
    changed = {}
    for name in new:
        for key in dict.fromkeys([*old[name], *new[name]]):
            was = (before | old[name]).get(key)
            becomes = (now | new[name]).get(key)
            if was != becomes and (key == "weight" or Config.on_resume(key) != "free"):
                changed[f"{name}: {key}"] = f"{key} of the task {name} ({was!r}, now {becomes!r})"
    return changed


def check_same_method(ours: str, stored_settings: dict[str, Any], run: str) -> None:
    if (method := stored_settings.get("method", "rl")) != ours:
        raise UsageError(
            f"{run} holds a run of megarl {COMMAND_OF[method]}, which megarl {COMMAND_OF[ours]} cannot carry "
            f"on. To start from its model, give --model {run} and a new --out."
        )


def check_continues(
    config: Config, fingerprints: dict[str, str], manifest: Manifest, branches: bool = False
) -> list[str]:
    """Returns the changes that --accept-changes let through. A branch needs no such flag."""
    now = credentials.comparable(config.plain())
    before = credentials.comparable(manifest.settings)
    changed = {
        name: f"{flag(name)} ({before[name]!r}, now {now[name]!r})"
        for name in now
        if name != "tasks" and Config.on_resume(name) != "free" and before[name] != now[name]
    }
    changed |= _changed_tasks(before, now)
    comparable = fingerprints.keys() & manifest.fingerprints.keys()
    differing = {key.removesuffix(EVERY_KIND) for key in comparable if manifest.fingerprints[key] != fingerprints[key]}
    for key in sorted(differing):
        kind, _, task = key.partition("/")
        changed[key] = CONTENTS[kind].format(task=f" of the task {task}" if task else "")
    fixed_settings = [name for name in now if Config.on_resume(name) == "fixed"]
    fixed = [text for name, text in changed.items() if name in (*fixed_settings, "model", "critic")]
    if config.has_critic != (CRITIC.name in manifest.progress["updates"]):
        fixed.append("whether there is a critic")
    if fixed and branches:
        raise UsageError(f"A branch cannot differ from {config.resume_from} in {', '.join(fixed)}. Restore that.")
    if fixed:
        raise UsageError(
            f"{config.out} holds a run that differs in {', '.join(fixed)}. Restore that, or choose a new --out."
        )
    if changed and not config.accept_changes and not branches:
        raise UsageError(
            f"{config.out} holds a run that differs in {', '.join(changed.values())}. "
            "Restore that, choose a new --out, or pass --accept-changes."
        )
    return list(changed.values())


def keep_unchanged_tasks(progress: Progress, config: Config, fingerprints: dict[str, str], manifest: Manifest) -> bool:
    """Forgets the progress of each task whose data has changed or gone. Returns whether any has the data that it had.

    A place in the old data means nothing in the new, nor do the prompts under way. Nor does a prompt stay retired by
    a threshold that has been raised or turned off.
    """
    keys = {name: fingerprint_key("data", name) for name in config.by_task}
    same = [name for name, key in keys.items() if manifest.fingerprints.get(key) == fingerprints[key]]
    progress.forgotten += sum(own.drawn for name, own in progress.tasks.items() if name not in same)
    changed = progress.tasks.keys() - same
    progress.tasks = {name: own for name, own in progress.tasks.items() if name in same}
    progress.carried = sum(own.carried for own in progress.tasks.values())
    if not same:
        progress.position = 0
    if not same or (changed and not any(config.by_task[name].data for name in same)):
        progress.forgotten = progress.position
    before = stored_tasks(manifest.settings)
    for name, own in progress.tasks.items():
        threshold = config.by_task[name].retire_above
        if own.retired and (threshold is None or threshold > (manifest.settings | before[name])["retire_above"]):
            own.retired = ""
    return bool(same)
