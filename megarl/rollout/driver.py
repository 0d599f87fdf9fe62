"""Run many episodes on one engine. Its first rank plays them, and tells the others what to submit before each step."""

import itertools
import pickle
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from queue import Empty, SimpleQueue
from typing import Any

import torch
import torch.distributed as dist

from megarl.rollout.agent import follow_agent
from megarl.rollout.conversation import converse, respond
from megarl.rollout.engine import Engine, Reply, Request
from megarl.rollout.episode import Drawn, Episode, Play, Rules, Turn
from megarl.rollout.history import History, recall
from megarl.samples import Sample, Status

IDLE_SECONDS = 1.0  # between orders while every episode waits for its tool, so that no rank's wait times out
BRIEFLY_IDLE_SECONDS = 0.02  # likewise, while other engines wait for this one


@dataclass
class Orders:
    submit: list[Request] = field(default_factory=list)
    interrupt: bool = False
    is_last: bool = False


@dataclass
class Work:
    """What an engine has done."""

    steps: int = 0
    sequences: int = 0  # summed over its steps
    prompt_tokens: int = 0
    cached_tokens: int = 0


@dataclass(eq=False)
class _Running:
    number: int  # in the order of arrival
    episode: Episode
    play: Play[None]
    history: History


class Driver:
    """Its other ranks call `follow` whenever the first calls `run`, `catch_up` or `pause`."""

    def __init__(self, engine: Engine, rules: Rules, on_finish: Callable[[Sample], None]) -> None:
        self.engine, self.rules, self.on_finish = engine, rules, on_finish
        self.version, self.work, self.numbers = 0, Work(), itertools.count()
        self.waiting: deque[tuple[Sample, History]] = deque()
        self.running: set[_Running] = set()
        self.ready: list[tuple[_Running, Turn]] = []  # to be submitted
        self.drawing: dict[int, tuple[_Running, Turn]] = {}  # by request
        self.answered: SimpleQueue[tuple[_Running, Future[Any]]] = SimpleQueue()

    def add(self, sample: Sample, history: History) -> None:
        """`history` gains each turn as it is drawn."""
        self.waiting.append((sample, history))

    def run(self, steps: int | None, on_tokens: Callable[[int], Any]) -> None:
        """So many engine steps, or with None until all have finished."""
        for _ in itertools.count() if steps is None else range(steps):
            self._play(IDLE_SECONDS if steps is None else BRIEFLY_IDLE_SECONDS)
            if not self.running or (steps and not self.ready and not self.drawing):
                break
            self._order(Orders(self._requests()))
            on_tokens(self.engine.drawn)
        self._agree(Orders(is_last=True))

    def catch_up(self) -> None:
        """Plays restored episodes as far as their histories go."""
        self._play(0)
        while len(self.ready) < len(self.running):
            self._play(IDLE_SECONDS, patient=True)
            self._order(Orders())
        self.pause()

    def pause(self) -> None:
        """Leaves the engine empty. The next `run` takes up each turn where it was, oldest episode first."""
        self._order(Orders(interrupt=True))
        self.ready.sort(key=lambda pair: pair[0].number)
        self._agree(Orders(is_last=True))

    def follow(self) -> None:
        while not (orders := self._agree(None)).is_last:
            self._carry_out(orders)

    def _play(self, seconds: float, patient: bool = False) -> None:
        """Advances the episodes that can. It waits for one only if the engine would stand idle."""
        self._begin_waiting()
        with suppress(Empty):
            while self.running:
                is_idle = len(self.ready) < len(self.running) if patient else not self.ready and not self.drawing
                running, future = self.answered.get(is_idle, seconds)
                if error := future.exception():
                    self._advance(running, running.play.throw, error)
                else:
                    self._advance(running, running.play.send, future.result())
                self._begin_waiting()

    def _begin_waiting(self) -> None:
        settings = self.rules.settings
        play = follow_agent if settings.agent else converse if settings.has_episodes else respond
        while self.waiting and (not settings.has_episodes or len(self.running) < settings.episode_concurrency):
            sample, history = self.waiting.popleft()
            episode = Episode(sample, self.rules)
            self.running.add(running := _Running(next(self.numbers), episode, play(episode), history))
            self._advance(running, running.play.send, None)

    def _advance(self, running: _Running, resume: Callable[[Any], Turn | Future[Any]], value: Any) -> None:
        try:
            wanted = resume(value)
            while isinstance(wanted, Turn):
                past = recall(running.history, running.episode.turns, wanted)
                if past.status is Status.RUNNING:
                    self.ready.append((running, wanted))
                    return
                wanted = running.play.send(Drawn(past.tokens, past.status, past.routes))
            wanted.add_done_callback(lambda future: self.answered.put((running, future)))
        except StopIteration:
            self.running.remove(running)
            running.episode.finish()
            self.on_finish(running.episode.sample)

    def _requests(self) -> list[Request]:
        requests = []
        encode = cache(
            partial(self.engine.encode_images, version=self.version)
        )  # so that a group's features are sent once
        for running, turn in self.ready:
            begun = running.history[-1].tokens.ids.tolist()
            ids, room = turn.prompt_ids + begun if begun else turn.prompt_ids, turn.max_tokens - len(begun)
            routes_from = running.history[-1].routes_from(turn)
            shown = encode(turn.images)
            requests.append(Request(running.number, ids, turn.seed, room, turn.stop, len(begun), routes_from, shown))
            self.drawing[running.number] = running, turn
            self.work.prompt_tokens += len(ids)
        self.ready = []
        return requests

    def _order(self, orders: Orders) -> None:
        for reply in self._carry_out(self._agree(orders)):
            running, turn = self.drawing.pop(reply.number)
            self.work.cached_tokens += reply.cached
            past = running.history[-1]
            past.extend(reply, self.version, turn, self.rules.dialogue)
            if past.status is Status.RUNNING:
                self.ready.append((running, turn))
            else:
                self._advance(running, running.play.send, Drawn(past.tokens, past.status, past.routes))

    def _carry_out(self, orders: Orders) -> list[Reply]:
        self.engine.drawn = 0
        if orders.interrupt:
            return self.engine.interrupt()
        for request in orders.submit:
            self.engine.submit(request)
        if not self.engine.busy:
            return []
        replies = self.engine.step()
        self.work.steps += 1
        self.work.sequences += self.engine.drawn
        return replies

    def _agree(self, orders: Orders | None) -> Orders:
        """The first rank's orders. Most steps have none, and cost one broadcast of eight bytes."""
        group = self.engine.host_group
        if orders and group.size() == 1:
            return orders
        data = pickle.dumps(orders) if orders and orders != Orders() else b""
        size = torch.tensor([len(data)])
        dist.broadcast(size, group=group, group_src=0)
        if not size:
            return Orders()
        buffer = bytearray(data or int(size))
        dist.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), group=group, group_src=0)
        return orders or pickle.loads(buffer)
