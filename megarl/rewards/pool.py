"""The worker processes that run one rank's rewards, and the weighted sum of their scores."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial

from megarl import console
from megarl.config.rewards import RewardSettings
from megarl.reward_types import RewardContext, RewardInfo, RewardInput, RewardSpec, Score
from megarl.rewards.loading import is_built_in, service_builder
from megarl.workers.pool import WorkerPool
from megarl.workers.worker import CallError, TimedOut

BATCH_TIMEOUTS = 10
MAX_ERROR_CHARACTERS = 6000

PendingScores = Callable[[], list[Score]]  # waits for the scores


class RewardPool:
    """One rank's reward processes.

    The built-in rewards share processes. Every other has its own, so that two files' imports never meet.
    """

    def __init__(
        self, settings: RewardSettings, rewards: list[RewardInfo], specs: dict[int, RewardSpec], num_pools: int = 1
    ) -> None:
        """Start processes for `specs`. The job's `num_pools` pools share --reward-concurrency equally."""
        self.settings = settings
        self.rewards = rewards
        self.pools: dict[int, WorkerPool] = {}
        if built_in := {index: spec for index, spec in specs.items() if is_built_in(spec)}:
            process = next(iter(built_in.values())).process
            shared = WorkerPool(service_builder(built_in), settings.reward_workers, process=process)
            self.pools |= dict.fromkeys(built_in, shared)
        for index in specs.keys() - built_in.keys():
            build = service_builder({index: specs[index]})
            if rewards[index].batched:  # one process, since such a function may keep state between calls
                self.pools[index] = WorkerPool(build, 1, process=specs[index].process)
            else:
                in_flight = max(1, settings.reward_concurrency // num_pools) if rewards[index].concurrent else None
                self.pools[index] = WorkerPool(build, settings.reward_workers, in_flight, specs[index].process)

    def submit(self, index: int, items: list[RewardInput], context: RewardContext) -> PendingScores:
        """Start scoring the items with one reward, and return a function that waits for the scores."""
        batched = self.rewards[index].batched
        keeps_own_time = self.rewards[index].built_in == "code"  # which leaves out the wait for a core
        seconds = self.settings.reward_timeout * (BATCH_TIMEOUTS if batched or keeps_own_time else 1)
        future = self.pools[index].submit("score", index, items, context, seconds=seconds)
        return partial(_scores, future, len(items), batched)

    def close(self) -> None:
        for pool in set(self.pools.values()):
            pool.close()


def _scores(future: Future[list[Score]], count: int, batched: bool) -> list[Score]:
    """Wait for the scores. A batched call that fails as a whole is an outage, since no one response is to blame."""
    try:
        scores = future.result()
    except CallError as error:
        advice = " (see --reward-timeout)" if isinstance(error, TimedOut) else ""
        scores = [Score(error=f"{error}{advice}", outage=batched) for _ in range(count)]
    for score in scores:
        score.error = recorded_error(score.error)
    return scores


def recorded_error(error: str) -> str:
    """Return the error without credentials, and short enough to send to every rank."""
    error = console.censored(error)
    half = MAX_ERROR_CHARACTERS // 2
    return error if len(error) <= MAX_ERROR_CHARACTERS else f"{error[:half]} [...] {error[-half:]}"


def weighted_sum(
    rewards: list[RewardInfo], weights: Sequence[float], scores: Sequence[Score]
) -> tuple[float, dict[str, float]]:
    """Return the total and each reward's metrics. The total is NaN if one failed: a sum would count that as 0."""
    terms = []
    metrics = dict[str, float]()
    for reward, weight, score in zip(rewards, weights, scores, strict=True):
        metrics |= {f"{reward.name}/{name}": value for name, value in score.extras.items()}
        metrics[f"{reward.name}/failed"] = float(bool(score.error))
        if score.value is not None:
            metrics[f"{reward.name}/mean"] = score.value
            terms.append(weight * score.value)
    return math.fsum(terms) if terms and not any(score.error for score in scores) else math.nan, metrics
