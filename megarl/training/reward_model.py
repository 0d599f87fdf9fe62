"""A reward model of a supported family, run on Megatron like a critic that does not learn."""

from dataclasses import dataclass

from megarl.models.sharded import ShardedModel
from megarl.reward_types import RewardInput, Score
from megarl.rewards.models import RewardModel
from megarl.roles import Role
from megarl.runtime import world
from megarl.runtime.offload import OffloadManager
from megarl.samples import Key, Prompt, Sample, Tokens
from megarl.training import pipeline
from megarl.training.batches import distribute


@dataclass
class ShardedReward:
    role: Role
    model: ShardedModel
    reward: RewardModel
    offload: OffloadManager
    micro_batch_tokens: int

    def score(self, items: dict[int, RewardInput]) -> dict[int, Score]:
        """Collective. Takes the items that this rank holds, and returns the scores that it came to compute."""
        ids = {number: self.reward.scored_ids(item) for number, item in items.items()}
        lengths = world.everyones({number: len(tokens) for number, tokens in ids.items()})
        # A value is read before each response token. So all but the first token go in as a response, with one more.
        samples = [
            Sample(Key(group=number), Prompt(number, [first]), owner, length)
            for owner, (theirs, firsts) in enumerate(
                zip(lengths, world.everyones([t[0] for t in ids.values()]), strict=True)
            )
            for (number, length), first in zip(theirs.items(), firsts, strict=True)
        ]
        for sample in samples:
            if sample.group in ids:
                sample.finish(Tokens.given([*ids[sample.group][1:], 0]))
        (batches,) = distribute([samples], self.model, self.micro_batch_tokens)
        with self.offload.using(self.role):
            pipeline.infer(self.model, batches, "value")
        if not self.model.reports:
            return {}
        values = {sample: value for batch in batches for sample, value in batch.by_sample("value").items()}
        return {sample.group: self.reward.as_score(value[-1]) for sample, value in values.items()}
