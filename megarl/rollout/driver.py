"""Run many episodes on one engine. Its first rank advances them, and tells the others what to submit."""

import itertools
import pickle
from collections import Counter, deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from megarl.rollout.agent import follow_agent
from megarl.rollout.attention_replicas import on_any_replica
from megarl.rollout.engine import Engine, EngineOutput, EngineRequest
from megarl.rollout.episode_state import Episode, EpisodeConfig, EpisodeSteps, SampledTurn, TurnRequest
from megarl.rollout.sampled_turns import History, recorded_turn
from megarl.rollout.tool_and_env_loop import converse, respond
from megarl.trajectories import FinishReason, RolloutRequest, Trajectory

IDLE_SECONDS = 1.0  # between commands while every episode waits for its tool, so that no rank's wait times out
BRIEFLY_IDLE_SECONDS = 0.02  # likewise, while other engines or replicas may wait for this one


@dataclass
class EngineCommand:
    submit: list[EngineRequest] = field(default_factory=list)
    step: bool = True
    interrupt: bool = False
    is_last: bool = False


@dataclass
class EngineStats:
    steps: int = 0
    sequences: int = 0  # summed over its steps
    prompt_tokens: int = 0
    cached_tokens: int = 0


class _Waiting(NamedTuple):
    number: int
    request: RolloutRequest
    history: History
    on_finish: Callable[[Trajectory], None]


@dataclass(eq=False)
class _Running:
    number: int  # in the order of arrival
    episode: Episode
    steps: EpisodeSteps[None]
    history: History
    on_finish: Callable[[Trajectory], None]


