"""Run many episodes on one engine. Its first rank plays them, and tells the others what to submit before each step."""

import itertools
import pickle
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any

import torch
import torch.distributed as dist

from megarl.rollout.agent import follow_agent
from megarl.rollout.conversation import converse, respond
from megarl.rollout.engine import Engine, Reply, Request
from megarl.rollout.episode import Drawn, Episode, Play, Rules, Turn
from megarl.samples import Sample, Tokens

IDLE_SECONDS = 1.0  # between orders while every episode waits for its tool, so that no rank's wait times out


@dataclass
class Orders:
    submit: list[Request] = field(default_factory=list)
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
    episode: Episode
    play: Play[None]


class Driver:
    def __init__(self, engine: Engine, rules: Rules) -> None:
        self.engine, self.rules, self.work = engine, rules, Work()
        self.version, self.on_finish = 0, lambda sample: None
        self.waiting: deque[Sample] = deque()
        self.running: set[_Running] = set()
        self.drawing: dict[int, _Running] = {}  # by request
        self.answered: SimpleQueue[tuple[_Running, Future[Any]]] = SimpleQueue()
        self.orders, self.numbers = Orders(), itertools.count()

    def lead(
        self, samples: list[Sample], version: int, on_finish: Callable[[Sample], None], on_tokens: Callable[[int], Any]
    ) -> None:
        """On the engine's first rank, until all have finished."""
        self.version, self.on_finish = version, on_finish
        self.waiting += samples
        while self.waiting or self.running:
            self._begin_waiting()
            self._resume_answered()
            orders, self.orders = self.orders, Orders()
            for reply in self._carry_out(self._agree(orders)):
                self.work.cached_tokens += reply.cached
                drawn = Drawn(Tokens.drawn(reply.ids, reply.logprobs, self.version), reply.status)
                running = self.drawing.pop(reply.number)
                self._advance(running, running.play.send, drawn)
            on_tokens(self.engine.drawn)
        self._agree(Orders(is_last=True))

    def follow(self) -> None:
        """On the engine's other ranks."""
        while not (orders := self._agree(None)).is_last:
            self._carry_out(orders)

    def _begin_waiting(self) -> None:
        settings = self.rules.settings
        play = follow_agent if settings.agent else converse if settings.has_episodes else respond
        while self.waiting and (not settings.has_episodes or len(self.running) < settings.episode_concurrency):
            episode = Episode(self.waiting.popleft(), self.rules)
            self.running.add(running := _Running(episode, play(episode)))
            self._advance(running, running.play.send, None)

    def _resume_answered(self) -> None:
        with suppress(Empty):
            while True:
                is_idle = bool(self.running) and not self.drawing
                running, future = self.answered.get(is_idle, IDLE_SECONDS)
                if error := future.exception():
                    self._advance(running, running.play.throw, error)
                else:
                    self._advance(running, running.play.send, future.result())
                self._begin_waiting()

    def _advance(self, running: _Running, resume: Callable[[Any], Turn | Future[Any]], value: Any) -> None:
        try:
            wanted = resume(value)
        except StopIteration:
            self.running.remove(running)
            running.episode.finish()
            self.on_finish(running.episode.sample)
            return
        if isinstance(wanted, Turn):
            self.drawing[number := next(self.numbers)] = running
            self.orders.submit.append(Request(number, *wanted))
            self.work.prompt_tokens += len(wanted.prompt_ids)
        else:
            wanted.add_done_callback(lambda future: self.answered.put((running, future)))

    def _carry_out(self, orders: Orders) -> list[Reply]:
        for request in orders.submit:
            self.engine.submit(request)
        self.engine.drawn = 0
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
