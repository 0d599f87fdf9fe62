"""A reward model of a supported family, run by a frozen `Trainer` with a value head."""

from dataclasses import dataclass
from typing import cast

import numpy as np

from megarl.datum import Datum
from megarl.reward_types import RewardInput, Score
from megarl.rewards.model_images import ModelInput
from megarl.rewards.models import RewardModel
from megarl.training.trainer import Trainer
from megarl.weights.image_encoding import ImageProcessor


@dataclass(frozen=True)
class ShardedReward:
    trainer: Trainer
    reward: RewardModel

    def __post_init__(self) -> None:
        if self.reward.template:  # its own, in place of the policy's
            self.trainer.model.image_processor = cast(ImageProcessor, self.reward.template.image_processor)

    def score(self, items: dict[int, RewardInput]) -> dict[int, Score]:
        """Collective. Takes the items that this rank owns, and returns the scores that it came to compute."""
        data = {number: _datum(self.reward.scored_input(item)) for number, item in items.items()}
        values = self.trainer.forward_packed(self.trainer.pack(data, groups={number: number for number in data}))
        return {number: self.reward.as_score(own[-1]) for number, own in values.items() if self.trainer.model.reports}


def _datum(given: ModelInput) -> Datum:
    """A value is read before each target. So the text gets one more token, before which its score is read."""
    ids = np.array([*given.ids, 0], np.int32)
    return Datum(ids, np.arange(len(ids)) > 0, prompt_length=1, images=given.images)
