"""Load each --reward value as an object that scores."""

from collections.abc import Callable
from functools import partial
from typing import Any

from megarl.reward_types import Reward, RewardSpec
from megarl.rewards.builtin import BUILT_IN, CODE, BuiltInReward
from megarl.rewards.code_reward import CodeReward
from megarl.rewards.custom import CustomReward
from megarl.rewards.loaded import LoadedRewards

MODEL = "model:"
JUDGE = "judge:"
SERVER = ("http://", "https://")


def is_built_in(spec: RewardSpec) -> bool:
    return isinstance(spec.target, str) and spec.target in BUILT_IN


def is_model(spec: RewardSpec) -> bool:
    return isinstance(spec.target, str) and spec.target.startswith(MODEL)


def is_users_own(target: str | Callable[..., Any]) -> bool:
    """Return whether a value of --reward is the user's code, which alone runs under --python."""
    return not isinstance(target, str) or not (target in BUILT_IN or target.startswith((MODEL, JUDGE, *SERVER)))


def service_builder(specs: dict[int, RewardSpec]) -> Callable[[], LoadedRewards]:
    """Return what a worker calls in order to load these rewards. For the user's own it need not import this file."""
    return partial(
        LoadedRewards,
        {index: partial(CustomReward if is_users_own(spec.target) else _load, spec) for index, spec in specs.items()},
    )


def _load(spec: RewardSpec) -> Reward:
    """Build one of megarl's rewards, inside a worker. Each kind's libraries are imported only if it is used."""
    target = str(spec.target)
    if target == CODE:
        return CodeReward(spec)
    if is_built_in(spec):
        return BuiltInReward(spec)
    if target.startswith(SERVER):
        from megarl.rewards.server_client import RewardServerClient

        return RewardServerClient(target, spec)
    if target.startswith(JUDGE):
        from megarl.rewards.judge import Judge

        return Judge(target.removeprefix(JUDGE), spec)
    from megarl.rewards.models import CpuRewardModel

    return CpuRewardModel(spec)
