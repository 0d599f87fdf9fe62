"""The trainer's side of the episodes' processes."""

from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from megarl.config.episodes import EpisodeSettings
from megarl.environments.exchange import Observation, Order, Plan, Schema
from megarl.environments.scene import Loaded
from megarl.errors import UsageError
from megarl.workers.forks import Fork, Forks
from megarl.workers.specs import check_file
from megarl.workers.worker import START_SECONDS, CallError, TimedOut, Worker

# A process interrupts an overdue call itself. If it has not said so this much later, it is stuck.
GRACE_SECONDS = 2.0


def plan_of(settings: EpisodeSettings) -> Plan:
    return Plan(
        settings.tools, settings.environment, settings.agent, settings.tool_timeout, settings.max_observation_chars
    )


def describe(settings: EpisodeSettings) -> dict[str | None, list[Schema]]:
    """Loads the user's code in a worker, and gives the tools' schemas for each environment."""
    given: dict[str, list[Any]] = {
        "--tools": settings.tools,
        "--environment": [settings.environment],
        "--agent": [settings.agent],
    }
    for flag, targets in given.items():
        for target in targets:
            if isinstance(target, str):
                check_file(target, flag)
    with Worker(partial(Loaded, plan_of(settings))) as worker:
        try:
            return worker.call("describe", seconds=START_SECONDS).result()
        except CallError as error:
            flags = " or ".join(flag for flag, targets in given.items() if any(targets))
            raise UsageError(f"The code of {flags} could not load:\n{error}") from None


class Host:
    """Each episode waits for its process on a thread of its own. Carried ones may do so during an evaluation."""

    def __init__(self, settings: EpisodeSettings) -> None:
        self.seconds = settings.tool_timeout + GRACE_SECONDS
        self.forks = Forks(partial(Loaded, plan_of(settings)))
        self.threads = ThreadPoolExecutor(2 * settings.episode_concurrency, "episode")

    def close(self) -> None:
        self.forks.close()
        self.threads.shutdown(cancel_futures=True)


class Process:
    """One episode's. Every future may raise `CallError`, after which the process is gone."""

    def __init__(self, host: Host, row: dict[str, Any], seed: int) -> None:
        self.host, self.opening = host, Order("open", (row, seed))
        self.fork: Fork | None = None

    def send(self, message: Any) -> Future[Any]:
        return self.host.threads.submit(self._exchange, message)

    def call_alone(self, name: str, arguments: dict[str, Any]) -> Future[Any]:
        """A tool of no environment has no state to lose, so one that is late is killed and the episode goes on."""
        return self.host.threads.submit(self._call_alone, Order("call", (name, arguments)))

    def end(self) -> None:
        if self.fork:
            self.fork.end()
        self.fork = None

    def _exchange(self, message: Any) -> Any:
        self.fork = self.fork or self.host.forks.fork()
        try:
            return self.fork.exchange(message, self.host.seconds)
        except CallError:
            self.fork = None
            raise

    def _call_alone(self, order: Order) -> Any:
        if not self.fork:
            self._exchange(self.opening)
        try:
            result = self._exchange(order)
        except TimedOut:
            return Observation(str({"error": "The tool timed out."}), failed=True)
        if isinstance(result, Observation) and result.timed_out:
            self.end()
        return result
