"""Settings of AdamW and its learning rate."""

from typing import Literal

from megarl.config.fields import Amount, Section, Share, Whole, setting


class OptimizerSettings(Section):
    """Optimizer"""

    lr: Amount = setting(1e-6, "AdamW's learning rate. Betas are 0.9 and 0.999, epsilon 1e-8.")
    critic_lr: Amount = setting(1e-5, "The critic's learning rate.")
    weight_decay: Amount = setting(0.0, "Decoupled weight decay, on matrices and not on norms or biases.")
    grad_clip: Amount = setting(1.0, "The largest gradient norm. 0 is off.")
    lr_schedule: Literal["constant", "linear", "cosine"] = setting("constant", "The rate's course after warm-up.")
    warmup_steps: Whole = setting(0, "Steps over which the rate rises linearly.")
    schedule_steps: Whole = setting(
        0, "The step at which linear and cosine end. Default: the run's length at its first start.", resume="free"
    )
    min_lr_share: Share = setting(0.0, "Where linear and cosine end, as a share of the rate.")
    max_skipped_updates: Whole = setting(
        5, "Stop after so many updates in a row whose gradient is not finite. 0: never.", resume="free"
    )
