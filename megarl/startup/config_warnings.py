"""Settings that are valid, but will probably not do what the user meant. They are printed before a model loads."""

from typing import Any

from megarl.config.root_config import Config
from megarl.config.yaml_recipe import setting_name
from megarl.startup.preparation import Prepared


def config_warnings(flags: dict[str, Any], given: Config, prepared: Prepared) -> list[str]:
    """Returns the warnings. `flags` are the command's own settings, and `given` is those over the recipe's."""
    config = prepared.config
    step = prepared.progress.step
    total = prepared.length.total_steps
    found = []
    lengths = {"steps", "epochs"} & given.model_fields_set
    if len(lengths) > 1:  # a run's stored settings spell out both, whatever the user wrote
        lengths &= set(map(setting_name, flags))
    if lengths and not config.steps and not config.epochs:
        found.append(
            f"--{max(lengths)} 0 leaves the length unset, so this run trains one whole epoch: {total:,} steps."
        )
    end = prepared.progress.schedule_steps
    if config.lr_schedule != "constant" and total > max(end, step):
        floor = config.lr * config.min_lr_share
        found.append(
            f"The {config.lr_schedule} schedule ends at step {end}, so steps {max(end, step) + 1} to {total} train at "
            f"a learning rate of {floor:g}. Pass --schedule-steps {total} for a schedule over the whole run."
        )
    if step < total <= config.critic_warmup:
        found.append(f"--critic-warmup {config.critic_warmup} covers all {total} steps, so the policy will not learn.")
    return found
