"""Score each sample of one task once with every reward, and tell all ranks."""

from dataclasses import dataclass, replace
from typing import Any, Protocol

from megarl.config.rewards import RewardSettings
from megarl.reward_types import RewardContext, RewardInfo, RewardInput, RewardSpec, Score
from megarl.rewards.decoding import ResponseDecoder
from megarl.rewards.monitoring import FailureMonitor, warn_if_constant
from megarl.rewards.pool import PendingScores, RewardPool, recorded_error, weighted_sum
from megarl.runtime.ranks import RankGroup
from megarl.trajectories import FinishReason, RolloutRequest, ScoredTrajectory, Trajectory, TrajectoryHeader


class CollectiveReward(Protocol):
    """A reward that all ranks compute together."""

    def score(self, items: dict[int, RewardInput]) -> dict[int, Score]: ...


@dataclass(frozen=True)
class TaskFacts:
    """What rewards are told of their task."""

    name: str
    max_new_tokens: int
    columns: tuple[str, ...]
    held_out_columns: tuple[str, ...]

    def added_to(self, context: RewardContext, held_out: bool) -> RewardContext:
        columns = self.held_out_columns if held_out else self.columns
        return replace(context, max_new_tokens=self.max_new_tokens, columns=columns)


class TaskScorer:
    """Per-sample rewards run beside the sample's engine. A batched one gets the task's part of a step, on rank 0."""

    def __init__(
        self,
        task: TaskFacts,
        settings: RewardSettings,
        rewards: list[RewardInfo],
        specs: dict[int, RewardSpec],
        tokenizer: Any,
        engines: int,
        ranks: RankGroup,
        episodes: RewardInfo | None = None,
    ) -> None:
        """`specs` are the rewards that run in worker processes: all but sharded models.

        `episodes` names the tools, environment or agent. Their reward and their failures count as one more reward's.
        """
        self.task = task
        self.settings = settings
        self.rewards = rewards
        self.ranks = ranks
        self.texts = ResponseDecoder(settings, tokenizer)
        self.per_sample = [index for index in specs if not rewards[index].batched]
        self.batched = [index for index in specs if rewards[index].batched]
        here = self.per_sample if self.ranks.rank % (self.ranks.size // engines) == 0 else []
        if self.ranks.rank == 0:
            here = here + self.batched
        self.pool = RewardPool(settings, rewards, {index: specs[index] for index in here}, engines)
        self.sharded: dict[int, CollectiveReward] = {}
        self.items: dict[RolloutRequest, RewardInput] = {}
        self.running: list[tuple[int, list[RolloutRequest], PendingScores]] = []
        self.parts = [*rewards, episodes] if episodes else rewards
        self.own: dict[RolloutRequest, Score] = {}
        self.monitors = [
            FailureMonitor(part.name, settings.max_reward_failures, part is episodes, task.name) for part in self.parts
        ]
        self.has_scored_for_training = False

    def begin(self, trajectory: Trajectory, context: RewardContext) -> None:
        request = trajectory.request
        context = self.task.added_to(context, request.key.held_out)
        prompt = trajectory.sequences[0].prompt
        responses = [sequence.response for sequence in trajectory.sequences]
        ids = [token for response in responses for token in response.ids.tolist()]
        stopped = trajectory.finish_reason is FinishReason.STOPPED
        item = RewardInput("", ids, stopped, prompt.content, prompt.answer, prompt.source, prompt.columns)
        item.images = tuple(image.source for image in prompt.images)
        shown = prompt.images if trajectory.sequences[1:] else trajectory.sequences[0].images  # or their order is lost
        item.observed_images = tuple(image.source for image in shown[len(prompt.images) :])
        item.raw_images = tuple(self.texts.decode(list(image.ids)) for image in shown)
        if trajectory.messages is not None:
            error = recorded_error(trajectory.error)
            # Before the model has generated anything, as in `reset`, no response can be the cause.
            self.own[request] = Score(None if error else trajectory.reward, error=error, outage=not ids)
            if error:  # a broken episode is shown to no reward
                return
            item.messages = trajectory.messages
            item.num_sampled_tokens = sum(int(response.loss_mask.sum()) for response in responses)
            item.tool_rewards = trajectory.tool_rewards
            item.environment = trajectory.environment
        self.items[request] = self.texts.fill(item, prompt.ids, trajectory.last_turn_ids, trajectory.closing_text)
        for index in self.per_sample:
            self.running.append((index, [request], self.pool.submit(index, [item], context)))

    def finish(self, headers: list[TrajectoryHeader], context: RewardContext) -> list[ScoredTrajectory]:
        """Collective, after `start_batched`. A failed sample's floor is not applied yet."""
        numbers = {header.request: number for number, header in enumerate(headers)}
        mine = {number: self.items.pop(request) for request, number in numbers.items() if request in self.items}
        found = {(i, n): score for i, model in self.sharded.items() for n, score in model.score(mine).items()}
        for index, requests, pending in self.running:
            if requests[0] in numbers:
                found |= {(index, numbers[request]): score for request, score in zip(requests, pending(), strict=True)}
        self.running = [entry for entry in self.running if entry[1][0] not in numbers]
        found |= {(len(self.rewards), n): score for n, score in self._episode_scores(headers).items()}
        found = {key: score for theirs in self.ranks.all_gather(found) for key, score in theirs.items()}
        table = [[found.get((i, n)) or Score() for n in range(len(headers))] for i in range(len(self.parts))]
        held_out = headers[0].key.held_out
        is_first = not held_out and not context.step and not self.has_scored_for_training
        for reward, monitor, column in zip(self.parts, self.monitors, table, strict=True):
            monitor.record([score.error for score in column], context.step, held_out)
            if is_first and mine and reward in self.rewards:
                warn_if_constant(reward, column, mine[min(mine)], self.task.name)
        self.has_scored_for_training |= not held_out
        return [self._scored(one, [column[n] for column in table]) for n, one in enumerate(headers)]

    def _episode_scores(self, headers: list[TrajectoryHeader]) -> dict[int, Score]:
        """Collective. Returns what the tools, environment or agent gave to the trajectories that this rank owns.

        An agent that was cut off has failed, unless it gives no rewards in any case and others judge its episode.
        """
        if len(self.parts) == len(self.rewards):
            return {}
        scores = {number: self.own.pop(one.request) for number, one in enumerate(headers) if one.request in self.own}
        if any(self.ranks.all_gather(any(score.value is not None for score in scores.values()))) or not self.rewards:
            for number, score in scores.items():
                if (trajectory := headers[number].trajectory) and trajectory.cut_off:
                    score.error = score.error or recorded_error(trajectory.cut_off)
        return scores

    def _scored(self, header: TrajectoryHeader, scores: list[Score]) -> ScoredTrajectory:
        weights = [*self.settings.reward_weights, 1.0][: len(self.parts)]
        reward, figures = weighted_sum(self.parts, weights, scores)
        errors = {part.name: score.error for part, score in zip(self.parts, scores, strict=True) if score.error}
        takes_floor = header.key.held_out and bool(errors)
        if not header.key.held_out and any(score.error and not score.outage for score in scores):
            rule = self.settings.failure_reward
            takes_floor = rule == "lowest"
            reward = reward if isinstance(rule, str) else rule
        return ScoredTrajectory(**vars(header), reward=reward, scores=figures, errors=errors, takes_floor=takes_floor)

    def start_batched(self, headers: list[TrajectoryHeader], context: RewardContext) -> None:
        """Collective."""
        if not self.batched:
            return
        context = self.task.added_to(context, headers[0].key.held_out)
        mine = {number: self.items[one.request] for number, one in enumerate(headers) if one.request in self.items}
        needs_ids = any(self.rewards[index].needs_ids for index in self.batched)
        parts = self.ranks.gather({n: item if needs_ids else replace(item, ids=[]) for n, item in mine.items()})
        if gathered := {number: item for part in parts for number, item in part.items()}:
            requests = [headers[number].request for number in sorted(gathered)]
            items = [gathered[number] for number in sorted(gathered)]
            self.running += [(index, requests, self.pool.submit(index, items, context)) for index in self.batched]
