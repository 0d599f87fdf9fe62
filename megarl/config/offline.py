"""Settings of the methods that train on a fixed data set: supervised training, DPO and reward models."""

from megarl.config.fields import Amount, Count, Positive, Section, setting


class OfflineSettings(Section):
    """Supervised training, DPO and reward models"""

    batch_size: Count = setting(64, "Examples or pairs in an update, counted over the whole job. A step is one update.")
    max_tokens: Count = setting(
        4096,
        "The longest example, after the template. Longer ones are dropped and counted. "
        "Default: 4096, or the model's context if that is shorter.",
    )
    beta: Positive = setting(0.1, "DPO's beta: a higher one keeps the model nearer to the reference.")
    sft_coef: Amount = setting(0.0, "Weight of a supervised term on the chosen side.")
    center_coef: Amount = setting(0.0, "Weight of the squared sum of a pair's scores, which keeps them around 0.")
    save_batches: bool = setting(False, "Write every trained sequence to batches/.", resume="free")
