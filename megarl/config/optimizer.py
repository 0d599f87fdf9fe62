"""Settings of AdamW and its learning rate."""

from typing import Annotated, Literal

from pydantic import Field

from megarl.config.fields import Amount, Positive, Section, Share, Whole, setting


class OptimizerSettings(Section):
    """Optimizer"""

    lr: Amount = setting(1e-6, "AdamW's learning rate.")
    adam_betas: Annotated[list[Annotated[float, Field(ge=0, lt=1)]], Field(min_length=2, max_length=2)] = setting(
        [0.9, 0.999], "AdamW's two betas. Default: 0.9 0.999."
    )
    adam_eps: Positive = setting(1e-8, "AdamW's epsilon.")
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
