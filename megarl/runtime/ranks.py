"""The ranks of a job, and the host-side collectives among them. Start-up makes one `RankGroup` and hands it on."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from megarl.errors import MisuseError, RunError, UsageError

END_OF_BLOCK = "the end of megarl.setup's block"


@dataclass(frozen=True)
class RankGroup:
    """All ranks of a job, in gloo groups. Every method is collective, but for `in_background` and `refusing_calls`."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    timeout: timedelta = timedelta(minutes=30)
    group: Any = None
    io_group: Any = None  # with the longer timeout, for waiting on disks and downloads
    background_group: Any = None
    refusals: list[str] = field(default_factory=list)  # why a script may make no call now

    def in_background(self) -> "RankGroup":
        """Returns the same ranks for a second thread, whose collectives must never mix with the main thread's."""
        return replace(self, group=self.background_group, io_group=self.background_group)

    def barrier(self) -> None:
        dist.barrier(self.io_group)

    def monitored_barrier(self, seconds: float) -> None:
        """Raises, and names the ranks, if some do not come in time."""
        dist.monitored_barrier(self.group, timedelta(seconds=seconds))

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sums a host tensor over the ranks, in place."""
        dist.all_reduce(tensor, group=self.group)
        return tensor

    def all_reduce_max(self, *values: float) -> list[float]:
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self.group)
        return tensor.tolist()

    def all_gather[T](self, value: T, after_io: bool = True) -> list[T]:
        """Returns each rank's value. Without `after_io`, it waits only for the shorter timeout."""
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.io_group if after_io else self.group)
        return values

    def gather[T](self, value: T) -> list[T]:
        """Returns each rank's value on rank 0, and an empty list elsewhere."""
        values: list[Any] = [None] * self.size if self.rank == 0 else []
        dist.gather_object(value, values or None, dst=0, group=self.group)
        return values

    def all_to_all[T](self, outgoing: Sequence[T]) -> list[T]:
        """Sends `outgoing[r]` to rank r, and returns what each rank sent here. An object is pickled only once."""
        distinct = {id(value): value for rank, value in enumerate(outgoing) if rank != self.rank}
        pickled = {key: pickle.dumps(value) for key, value in distinct.items()}
        messages = [b"-" if rank == self.rank else pickled[id(value)] for rank, value in enumerate(outgoing)]
        sent = torch.tensor([len(message) for message in messages])
        received = torch.zeros_like(sent)
        dist.all_to_all_single(received, sent, group=self.group)
        outbox = torch.frombuffer(bytearray().join(messages), dtype=torch.uint8)
        inbox = outbox.new_empty(int(received.sum()))
        dist.all_to_all_single(inbox, outbox, received.tolist(), sent.tolist(), group=self.group)
        return [
            outgoing[rank] if rank == self.rank else pickle.loads(message.numpy().data)
            for rank, message in enumerate(inbox.split(received.tolist()))
        ]

    def raise_problems(self, problems: list[str], kind: type[UsageError] = UsageError) -> None:
        """Raises on every rank if any rank has a problem."""
        if found := dict.fromkeys(problem for theirs in self.all_gather(problems) for problem in theirs):
            raise kind(*found)

    def run_on_first[T](self, work: Callable[[], T]) -> T:
        """Calls `work` on rank 0 alone. Every rank gets its result, or its `UsageError` or `RunError`."""
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome = [work()]
            except (UsageError, RunError) as error:
                outcome = [error]
        dist.broadcast_object_list(outcome, src=0, group=self.io_group)
        if isinstance(outcome[0], UsageError | RunError):
            raise outcome[0]
        return outcome[0]

    @contextmanager
    def refusing_calls(self, reason: str) -> Iterator[None]:
        """Meanwhile `check_same_call` raises at once, on this rank alone."""
        self.refusals.append(reason)
        try:
            yield
        finally:
            self.refusals.pop()

    def check_same_call(self, name: str, arguments: object = "", problems: Sequence[str] = ()) -> None:
        """Raises `MisuseError` on every rank unless all make this call, with equal `arguments` and no `problems`.

        Every public call begins with it, so ranks that have gone different ways meet here instead of hanging.
        """
        if self.refusals:
            raise MisuseError(f"{name} was called {self.refusals[-1]}")
        calls = self.all_gather((name, arguments, problems))
        names = [call[0] for call in calls]
        if END_OF_BLOCK in names:  # that rank will not answer again
            self.refusals.append("after the end of megarl.setup's block, on this rank or another. Move it inside.")
        if other := next((rank for rank in range(self.size) if names[rank] != names[0]), 0):
            raise MisuseError(
                f"Rank 0 reached {names[0]} while rank {other} reached {names[other]}. Every rank must make the same "
                "calls in the same order, so none may stand under a condition on the rank."
            )
        if found := dict.fromkeys(f"{name}: {problem}" for call in calls for problem in call[2]):
            raise MisuseError(*found)
        if other := next((rank for rank in range(self.size) if calls[rank][1] != calls[0][1]), 0):
            raise MisuseError(
                f"Ranks 0 and {other} passed different arguments to {name}. Give every rank the same: the whole data "
                "and not a share of it, with a seed for anything random. `megarl.once` gives all one rank's result."
            )
