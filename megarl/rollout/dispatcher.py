"""Spread requests over the engines, step each engine, and tell every rank what has finished."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import batched, groupby
from typing import Any

from megarl.config.process_grid import ProcessGrid
from megarl.rollout.driver import EngineDriver
from megarl.rollout.sampled_turns import History
from megarl.runtime.ranks import RankGroup
from megarl.trajectories import RolloutRequest, Trajectory, TrajectoryHeader

OnFinish = Callable[[Trajectory], None]


@dataclass(eq=False)
class Submission:
    """A request that was submitted, as a future is to a call. Only its dispatcher writes to it."""

    request: RolloutRequest
    on_finish: OnFinish  # called on the owner, at once
    history: History = field(default_factory=list)  # on the owner: what has been sampled so far
    engine: int | None = None  # None while it is queued
    result: TrajectoryHeader | None = None


def by_prompt(submissions: list[Submission]) -> list[list[Submission]]:
    """Returns the runs of one group and prompt, which share an engine's prefix cache if they stay together."""

    def prompt_of(submission: Submission) -> tuple[object, ...]:
        request = submission.request
        return request.key.step, request.key.group, request.prompt.ids

    return [list(run) for _, run in groupby(submissions, prompt_of)]


def balanced_engines(submissions: list[Submission], engines: int) -> dict[Submission, int]:
    """Gives each engine equally many requests and a like mix of prompt lengths, with groups whole where they can be."""
    groups = sorted(by_prompt(submissions), key=lambda group: len(group[0].request.prompt.ids))
    ordered = [submission for engine in range(engines) for group in groups[engine::engines] for submission in group]
    return {submission: place * engines // len(ordered) for place, submission in enumerate(ordered)}


class Dispatcher:
    """The unfinished requests of all engines. Every rank makes the same calls, and so knows the same.

    Engines exchange results after a number of their steps, never after a time, so a job always dispatches alike.
    """

    def __init__(self, driver: EngineDriver, grid: ProcessGrid, ranks: RankGroup) -> None:
        self.driver = driver
        self.grid = grid
        self.ranks = ranks
        self.queue: deque[list[Submission]] = deque()
        self.running: list[Submission] = []
        self.loads = [0] * grid.engines
        # A few wait in each engine, to take the places that come free before the next dispatch.
        self.engine_sequences = driver.engine.limits.sequences
        has_episodes = any(task.settings.has_episodes for task in driver.tasks.values())
        self.full_load = self.engine_sequences + (
            self.engine_sequences if has_episodes else -(-self.engine_sequences // 4)
        )

    @property
    def has_room(self) -> bool:
        return min(self.loads) < self.full_load

    def add(self, submissions: list[Submission], balance: bool) -> None:
        """With `balance`, requests that fit at once are split evenly. Otherwise engines take groups as they empty."""
        engines = self.grid.engines
        if balance and (engines == 1 or -(-len(submissions) // engines) <= self.full_load):
            assigned = balanced_engines(submissions, engines)
            for submission in submissions:
                self.start(submission, assigned[submission])
        else:
            self.queue.extend(by_prompt(submissions))
            self._start_queued()

    def start(self, submission: Submission, engine: int) -> None:
        submission.engine = engine
        self.running.append(submission)
        self.loads[engine] += 1
        if self.owner_of(engine) == self.ranks.rank:
            self.driver.add(submission.request, submission.history, partial(self._finish, submission))

    def owner_of(self, engine: int) -> int:
        return engine * self.grid.rollout_tp

    def run_some_steps(self, on_tokens: Callable[[int], Any] = lambda count: None) -> None:
        self._start_queued()
        longest = max(task.max_new_tokens for task in self.driver.tasks.values())
        steps = max(2, min(16, longest // 64))
        self._drive(lambda: self.driver.run(steps, on_tokens))

    def run_until_finished(self, on_tokens: Callable[[int], Any]) -> None:
        while self.queue:
            self.run_some_steps(on_tokens)
        self._drive(lambda: self.driver.run(None, on_tokens))

    def replay_histories(self) -> None:
        self._drive(self.driver.replay_histories)

    def pause(self) -> None:
        self._drive(self.driver.pause)

    def _start_queued(self) -> None:
        """Each group goes to the emptiest engine, whole if an engine can run it whole."""
        while self.queue and self.has_room:
            for part in batched(self.queue.popleft(), self.engine_sequences):
                engine = self.loads.index(min(self.loads))
                for submission in part:
                    self.start(submission, engine)

    def _finish(self, submission: Submission, trajectory: Trajectory) -> None:
        submission.result = TrajectoryHeader.of(trajectory, self.ranks.rank)
        submission.on_finish(trajectory)

    def _drive(self, on_owner: Callable[[], None]) -> None:
        """Runs `on_owner` on each engine's first rank while its others follow, and then shares the new headers."""
        if self.ranks.rank % self.grid.rollout_tp == 0:
            on_owner()
        else:
            self.driver.follow()
        distinct: dict[tuple[int, ...], list[int]] = {}
        mine = {n: self._to_send(one.result, distinct) for n, one in enumerate(self.running) if one.result}
        for theirs in self.ranks.all_gather(mine, after_io=False):
            for number, header in theirs.items():
                submission = self.running[number]
                self.loads[header.owner // self.grid.rollout_tp] -= 1
                submission.result = submission.result or _received(header, submission.request)
        self.running = [submission for submission in self.running if not submission.result]

    @staticmethod
    def _to_send(header: TrajectoryHeader, distinct: dict[tuple[int, ...], list[int]]) -> TrajectoryHeader:
        """Leaves out what every rank has: the request and its prompt. Other equal prompts travel once."""

        def ids_to_send(ids: list[int]) -> list[int]:
            return [] if ids is header.request.prompt.ids else distinct.setdefault(tuple(ids), ids)

        sequences = tuple(one._replace(prompt_ids=ids_to_send(one.prompt_ids)) for one in header.sequences)
        return replace(header, request=RolloutRequest(), sequences=sequences, trajectory=None)


def _received(header: TrajectoryHeader, request: RolloutRequest) -> TrajectoryHeader:
    sequences = tuple(one._replace(prompt_ids=one.prompt_ids or request.prompt.ids) for one in header.sequences)
    return replace(header, request=request, sequences=sequences)
