"""Settings that are valid, but will probably not do what the user meant. They are said before a model loads."""

from megarl.config.settings import Config
from megarl.run.preparation import Prepared


def surprises(given: Config, job: Prepared) -> list[str]:
    """`given` is the config as the user wrote it."""
    config, step, total, found = job.config, job.progress.step, job.total_steps, []
    zeros = [f"--{name} 0" for name in ("steps", "epochs") if name in given.model_fields_set]
    if zeros and not config.steps and not config.epochs:
        found.append(f"{zeros[0]} leaves the length unset, so this run trains one whole epoch: {total:,} steps.")
    end = job.progress.schedule_steps
    if config.lr_schedule != "constant" and total > max(end, step):
        floor = config.lr * config.min_lr_share
        found.append(
            f"The {config.lr_schedule} schedule ends at step {end}, so steps {max(end, step) + 1} to {total} train at "
            f"a learning rate of {floor:g}. Pass --schedule-steps {total} for a schedule over the whole run."
        )
    if step < total <= config.critic_warmup:
        found.append(f"--critic-warmup {config.critic_warmup} covers all {total} steps, so the policy will not learn.")
    return found
