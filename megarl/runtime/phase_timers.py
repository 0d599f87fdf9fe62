"""Time and peak memory by phase, and a useful message when memory runs out in one."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch

from megarl.errors import RunError, first_line
from megarl.runtime import device
from megarl.runtime.ranks import RankGroup

# The parts of a step in which different things are on the GPU.
MEMORY_PHASES = ("rollout", "reward", "reference", "critic", "policy", "sync")

REMEDIES = {
    "loading": "use --optimizer-offload on, --weight-offload all, a lower --kv-cache-gib, or a larger --tp or --pp",
    "rollout": "lower --kv-cache-gib, or use --weight-offload all or a larger --rollout-tp",
    "sync": "use --weight-offload all, --optimizer-offload on, a lower --bucket-mib or a larger --rollout-tp",
    "policy": "lower --micro-batch-tokens, or use --recompute on, --optimizer-offload on or --weight-offload all",
}
# For supervised training, DPO and reward models. An example above --micro-batch-tokens has a pass of its own.
OFFLINE_REMEDIES = {
    "loading": "use --optimizer-offload on, or a larger --tp or --pp",
    "reference": "lower --micro-batch-tokens and --max-tokens, or use a larger --tp or --pp",
    "policy": "lower --micro-batch-tokens and --max-tokens, or use --recompute on or --optimizer-offload on",
}


class Phases:
    def __init__(self, remedies: Mapping[str, str] = REMEDIES) -> None:
        self.remedies = remedies  # by phase. One that has none gets the policy's
        self.seconds: dict[str, float] = defaultdict(float)
        self.peaks: dict[str, int] = defaultdict(int)

    @contextmanager
    def timed(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        device.synchronize()
        self.seconds[name] += time.perf_counter() - start

    @contextmanager
    def untimed(self) -> Iterator[None]:
        """Discards the time of the block, for work that reuses a step's phases but is not part of the step."""
        before = self.seconds.copy()
        yield
        self.seconds = before

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        device.reset_peak()
        with self.guard(name), self.timed(name):
            yield
        self.peaks[name] = max(self.peaks[name], device.peak_bytes())

    @contextmanager
    def guard(self, name: str) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            text = str(error).lower()
            if (
                isinstance(error, torch.OutOfMemoryError | MemoryError)
                or "out of memory" in text
                or "allocate memory" in text
            ):
                remedy = self.remedies.get(name, self.remedies["policy"])
                raise RunError(
                    f"Out of memory in the {name} phase. To make room, {remedy}. "
                    f"`megarl plan` shows what fits. ({first_line(error)[:200]})"
                ) from error
            raise

    def collect(self, ranks: RankGroup) -> dict[str, float]:
        """Collective. Returns the largest figures of any rank since the last call."""
        metrics = {f"time/{name}": value for name, value in sorted(self.seconds.items())}
        metrics |= {f"memory/{name}_gib": self.peaks[name] / 2**30 for name in MEMORY_PHASES if name in self.peaks}
        self.seconds.clear()
        self.peaks.clear()
        return dict(zip(metrics, ranks.all_reduce_max(*metrics.values()), strict=True))
