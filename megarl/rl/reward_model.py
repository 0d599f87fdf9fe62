"""A reward model of a supported family, run by a frozen `Trainer` with a value head."""

from dataclasses import dataclass

import numpy as np

from megarl.datum import Datum
from megarl.reward_types import RewardInput, Score
from megarl.rewards.models import RewardModel
from megarl.training.trainer import Trainer


@dataclass(frozen=True)
class ShardedReward:
    trainer: Trainer
    reward: RewardModel

    def score(self, items: dict[int, RewardInput]) -> dict[int, Score]:
        """Collective. Takes the items that this rank owns, and returns the scores that it came to compute."""
        data = {number: _datum(self.reward.scored_ids(item)) for number, item in items.items()}
        values = self.trainer.forward_packed(self.trainer.pack(data, groups={number: number for number in data}))
        return {number: self.reward.as_score(own[-1]) for number, own in values.items() if self.trainer.model.reports}


def _datum(ids: list[int]) -> Datum:
    """A value is read before each target. So the text gets one more token, before which its score is read."""
    return Datum(np.array([*ids, 0], np.int32), np.arange(len(ids) + 1) > 0, prompt_length=1)
