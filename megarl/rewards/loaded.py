"""The rewards inside one worker process."""

from collections.abc import Awaitable, Callable

from megarl.reward_types import Reward, RewardContext, RewardInfo, RewardInput, Score


class LoadedRewards:
    """Builds each reward, and keeps it by its place in --reward."""

    def __init__(self, builders: dict[int, Callable[[], Reward]]) -> None:
        self.rewards = {index: build() for index, build in builders.items()}

    def describe(self, index: int) -> RewardInfo:
        return self.rewards[index].info

    def score(
        self, index: int, items: list[RewardInput], context: RewardContext
    ) -> list[Score] | Awaitable[list[Score]]:
        return self.rewards[index].score(items, context)