class EngineDriver:
    """The engine's other ranks call `follow` whenever the first calls `run`, `replay_histories` or `pause`.

    With --rollout-dp each attention replica has a driver, and before each step they agree whether to take it.
    """

    def __init__(self, engine: Engine, tasks: Mapping[str, EpisodeConfig]) -> None:
        self.engine = engine
        self.tasks = tasks
        self.version = 0
        self.stats = EngineStats()
        self.arrivals = itertools.count()
        self.waiting = {name: deque[_Waiting]() for name in tasks}
        self.running: set[_Running] = set()
        self.running_by_task = Counter[str]()
        self.ready: list[tuple[_Running, TurnRequest]] = []  # to be submitted
        self.in_engine: dict[int, tuple[_Running, TurnRequest]] = {}  # by request
        self.answered: SimpleQueue[tuple[_Running, Future[Any]]] = SimpleQueue()
        self.unused_tokens = 0  # of episodes that ended early, not yet counted as progress

    def add(self, request: RolloutRequest, history: History, on_finish: Callable[[Trajectory], None]) -> None:
        """`history` gains each turn as it is sampled."""
        self.waiting[request.task].append(_Waiting(next(self.arrivals), request, history, on_finish))

    def run(self, steps: int | None, on_tokens: Callable[[int], Any]) -> None:
        """Runs so many engine steps, or with None until all episodes have finished."""
        is_alone = steps is None and self.engine.replicas == 1
        for _ in itertools.count() if steps is None else range(steps):
            has_requests = self._find_requests(IDLE_SECONDS if is_alone else BRIEFLY_IDLE_SECONDS)
            if not has_requests and (steps or not on_any_replica(bool(self.running))):
                break
            self._command(EngineCommand(self._requests(), step=has_requests))
            on_tokens(self.engine.sampled_tokens + self.unused_tokens)
            self.unused_tokens = 0
        self._broadcast(EngineCommand(is_last=True))

    def replay_histories(self) -> None:
        """Advances restored episodes as far as their histories go."""
        self._advance_episodes(0)
        while len(self.ready) < len(self.running):
            self._advance_episodes(IDLE_SECONDS, wait_for_all=True)
            self._command(EngineCommand(step=False))
        self.pause()

    def pause(self) -> None:
        """Empties the engine. The next `run` takes up each turn where it was, oldest episode first."""
        self._command(EngineCommand(interrupt=True))
        self.ready.sort(key=lambda pair: pair[0].number)
        self._broadcast(EngineCommand(is_last=True))

    def follow(self) -> None:
        while not (command := self._broadcast(None)).is_last:
            self._execute(command)

    def _find_requests(self, seconds: float) -> bool:
        """Returns whether any replica has a turn to sample. Only if none has one does it wait for its episodes."""
        for wait in (0, seconds):
            self._advance_episodes(wait)
            if on_any_replica(bool(self.ready or self.in_engine)):
                return True
        return False

    def _advance_episodes(self, seconds: float, wait_for_all: bool = False) -> None:
        """Advances the episodes that can. It waits for one only if the engine would stand idle."""
        self._start_waiting()
        with suppress(Empty):
            while self.running:
                waits = len(self.ready) < len(self.running) if wait_for_all else not self.ready and not self.in_engine
                running, future = self.answered.get(waits, seconds)
                if error := future.exception():
                    self._advance(running, running.steps.throw, error)
                else:
                    self._advance(running, running.steps.send, future.result())
                self._start_waiting()

    def _start_waiting(self) -> None:
        """Starts requests in their order of arrival, passing over those whose task is at its concurrency."""
        while queues := [queue for task, queue in self.waiting.items() if queue and self._has_room(task)]:
            number, request, history, on_finish = min(queues, key=lambda queue: queue[0].number).popleft()
            episode = Episode(request, self.tasks[request.task])
            settings = episode.config.settings
            steps_of = follow_agent if settings.has_agent else converse if settings.has_episodes else respond
            running = _Running(number, episode, steps_of(episode), history, on_finish)
            self.running.add(running)
            self.running_by_task[request.task] += 1
            self._advance(running, running.steps.send, None)

    def _has_room(self, task: str) -> bool:
        settings = self.tasks[task].settings
        return not settings.has_episodes or self.running_by_task[task] < settings.episode_concurrency

    def _advance(self, running: _Running, resume: Callable[[Any], TurnRequest | Future[Any]], value: Any) -> None:
        try:
            wanted = resume(value)
            while isinstance(wanted, TurnRequest):
                record = recorded_turn(running.history, running.episode.turns, wanted)
                if record.finish_reason is FinishReason.RUNNING:
                    self.ready.append((running, wanted))
                    return
                wanted = running.steps.send(SampledTurn(record.tokens, record.finish_reason, record.routes))
            wanted.add_done_callback(lambda future: self.answered.put((running, future)))
        except StopIteration:
            self.running.remove(running)
            self.running_by_task[running.episode.request.task] -= 1
            self.unused_tokens += running.episode.tokens_left
            running.on_finish(running.episode.trajectory())

    def _requests(self) -> list[EngineRequest]:
        requests = []
        # Cached, so that a group's features are sent once.
        encode_images = cache(partial(self.engine.encode_images, version=self.version))
        for running, turn in self.ready:
            record = running.history[-1]
            begun = record.tokens.ids.tolist()
            request = EngineRequest(
                running.number,
                turn.prompt_ids + begun if begun else turn.prompt_ids,
                turn.seed,
                turn.max_tokens - len(begun),
                turn.stop,
                len(begun),
                record.routes_from(turn),
                encode_images(turn.images),
            )
            requests.append(request)
            self.in_engine[running.number] = running, turn
            self.stats.prompt_tokens += len(request.prompt_ids)
        self.ready = []
        return requests

    def _command(self, command: EngineCommand) -> None:
        for output in self._execute(self._broadcast(command)):
            running, turn = self.in_engine.pop(output.number)
            self.stats.cached_tokens += output.cached
            record = running.history[-1].extended(output, self.version, turn, running.episode.config.chat_tokenizer)
            running.history[-1] = record
            if record.finish_reason is FinishReason.RUNNING:
                self.ready.append((running, turn))
            else:
                self._advance(
                    running, running.steps.send, SampledTurn(record.tokens, record.finish_reason, record.routes)
                )

    def _execute(self, command: EngineCommand) -> list[EngineOutput]:
        self.engine.sampled_tokens = 0
        if command.interrupt:
            return self.engine.interrupt()
        for request in command.submit:
            self.engine.submit(request)
        if not command.step:
            return []
        outputs = self.engine.step()
        self.stats.steps += 1
        self.stats.sequences += self.engine.sampled_tokens
        return outputs

    def _broadcast(self, command: EngineCommand | None) -> EngineCommand:
        """Returns the first rank's command. Most steps have an empty one, and cost one broadcast of eight bytes."""
        group = self.engine.host_group
        if command and group.size() == 1:
            return command
        data = pickle.dumps(command) if command and command != EngineCommand() else b""
        size = torch.tensor([len(data)])
        dist.broadcast(size, group=group, group_src=0)
        if not size:
            return EngineCommand()
        buffer = bytearray(data or int(size))
        dist.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), group=group, group_src=0)
        return command or pickle.loads(buffer)
