"""The one place that decides what is on the GPU. Everything else says what it is about to use."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

import torch

from megarl.roles import POLICY, Role
from megarl.runtime import device
from megarl.runtime.phases import Phases


class Sleeper(Protocol):
    def sleep(self) -> None: ...

    def wake_weights(self) -> dict[str, torch.Tensor]: ...

    def wake_cache(self) -> None: ...


def parks(weight_offload: str, role: Role) -> bool:
    """Whether a model waits on the host between its turns."""
    return weight_offload == "all" or (weight_offload == "frozen" and not role.trains)


class Allocation:
    """Tensors whose memory can be given up and taken again. Views into them stay valid."""

    def __init__(self, tensors: list[torch.Tensor], keep_contents: bool) -> None:
        self.tensors, self.present = [tensor.detach() for tensor in tensors], True
        self.sizes = [tensor.untyped_storage().nbytes() for tensor in tensors]
        self.copies: list[torch.Tensor] = []
        self.changed = True
        if keep_contents and tensors:
            flat = device.pinned(sum(tensor.numel() for tensor in tensors), tensors[0].dtype)
            parts = flat.split([tensor.numel() for tensor in tensors])
            self.copies = [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]

    def leave(self) -> None:
        if not self.present:
            return
        if self.copies and self.changed:
            for copy, tensor in zip(self.copies, self.tensors, strict=True):
                copy.copy_(tensor, non_blocking=True)
        device.synchronize()
        for tensor in self.tensors:
            tensor.untyped_storage().resize_(0)
        self.present = self.changed = False

    def enter(self) -> None:
        if self.present:
            return
        for tensor, size in zip(self.tensors, self.sizes, strict=True):
            tensor.untyped_storage().resize_(size)
        for copy, tensor in zip(self.copies, self.tensors, strict=False):
            tensor.copy_(copy, non_blocking=True)
        self.present = True


class OffloadManager:
    """The engine starts asleep. Gradients exist only while their model trains, and are never copied."""

    def __init__(self, weight_offload: str, phases: Phases) -> None:
        self.weight_offload, self.phases = weight_offload, phases
        self.parked: dict[Role, Allocation] = {}
        self.gradients: dict[Role, Allocation] = {}
        self.engine: Sleeper | None = None
        self.engine_awake = False

    def add(self, role: Role, weights: list[torch.Tensor], gradients: list[torch.Tensor]) -> None:
        self.gradients[role] = Allocation(gradients, keep_contents=False)
        if parks(self.weight_offload, role):
            self.parked[role] = Allocation(weights, keep_contents=True)
        self._keep_only(None)

    def connect(self, engine: Sleeper, sync: Callable[[dict[str, torch.Tensor]], None]) -> None:
        self.engine, self.sync = engine, sync

    @contextmanager
    def using(self, role: Role, training: bool = False) -> Iterator[None]:
        """A model's turn. What it brought in stays until another turn needs the room."""
        with self.phases.guard(role.phase):
            self.leave_engine()
            self._keep_only(role, training)
        with self.phases.phase(role.phase):
            yield

    def bring_weights(self, *roles: Role) -> None:
        """Make models' weights readable, for a save or an export. They take less room than one model in training."""
        if allocations := [self.parked[role] for role in roles if role in self.parked]:
            self.leave_engine()
            self._keep_only(None)
            for allocation in allocations:
                allocation.enter()

    def hand_to_engine(self) -> None:
        """Wake the engine with the policy's current weights, unless it is awake and so has them already."""
        if self.engine_awake:
            return
        assert self.engine
        with self.phases.guard("sync"), self.phases.timed("sync"):
            self._keep_only(POLICY)
            device.release_cache()
        with self.phases.phase("sync"):
            self.sync(self.engine.wake_weights())
            self.clear()
        with self.phases.phase("rollout"):
            self.engine.wake_cache()
        self.engine_awake = True

    def clear(self) -> None:
        self._keep_only(None)
        device.release_cache()

    def leave_engine(self) -> None:
        if self.engine and self.engine_awake:
            self.engine.sleep()
            self.engine_awake = False

    def _keep_only(self, role: Role | None, training: bool = False) -> None:
        wanted = []
        if role in self.parked:
            wanted.append(self.parked[role])
        if role and training:
            wanted.append(self.gradients[role])
        allocations = [*self.gradients.values(), *self.parked.values()]
        if any(one.tensors and one.present != (one in wanted) for one in allocations):
            for allocation in allocations:
                if allocation not in wanted:
                    allocation.leave()
            device.release_cache()  # or the next lasting tensor is cut from a freed block, and keeps all of it
        for allocation in wanted:
            allocation.enter()
            allocation.changed |= training
