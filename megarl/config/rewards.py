"""Settings of the rewards."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal

from pydantic import ValidationError, ValidatorFunctionWrapHandler, field_serializer, field_validator
from pydantic_core import PydanticCustomError

from megarl.config.fields import Count, Positive, Share, setting
from megarl.config.user_code import CodeSettings


class RewardSettings(CodeSettings):
    """Rewards"""

    reward: list[str | Callable[..., Any]] = setting(
        [],
        "One or more of: math, code, format, countdown, length, file.py:name, package.module:name, "
        "model:ID_OR_FOLDER, judge:URL, or a reward server's URL. "
        "Required without an environment, an agent or a teacher.",
    )
    reward_weights: list[float] = setting([], "One weight for each reward. Default: 1 each.")
    reward_kwargs: dict[str, Any] = setting(
        {}, 'Further arguments by reward name, such as \'{"judge": {"rubric": "rubric.txt"}}\'.'
    )
    reward_form: list[Literal["auto", "megarl", "trl", "verl", "swift"]] = setting(
        [], "How to call each reward function; one value serves for all. Default: inferred from its parameter names."
    )
    reward_text: Literal["response", "full"] = setting(
        "response", "full puts the prompt before the response, for models and other trainers' reward functions."
    )
    reward_special_tokens: bool = setting(
        False, "Keep special tokens in the text that other trainers' reward functions see."
    )
    reward_label: str = setting("", "The label whose logit is a reward model's score. Default: the last.")
    reward_timeout: Positive = setting(
        60.0, "Seconds allowed for one sample; a batched call gets ten times this.", resume="free"
    )
    reward_workers: Count = setting(2, "Processes beside each engine, for each per-sample reward.", resume="free")
    reward_concurrency: Count = setting(
        64, "Calls in flight over the whole job, for each judge or async per-sample reward.", resume="free"
    )
    pass_reward: float = setting(1.0, "The reward at which a held-out response counts as a pass.", resume="free")
    failure_reward: Literal["lowest", "skip"] | float = setting(
        "lowest",
        "What a sample gets when a reward, `step` or an agent fails on it: lowest, which is the lower of 0 and its "
        "group's lowest total; skip, which leaves it out; or a number.",
    )
    max_reward_failures: Share = setting(
        0.5,
        "Stop when a reward fails on more than this share of three steps. Nor is such an evaluation ever the best.",
        resume="free",
    )

    @field_validator("failure_reward", mode="wrap")
    @classmethod
    def _a_word_or_a_number(cls, value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        with suppress(ValidationError):
            if isinstance(value := validate(value), str) or abs(value) < 1e38:
                return value
        raise PydanticCustomError("failure_reward", "Input should be lowest, skip or a finite number")

    @field_serializer("reward")
    def _rewards_by_name(self, rewards: list[Any]) -> list[str]:
        return [spec if isinstance(spec, str) else callable_name(spec) for spec in rewards]


def callable_name(function: Any) -> str:
    named = function if hasattr(function, "__name__") else getattr(function, "func", type(function))
    return f"{named.__module__}:{named.__name__}"
