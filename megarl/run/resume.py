"""Whether a command continues the run that a checkpoint came from."""

import hashlib

import torch

from megarl.checkpoint.manifest import Manifest
from megarl.config.fields import flag
from megarl.config.settings import Config
from megarl.errors import UsageError
from megarl.roles import CRITIC
from megarl.weights.layouts import Box, whole
from megarl.weights.sources import Source

CONTENTS = {
    "data": "the content of --data",
    "model": "the weights of --model",
    "critic": "the weights of --critic-model",
    "template": "the text of the system prompt or chat template",
}


def model_fingerprint(source: Source) -> str:
    """A corner of a few tensors, which is enough to tell two trained models apart."""
    digest, keys = hashlib.sha256(), sorted(key for key in source.tensors if ".self_attn." in key or ".norm." in key)
    for key in keys[:: max(1, len(keys) // 16)]:
        corner = whole(key, source.tensors[key].shape).overlap(Box(key, 0, 0, 64, 64))
        assert corner
        digest.update(source.read(corner).to(torch.float32).contiguous().numpy().tobytes())
    return digest.hexdigest()


def check_continues(config: Config, fingerprints: dict[str, str], manifest: Manifest) -> list[str]:
    """Returns the changes that --accept-changes let through."""
    now = config.plain()
    before = Config().plain() | manifest.settings  # a setting newer than the checkpoint had its default
    changed = {
        name: f"{flag(name)} ({before[name]!r}, now {now[name]!r})"
        for name in now
        if Config.on_resume(name) != "free" and before[name] != now[name]
    }
    changed |= {
        name: text
        for name, text in CONTENTS.items()
        if manifest.fingerprints.get(name, fingerprints.get(name)) != fingerprints.get(name)
    }
    fixed_settings = [name for name in now if Config.on_resume(name) == "fixed"]
    fixed = [text for name, text in changed.items() if name in (*fixed_settings, "model", "critic")]
    if config.has_critic != (CRITIC.name in manifest.progress["updates"]):
        fixed.append("whether there is a critic")
    if fixed:
        raise UsageError(
            f"{config.out} holds a run that differs in {', '.join(fixed)}. Restore that, or choose a new --out."
        )
    if changed and not config.accept_changes:
        raise UsageError(
            f"{config.out} holds a run that differs in {', '.join(changed.values())}. "
            "Restore that, choose a new --out, or pass --accept-changes."
        )
    return list(changed.values())
