"""Load each --reward value as an object that scores. This runs inside worker processes."""

from collections.abc import Awaitable

from megarl.reward_types import Reward, RewardContext, RewardInfo, RewardInput, RewardSpec, Score
from megarl.rewards.builtin import BUILT_IN, BuiltInReward
from megarl.rewards.custom import CustomReward

MODEL = "model:"
JUDGE = "judge:"
SERVER = ("http://", "https://")


def is_built_in(spec: RewardSpec) -> bool:
    return isinstance(spec.target, str) and spec.target in BUILT_IN


def is_model(spec: RewardSpec) -> bool:
    return isinstance(spec.target, str) and spec.target.startswith(MODEL)


class LoadedRewards:
    """The rewards of one process, by their place in --reward."""

    def __init__(self, specs: dict[int, RewardSpec]) -> None:
        self.rewards = {index: _load(spec) for index, spec in specs.items()}

    def describe(self, index: int) -> RewardInfo:
        return self.rewards[index].info

    def score(
        self, index: int, items: list[RewardInput], context: RewardContext
    ) -> list[Score] | Awaitable[list[Score]]:
        return self.rewards[index].score(items, context)


def _load(spec: RewardSpec) -> Reward:
    """Build the reward of the spec's kind. Each kind's libraries are imported only if it is used."""
    target = spec.target if isinstance(spec.target, str) else ""
    if is_built_in(spec):
        return BuiltInReward(spec)
    if target.startswith(SERVER):
        from megarl.rewards.server_client import RewardServerClient

        return RewardServerClient(target, spec)
    if target.startswith(JUDGE):
        from megarl.rewards.judge import Judge

        return Judge(target.removeprefix(JUDGE), spec)
    if is_model(spec):
        from megarl.rewards.models import CpuRewardModel

        return CpuRewardModel(spec)
    return CustomReward(spec)
