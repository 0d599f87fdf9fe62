"""Settings of the run's length, its checkpoints and its reporting."""

from megarl.config.fields import Amount, Count, Section, Whole, setting


class RunSettings(Section):
    """The run"""

    out: str = setting("", "The run folder. The same command on the same folder resumes. Required.", resume="free")
    steps: Whole = setting(0, "The run's length in steps. Default: --epochs decides.", resume="free")
    epochs: Amount = setting(
        0.0, "The run's length in passes over the data. Default: 1, unless --steps is given.", resume="free"
    )
    save_every: Whole = setting(50, "Steps between checkpoints. One is always saved at the end.", resume="free")
    save_minutes: Amount = setting(
        30.0,
        "Also save when this much work is at risk, or less often where that would hold the run up for over a "
        "twentieth of its time. Only the newest such save is kept, beside --keep-checkpoints. 0 is off.",
        resume="free",
    )
    keep_checkpoints: Whole = setting(2, "How many to keep. 0 keeps all.", resume="free")
    keep_best: str = setting(
        "",
        "Also keep the checkpoint at which this metric is highest, or for a loss or a KL lowest. "
        "min:NAME and max:NAME say which.",
        resume="free",
    )
    resume_from: str = setting(
        "",
        "Branch from this checkpoint, or this run's last, into a new --out. Without --model, it gives the settings.",
        resume="free",
    )
    accept_changes: bool = setting(
        False, "Resume even though the data or a setting that shapes the run has changed.", resume="free"
    )
    eval_every: Whole = setting(
        0, "Steps between evaluations. There is always one at the start and at the end.", resume="free"
    )
    eval_samples: Count = setting(
        1, "Responses to each held-out prompt. 1 is greedy; more are sampled, for pass@k.", resume="free"
    )
    save_rollouts: bool = setting(False, "Write every trained sample to rollouts/.", resume="free")
    tensorboard: bool = setting(False, "Also log to tensorboard/ in the run folder.", resume="free")
    wandb_project: str = setting("", "Also log to this Weights & Biases project.", resume="free")
    timeout_minutes: Count = setting(30, "How long a rank waits for the others.", resume="free")
    save_timeout_minutes: Count = setting(
        120, "The same, while downloading, loading, saving and exporting.", resume="free"
    )
    deadline: Amount = setting(
        0.0, "Save and stop before this Unix time. Default: the end of the Slurm allocation.", resume="free"
    )
