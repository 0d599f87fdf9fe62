"""Score each sample once with every reward, and tell all ranks."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

from megarl.algorithms.failures import apply_floors
from megarl.config.rewards import RewardSettings
from megarl.reward_types import RewardContext, RewardInfo, RewardInput, RewardSpec, Score
from megarl.rewards.decoding import ResponseDecoder
from megarl.rewards.monitoring import FailureMonitor, warn_if_constant
from megarl.rewards.pool import PendingScores, RewardPool, recorded_error, weighted_sum
from megarl.runtime import world
from megarl.samples import Sample, Status


class CollectiveReward(Protocol):
    """A reward that all ranks compute together."""

    def score(self, items: dict[int, RewardInput]) -> dict[int, Score]: ...


class Scorer:
    """Per-sample rewards run beside the engine that drew the sample. A batched one gets the whole step, on rank 0."""

    def __init__(
        self,
        settings: RewardSettings,
        rewards: list[RewardInfo],
        specs: dict[int, RewardSpec],
        tokenizer: Any,
        engines: int,
        episodes: RewardInfo | None = None,
    ) -> None:
        """`specs` are the rewards that run in worker processes: all but sharded models.

        `episodes` names the tools, environment or agent. Their reward and their failures count as one more reward's.
        """
        self.settings, self.rewards, self.texts = settings, rewards, ResponseDecoder(settings, tokenizer)
        self.per_sample = [index for index in specs if not rewards[index].batched]
        self.batched = [index for index in specs if rewards[index].batched]
        here = self.per_sample if world.rank() % (world.size() // engines) == 0 else []
        if world.rank() == 0:
            here = here + self.batched
        self.pool = RewardPool(settings, rewards, {index: specs[index] for index in here}, engines)
        self.sharded: dict[int, CollectiveReward] = {}
        self.items: dict[Sample, RewardInput] = {}
        self.running: list[tuple[int, list[Sample], PendingScores]] = []
        self.parts = [*rewards, episodes] if episodes else rewards
        self.own: dict[Sample, Score] = {}
        self.watches = [
            FailureMonitor(part.name, settings.max_reward_failures, part is episodes) for part in self.parts
        ]
        self.has_scored_for_training = False

    def begin(self, sample: Sample, context: RewardContext) -> None:
        """On the sample's owner, as soon as it is finished."""
        prompt, stopped, transcript = sample.prompt, sample.status is Status.STOPPED, sample.transcript
        ids = [token for row in sample.rows for token in row.tokens.ids.tolist()]
        item = RewardInput("", ids, stopped, prompt.content, prompt.answer, prompt.source, prompt.columns)
        item.images = tuple(image.source for image in prompt.images)
        if transcript:
            error = recorded_error(transcript.error)
            # Before the model has said anything, as in `reset`, no response can be the cause.
            self.own[sample] = Score(None if error else transcript.reward, error=error, outage=not ids)
            if error:  # a broken episode is shown to no reward
                return
            item.messages, item.num_sampled_tokens = transcript.messages, sample.chosen_in_all
            item.tool_rewards, item.environment = transcript.tool_rewards, transcript.environment
        last_turn = transcript.last_turn if transcript else None
        self.items[sample] = self.texts.fill(item, prompt.ids, last_turn, sample.closing)
        for index in self.per_sample:
            self.running.append((index, [sample], self.pool.submit(index, [item], context)))

    def finish(
        self, samples: list[Sample], context: RewardContext, meanwhile: Callable[[], None] | None = None
    ) -> None:
        """Collective. Sets each sample's `reward`, `scores` and `errors`. Others that have begun are left for later."""
        numbers = {sample: number for number, sample in enumerate(samples)}
        mine = {number: self.items.pop(sample) for sample, number in numbers.items() if sample in self.items}
        self._start_batched(samples, mine, context)
        found = {(i, n): score for i, model in self.sharded.items() for n, score in model.score(mine).items()}
        if meanwhile:
            meanwhile()
        for index, scored, pending in self.running:
            if scored[0] in numbers:
                found |= {(index, numbers[sample]): score for sample, score in zip(scored, pending(), strict=True)}
        self.running = [entry for entry in self.running if entry[1][0] not in numbers]
        found |= {(len(self.rewards), n): score for n, score in self._episode_scores(samples).items()}
        found = {key: score for theirs in world.everyones(found) for key, score in theirs.items()}
        table = [[found.get((i, n)) or Score() for n in range(len(samples))] for i in range(len(self.parts))]
        for number, sample in enumerate(samples):
            self._set_reward(sample, [column[number] for column in table])
        apply_floors(samples)
        held_out = samples[0].key.held_out
        for reward, watch, column in zip(self.parts, self.watches, table, strict=True):
            watch.record([score.error for score in column], context.step, held_out)
            if (
                mine
                and reward in self.rewards
                and not held_out
                and not context.step
                and not self.has_scored_for_training
            ):
                warn_if_constant(reward, column, mine[min(mine)])
        self.has_scored_for_training |= not held_out

    def _episode_scores(self, samples: list[Sample]) -> dict[int, Score]:
        """Collective. What the tools, environment or agent gave to those of the samples that this rank holds.

        An agent that was cut off has failed, unless it gives no rewards in any case and others judge its episode.
        """
        if len(self.parts) == len(self.rewards):
            return {}
        scores = {number: self.own.pop(sample) for number, sample in enumerate(samples) if sample in self.own}
        if any(world.everyones(any(score.value is not None for score in scores.values()))) or not self.rewards:
            for number, score in scores.items():
                if (transcript := samples[number].transcript) and transcript.cut_off:
                    score.error = score.error or recorded_error(transcript.cut_off)
        return scores

    def _set_reward(self, sample: Sample, scores: list[Score]) -> None:
        weights = [*self.settings.reward_weights, 1.0][: len(self.parts)]
        sample.reward, sample.scores = weighted_sum(self.parts, weights, scores)
        sample.errors = {part.name: score.error for part, score in zip(self.parts, scores, strict=True) if score.error}
        if sample.key.held_out:
            sample.takes_floor = sample.failed
        elif any(score.error and not score.outage for score in scores):
            rule = self.settings.failure_reward
            sample.takes_floor = rule == "lowest"
            if not isinstance(rule, str):
                sample.reward = rule

    def _start_batched(self, samples: list[Sample], mine: dict[int, RewardInput], context: RewardContext) -> None:
        if not self.batched:
            return
        needs_ids = any(self.rewards[index].needs_ids for index in self.batched)
        parts = world.to_first({n: item if needs_ids else replace(item, ids=[]) for n, item in mine.items()})
        if gathered := {number: item for part in parts for number, item in part.items()}:
            scored, ordered = [samples[n] for n in sorted(gathered)], [gathered[n] for n in sorted(gathered)]
            self.running += [(index, scored, self.pool.submit(index, ordered, context)) for index in self.batched]

    def end_step(self) -> None:
        """After a training step's last round. Stops the run if a reward fails too often."""
        for watch in self.watches:
            watch.end_step()

    def close(self) -> None:
        self.pool.close()
