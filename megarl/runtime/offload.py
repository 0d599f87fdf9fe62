"""The one place that decides what is on the GPU. Trainers and the generator declare what they are about to use."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

import torch

from megarl.roles import POLICY, Role
from megarl.runtime import device
from megarl.runtime.phase_timers import Phases


class SleepingEngine(Protocol):
    def sleep(self) -> None: ...

    def wake_weights(self) -> dict[str, torch.Tensor]: ...

    def wake_cache(self) -> None: ...


def is_offloaded(weight_offload: str, role: Role) -> bool:
    """Whether a model waits on the host between its turns."""
    return weight_offload == "all" or (weight_offload == "frozen" and not role.trains)


def syncs_from_host(weight_offload: str, has_lora: bool) -> bool:
    """Whether the policy stays on the host during a sync, which fetches one piece at a time.

    With LoRA, two copies of the weights would be the step's peak. Without it, the gradients mostly take more.
    """
    return has_lora and is_offloaded(weight_offload, POLICY)


class Allocation:
    """Tensors whose memory can be released and restored. Views into them stay valid."""

    def __init__(
        self, tensors: Sequence[torch.Tensor], keep_contents: bool, before_release: Callable[[], None] = lambda: None
    ) -> None:
        self.tensors = [tensor.detach() for tensor in tensors]
        self.sizes = [tensor.untyped_storage().nbytes() for tensor in tensors]
        self.before_release = before_release
        self.present = True
        self.unchanged = 0  # how many of the first tensors are still as the host's copies have them
        self.copies: list[torch.Tensor] = []
        if keep_contents and tensors:
            parts = {}
            for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
                counts = [tensor.numel() for tensor in tensors if tensor.dtype == dtype]
                parts[dtype] = iter(device.pinned(sum(counts), dtype).split(counts))
            self.copies = [next(parts[tensor.dtype]).view(tensor.shape) for tensor in tensors]

    def copy_to_host(self) -> None:
        for copy, tensor in zip(self.copies[self.unchanged :], self.tensors[self.unchanged :], strict=False):
            copy.copy_(tensor, non_blocking=True)
        device.synchronize()
        self.unchanged = len(self.tensors)

    def release(self) -> None:
        if not self.present:
            return
        self.before_release()
        self.copy_to_host()
        for tensor in self.tensors:
            tensor.untyped_storage().resize_(0)
        self.present = False

    def restore(self) -> None:
        if self.present:
            return
        for tensor, size in zip(self.tensors, self.sizes, strict=True):
            tensor.untyped_storage().resize_(size)
        for copy, tensor in zip(self.copies, self.tensors, strict=False):
            tensor.copy_(copy, non_blocking=True)
        self.present = True

    def host_copy(self, flat: torch.Tensor) -> torch.Tensor:
        """Returns the same elements in the host's copy, if `flat` is a view into these tensors; otherwise `flat`."""
        for tensor, host in zip(self.tensors, self.copies, strict=True):
            if tensor.untyped_storage() is flat.untyped_storage():
                start = flat.storage_offset() - tensor.storage_offset()
                return host.view(-1)[start : start + flat.numel()]
        return flat


class OffloadManager:
    """Moves weights, gradients and the engine on and off the GPU.

    The engine starts asleep. Gradients are on the GPU only while their model trains.
    """

    def __init__(self, weight_offload: str, phases: Phases) -> None:
        self.weight_offload = weight_offload
        self.phases = phases
        self.offloaded: dict[Role, Allocation] = {}  # weights
        self.frozen: dict[Role, int] = {}  # how many of the first of those training leaves as they are
        self.gradients: dict[Role, Allocation] = {}
        self.awake_engine: SleepingEngine | None = None
        self.read_in_sync: Allocation | None = None  # the policy's weights, if a sync reads the host's copy

    def add(
        self,
        role: Role,
        frozen: Sequence[torch.Tensor],
        trained: Sequence[torch.Tensor] = (),
        gradients: Sequence[torch.Tensor] = (),
        save_gradients: Callable[[], None] = lambda: None,
        has_lora: bool = False,
    ) -> None:
        """Registers a model's weights and gradients. `save_gradients` is called before the gradients are released."""
        self.gradients[role] = Allocation(gradients, keep_contents=False, before_release=save_gradients)
        if is_offloaded(self.weight_offload, role):
            self.offloaded[role] = Allocation([*frozen, *trained], keep_contents=True)
            self.frozen[role] = len(frozen)
        if role == POLICY and syncs_from_host(self.weight_offload, has_lora):
            self.read_in_sync = self.offloaded[role]
        self._keep_only(None)

    @contextmanager
    def using(self, role: Role, training: bool = False, changes_weights: bool = False) -> Iterator[None]:
        """Gives a model the GPU. What it brought in stays until something else needs the room."""
        with self.phases.guard(role.phase):
            self.sleep_engine()
            self._keep_only(role, training)
        if role in self.offloaded and (training or changes_weights):
            weights = self.offloaded[role]
            weights.unchanged = 0 if changes_weights else min(weights.unchanged, self.frozen[role])
        with self.phases.phase(role.phase):
            yield

    def bring_weights(self, role: Role) -> None:
        """Makes a model's weights readable. The engine stays awake if they never left."""
        if role in self.offloaded:
            self.sleep_engine()
            self._keep_only(role)

    def refresh_host_copy(self, role: Role) -> None:
        if role in self.offloaded:
            self.offloaded[role].copy_to_host()

    def wake_engine(self, engine: SleepingEngine, write_weights: Callable[[dict[str, torch.Tensor]], None]) -> None:
        """Gives the engine the GPU, unless it has it. Sleep discards its weights, so waking writes them again."""
        if self.awake_engine:
            return
        with self.phases.guard("sync"), self.phases.timed("sync"):
            self._keep_only(None if self.read_in_sync else POLICY)
            device.release_cache()
        with self.phases.phase("sync"):
            write_weights(engine.wake_weights())
            self.release_models()
        with self.phases.phase("rollout"):
            engine.wake_cache()
        self.awake_engine = engine

    def sleep_engine(self) -> None:
        if self.awake_engine:
            self.awake_engine.sleep()
            self.awake_engine = None

    def release_models(self) -> None:
        self._keep_only(None)
        device.release_cache()

    def _keep_only(self, role: Role | None, with_gradients: bool = False) -> None:
        wanted = []
        if role in self.offloaded:
            wanted.append(self.offloaded[role])
        if role and with_gradients:
            wanted.append(self.gradients[role])
        allocations = [*self.gradients.values(), *self.offloaded.values()]
        if any(one.tensors and one.present != (one in wanted) for one in allocations):
            for allocation in allocations:
                if allocation not in wanted:
                    allocation.release()
            device.release_cache()  # or the next lasting tensor is cut from a freed block, and keeps all of it
        for allocation in wanted:
            allocation.restore()
