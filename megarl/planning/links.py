"""The seconds of a collective, from where its ranks sit."""

from dataclasses import dataclass

import numpy as np

from megarl.planning.gpu_specs import Speeds


@dataclass(frozen=True)
class Links:
    """In each method, `ranks` ranks that are `stride` apart take part."""

    speeds: Speeds
    gpus_per_node: int

    def gather[Bytes: (float, np.ndarray)](self, ranks: int, stride: int, whole: Bytes) -> Bytes:
        """Returns the seconds of an all-gather or a reduce-scatter of `whole` bytes.

        Each byte enters a node once, through any of the adapters of its ranks there.
        """
        if ranks == 1:
            return 0 * whole
        near = self._on_a_node(ranks, stride)
        rate = self.speeds.link if near == ranks else min(self.speeds.link, near * self.speeds.network)
        return self._latency(ranks, stride) + whole * (ranks - 1) / ranks / rate

    def all_to_all(self, ranks: int, stride: int, own: float) -> float:
        """Returns the seconds in which each rank deals out its `own` bytes.

        Other nodes' go through its own adapter.
        """
        if ranks == 1:
            return 0.0
        near = self._on_a_node(ranks, stride)
        seconds = max((near - 1) / self.speeds.link, (ranks - near) / self.speeds.network) * own / ranks
        return self._latency(ranks, stride) + seconds

    def send(self, stride: int, size: float) -> float:
        """Returns the seconds to send so many bytes to one rank."""
        return self.all_to_all(2, stride, 2 * size)

    def _on_a_node(self, ranks: int, stride: int) -> int:
        return min(ranks, max(1, self.gpus_per_node // stride))

    def _latency(self, ranks: int, stride: int) -> float:
        return self.speeds.message * (1 if self._on_a_node(ranks, stride) == ranks else 2)
