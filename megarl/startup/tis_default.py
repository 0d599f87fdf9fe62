"""The default of --tis-cap, which depends on the planned dtype, the user's loss and the checkpoint."""

from megarl.checkpoint.manifest import Manifest
from megarl.config.rollout import FP8_SETTINGS
from megarl.config.root_config import ResolvedConfig
from megarl.startup.preflight import Inputs


def with_tis_cap(config: ResolvedConfig, inputs: Inputs, manifest: Manifest | None) -> ResolvedConfig:
    """Returns the config with its final `tis_cap`. A resumed run keeps its own, unless what decides it has changed."""
    if inputs.has_tis_cap:
        return config
    if manifest:
        now = config.plain()
        before = manifest.settings
        same_staleness = bool(before["max_staleness"]) == bool(config.max_staleness)
        if same_staleness and all(before[name] == now[name] for name in ("dtype", "loss", *FP8_SETTINGS)):
            return config.replace(tis_cap=before["tis_cap"])
    loss = inputs.functions.get("loss")
    corrects_itself = loss is not None and "engine_logprobs" in loss.named
    return config.replace(tis_cap=0.0 if corrects_itself else config.default_tis_cap)
