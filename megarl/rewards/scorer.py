"""Score each sample once with every reward, and tell all ranks."""

import math
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, Protocol

from megarl.config.rewards import RewardSettings
from megarl.rewards.failures import FailureWatch
from megarl.rewards.items import Context, Description, Item, Score
from megarl.rewards.kinds import Spec
from megarl.rewards.worker import Pool
from megarl.runtime import world
from megarl.samples import Sample, Status

BATCH_TIMEOUTS = 10


class CollectiveReward(Protocol):
    """A reward that all ranks compute together."""

    def score(self, items: dict[int, Item]) -> dict[int, Score]: ...


class Scorer:
    """Per-sample rewards run beside the engine that drew the sample. A batched one gets the whole step, on rank 0."""

    def __init__(
        self,
        settings: RewardSettings,
        rewards: list[Description],
        specs: dict[int, Spec],
        tokenizer: Any,
        holds_samples: bool,
    ) -> None:
        self.settings, self.rewards, self.tokenizer = settings, rewards, tokenizer
        self.known_ids = len(tokenizer)
        self.per_sample = {index: spec for index, spec in specs.items() if not rewards[index].batched}
        self.pools: dict[int, Pool] = {}
        if holds_samples and self.per_sample:
            self.pools |= dict.fromkeys(self.per_sample, Pool(self.per_sample, settings.reward_workers))
        self.batched = [index for index in specs if rewards[index].batched]
        if world.rank() == 0:  # one process each, since such a function may keep state between calls
            self.pools |= {index: Pool({index: specs[index]}, 1) for index in self.batched}
        self.sharded: dict[int, CollectiveReward] = {}
        self.items: dict[Sample, Item] = {}
        self.running: list[tuple[int, list[Sample], Future[list[Score]]]] = []
        self.watches = [FailureWatch(reward.name, settings.max_reward_failures) for reward in rewards]

    def decode(self, ids: list[int], special: bool = True) -> str:
        """The model's vocabulary can be larger than the tokenizer's."""
        return self.tokenizer.decode([i for i in ids if i < self.known_ids], skip_special_tokens=not special)

    def begin(self, sample: Sample, context: Context) -> None:
        """On the sample's holder, as soon as it is finished."""
        settings, prompt, ids = self.settings, sample.prompt, sample.tokens.ids.tolist()
        shown = prompt.ids + ids if settings.reward_text == "full" else ids
        text, raw = self.decode(shown, settings.reward_special_tokens), (self.decode(prompt.ids), self.decode(ids))
        item = Item(
            text,
            ids,
            sample.status is Status.STOPPED,
            prompt.content,
            prompt.answer,
            prompt.source,
            prompt.columns,
            *raw,
        )
        if settings.reward_text == "full" or settings.reward_special_tokens:
            item.plain_response = self.decode(ids, special=False)
        self.items[sample] = item
        for index in self.per_sample:
            self.running.append(
                (index, [sample], self.pools[index].submit(index, [item], context, settings.reward_timeout))
            )

    def finish(self, samples: list[Sample], context: Context, meanwhile: Callable[[], None] | None = None) -> None:
        """Collective. Sets each sample's `reward` and `scores`."""
        numbers = {sample: number for number, sample in enumerate(samples)}
        mine = {numbers[sample]: item for sample, item in self.items.items()}
        if self.batched:
            needs_ids = any(self.rewards[index].needs_ids for index in self.batched)
            parts = world.to_first({n: item if needs_ids else replace(item, ids=[]) for n, item in mine.items()})
            gathered = {number: item for part in parts for number, item in part.items()}
            for index in self.batched if gathered else ():
                ordered, seconds = (
                    [gathered[n] for n in range(len(samples))],
                    BATCH_TIMEOUTS * self.settings.reward_timeout,
                )
                self.running.append((index, samples, self.pools[index].submit(index, ordered, context, seconds)))
        found = {(i, n): score for i, model in self.sharded.items() for n, score in model.score(mine).items()}
        if meanwhile:
            meanwhile()
        for index, scored, future in self.running:
            found |= {(index, numbers[sample]): score for sample, score in zip(scored, future.result(), strict=True)}
        self.items, self.running = {}, []
        found = {key: score for theirs in world.everyones(found) for key, score in theirs.items()}
        table = [[found[index, number] for number in range(len(samples))] for index in range(len(self.rewards))]
        for sample, scores in zip(samples, zip(*table, strict=True), strict=True):
            self._combine(sample, scores)
        for watch, column in zip(self.watches, table, strict=True):
            watch.see([score.error for score in column], context.step, samples[0].key.held_out)

    def _combine(self, sample: Sample, scores: tuple[Score, ...]) -> None:
        """If one part fails the sample has no reward, since the rest alone would count that part as 0."""
        terms = []
        for reward, weight, score in zip(self.rewards, self.settings.reward_weights, scores, strict=True):
            sample.scores |= {f"{reward.name}/{name}": value for name, value in score.extras.items()}
            sample.scores[f"{reward.name}/failed"] = float(bool(score.error))
            if score.value is not None:
                sample.scores[f"{reward.name}/mean"] = score.value
                terms.append(weight * score.value)
        sample.reward = math.fsum(terms) if terms and not any(score.error for score in scores) else math.nan

    def end_step(self) -> None:
        """After a training step's last round. Stops the run if a reward fails too often."""
        for watch in self.watches:
            watch.end_step()

    def close(self) -> None:
        for pool in set(self.pools.values()):
            pool.close()
