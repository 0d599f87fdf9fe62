"""Count the bytes of a trace's device tensors, and replay their allocations through the caching allocator."""

import weakref
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from megarl.planning.caching_allocator import Block, CachingAllocator
from megarl.runtime.phase_timers import Phases


@dataclass
class _Storage:
    reference: Any  # weak; its callback reports the storage's death
    size: int = 0
    block: Block | None = None
    is_the_engines: bool = False  # vLLM has a pool of its own, which sleep unmaps


class MemoryTracker(TorchDispatchMode, Phases):
    """Counts an operation's results from when it returns until their storage is freed."""

    def __init__(self) -> None:
        TorchDispatchMode.__init__(self)
        Phases.__init__(self)
        self.live: dict[int, _Storage] = {}
        self.dead: deque[_Storage] = deque()  # the garbage collector can report one in the middle of an allocation
        self.allocator = CachingAllocator()
        self.now = self.engine_bytes = self.peak = self.peak_held = 0
        self.held: dict[str, int] = defaultdict(int)  # like `peaks`, with what the allocator cannot give back

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten._local_scalar_dense.default:
            return 0  # a fake tensor has no value
        result = op(*args, **(kwargs or {}))
        for tensor in result if isinstance(result, tuple | list) else (result,):
            if isinstance(tensor, torch.Tensor) and tensor.device.type == "meta":
                storage = tensor.untyped_storage()
                if (key := id(storage)) not in self.live:
                    self.live[key] = _Storage(weakref.ref(storage, lambda _, key=key: self._bury(key)))  # type: ignore[misc]
                    self._update(self.live[key], storage.nbytes())
        return result

    def watch_torch(self) -> None:
        """Patches torch, for the rest of the process, to report resized storages and an emptied cache.

        Neither is an operation that this mode would see.
        """
        resize = torch.UntypedStorage.resize_

        def resized(storage: Any, size: int) -> Any:
            if entry := self.live.get(id(storage)):
                self._update(entry, size)
            return resize(storage, size)

        def empty_cache() -> None:
            self._free_the_dead()
            self.allocator.empty_cache()

        torch.UntypedStorage.resize_ = resized  # type: ignore[method-assign,assignment]
        torch.cuda.empty_cache = empty_cache

    def give_to_the_engine(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            entry = self.live[id(tensor.untyped_storage())]
            size = entry.size
            self._update(entry, 0)
            entry.is_the_engines = True
            self._update(entry, size)
        self.allocator.empty_cache()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self._free_the_dead()
        self.peak = self.peak_held = 0
        self._note_peaks()
        yield
        self.peaks[name] = max(self.peaks[name], self.peak)
        self.held[name] = max(self.held[name], self.peak_held)

    def _bury(self, key: int) -> None:
        self.dead.append(self.live.pop(key))

    def _free_the_dead(self) -> None:
        while self.dead:
            self._resize(self.dead.popleft(), 0)

    def _update(self, entry: _Storage, size: int) -> None:
        self._free_the_dead()
        self._resize(entry, size)
        self._note_peaks()

    def _resize(self, entry: _Storage, size: int) -> None:
        self.now += size - entry.size
        if entry.is_the_engines:
            self.engine_bytes += size - entry.size
        else:
            if entry.block:
                self.allocator.free(entry.block)
            entry.block = self.allocator.allocate(size) if size else None
        entry.size = size

    def _note_peaks(self) -> None:
        self.peak = max(self.peak, self.now)
        self.peak_held = max(self.peak_held, self.allocator.held + self.engine_bytes)
