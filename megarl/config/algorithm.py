"""Settings of the advantages and the loss."""

from collections.abc import Callable
from typing import Any, Literal

from pydantic import ValidationInfo, field_serializer, field_validator
from pydantic_core import PydanticCustomError

from megarl.config.fields import Amount, Count, Section, Share, Whole, setting
from megarl.config.rewards import callable_name

DPO_LOSSES = ("sigmoid", "ipo", "sigmoid_norm")
BUILT_IN = {"advantage": ("group_norm", "group_mean", "leave_one_out", "batch_norm", "gae"), "loss": ("clipped",)}
FP8_LOGPROB_GAP = 0.25  # docs/fp8.md has the gaps of healthy runs


class AlgorithmSettings(Section):
    """Algorithm"""

    algo: Literal["grpo", "ppo", "dapo", "dr_grpo", "gspo", "rloo", "reinforce_pp", "cispo"] = setting(
        "grpo", "A preset for the choices below. The defaults shown are grpo's."
    )
    advantage: str | Callable[..., Any] = setting(
        "group_norm",
        "How rewards become advantages: group_norm, group_mean, leave_one_out, batch_norm, gae, which trains a critic, "
        "or your own function as file.py:name.",
    )
    loss: str | Callable[..., Any] = setting(
        "clipped", "Each token's policy loss: clipped, which the settings below shape, or your own as file.py:name."
    )
    ratio: Literal["token", "sequence"] = setting(
        "token", "The importance ratio: each token's, or their geometric mean over the response."
    )
    clipping: Literal["objective", "weight"] = setting("objective", "Clip as PPO does, or the weight as CISPO does.")
    aggregation: Literal["token_mean", "sequence_mean", "sequence_sum", "constant"] = setting(
        "token_mean", "How token losses become an update's loss."
    )
    clip_low: Amount = setting(0.2, "The ratio is clipped below 1 minus this.")
    clip_high: Amount = setting(0.2, "The ratio is clipped above 1 plus this.")
    dual_clip: Amount = setting(
        0.0, "Where the advantage is negative, the ratio counts up to this, which is above 1. 0 is off."
    )
    kl_coef: Amount = setting(0.0, "Weight of the KL term against the reference. 0 loads no reference.")
    teacher_coef: Amount = setting(
        1.0, "Each token's advantage gains this times the teacher's log-prob less the policy's."
    )
    kl_in: Literal["loss", "reward"] = setting("loss", "Where the KL term goes.")
    kl_cap: Amount = setting(0.0, "The most that one token adds to the KL term in the loss, in nats. 0 is off.")
    kl_target: Amount = setting(0.0, "Adapt --kl-coef towards this KL for each response, in nats. 0 keeps it fixed.")
    kl_horizon: Count = setting(10000, "Samples over which the adaptive coefficient moves by about a fifth.")
    entropy_coef: Amount = setting(0.0, "Weight of the entropy bonus.")
    tis_cap: Amount = setting(
        0.0,
        "Weigh tokens by trainer / engine probability, at most this. 0 is off. Default: 2 in bfloat16, with FP8 or "
        "with --max-staleness, unless your own --loss names engine_logprobs; otherwise 0.",
    )
    routing_replay: bool = setting(False, "Train each token through the experts that the engine chose for it.")
    gamma: Share = setting(1.0, "Discount for each token, for gae and batch_norm.")
    gae_lambda: Share = setting(0.95, "GAE's lambda.")
    value_clip: Amount = setting(0.2, "How far a value may move from its rollout value in the loss. 0 is off.")
    critic_warmup: Whole = setting(0, "Steps at the start in which only the critic learns.")
    updates_per_step: Count = setting(1, "Disjoint mini-batches cut from a step's samples; one update each.")
    passes_per_step: Count = setting(1, "How often those mini-batches are gone through.")
    resample_rounds: Whole = setting(0, "Dynamic sampling: extra rounds that replace groups with equal rewards.")
    overlong_share: Share = setting(0.0, "The last share of --max-new-tokens over which a penalty grows from 0.")
    overlong_penalty: Amount = setting(1.0, "That penalty at full length.")
    max_logprob_gap: Amount = setting(
        0.1,
        "Stop when trainer and engine differ by this on average. 0 or off: never. "
        f"With FP8 the default is {FP8_LOGPROB_GAP}.",
        resume="free",
    )

    @field_validator("dual_clip")
    @classmethod
    def _above_one(cls, bound: float) -> float:
        if 0 < bound <= 1:
            raise PydanticCustomError("dual_clip", "Input should be above 1, such as 3, or 0 for none")
        return bound

    @field_validator("advantage", "loss")
    @classmethod
    def _built_in_or_a_function(cls, value: Any, info: ValidationInfo) -> Any:
        names = BUILT_IN[str(info.field_name)]
        if info.field_name == "loss" and info.data.get("method") == "dpo":
            if value not in DPO_LOSSES:
                raise PydanticCustomError("loss", f"Input should be one of {', '.join(DPO_LOSSES)}")
        elif isinstance(value, str) and value not in names and ":" not in value:
            raise PydanticCustomError("function", f"Input should be {', '.join(names)}, or file.py:name")
        return value

    @field_serializer("advantage", "loss")
    def _by_name(self, value: Any) -> str:
        return value if isinstance(value, str) else callable_name(value)

    def is_users(self, name: str) -> bool:
        """Whether `advantage` or `loss` is the user's own function."""
        return getattr(self, name) not in (*BUILT_IN[name], *DPO_LOSSES)

    @property
    def has_critic(self) -> bool:
        return self.advantage == "gae"
