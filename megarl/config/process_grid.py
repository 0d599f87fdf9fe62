"""Where each rank sits. Ranks count through tensor, context, data and then pipeline parallelism, as Megatron's do."""

import math
from dataclasses import dataclass

from megarl.config.models import LayoutSettings


@dataclass(frozen=True)
class ProcessGrid:
    tp: int = 1
    pp: int = 1
    dp: int = 1
    ep: int = 1
    rollout_tp: int = 1
    virtual_stages: int = 1
    stage_layers: tuple[int, ...] = ()
    cp: int = 1
    rollout_dp: int = 1

    @classmethod
    def of(cls, layout: LayoutSettings, ranks: int) -> "ProcessGrid":
        dp = ranks // (layout.tp * layout.cp * layout.pp)
        rollout_tp = layout.rollout_tp or layout.tp
        stages = (layout.virtual_stages, tuple(layout.stage_layers))
        return cls(layout.tp, layout.pp, dp, layout.ep, rollout_tp, *stages, layout.cp, layout.rollout_dp)

    @property
    def copies(self) -> int:
        """The number of copies of each non-expert weight, over which gradients are summed and the optimizer is cut."""
        return self.cp * self.dp

    @property
    def stage_size(self) -> int:
        return self.tp * self.copies

    @property
    def size(self) -> int:
        return self.stage_size * self.pp

    @property
    def engine_size(self) -> int:
        """The consecutive ranks that hold one copy of the engine's weights between them."""
        return self.rollout_tp * self.rollout_dp

    @property
    def engines(self) -> int:
        """Those that schedule requests: with --rollout-dp, each attention replica counts as one."""
        return self.size // self.rollout_tp

    def tp_rank(self, rank: int) -> int:
        return rank % self.tp

    def copy_rank(self, rank: int) -> int:
        return rank // self.tp % self.copies

    def cp_rank(self, rank: int) -> int:
        return self.copy_rank(rank) % self.cp

    def dp_rank(self, rank: int) -> int:
        """Returns the data-parallel rank. Ranks that share it work on the same samples."""
        return self.copy_rank(rank) // self.cp

    def ep_rank(self, rank: int) -> int:
        return self.copy_rank(rank) % self.ep

    def stage(self, rank: int) -> int:
        return rank // self.stage_size

    def replica(self, rank: int) -> list[int]:
        """The fewest ranks, this one among them, that hold a whole model between them."""
        first = self.copy_rank(rank) // self.ep * self.ep * self.tp
        return [stage * self.stage_size + first + at for stage in range(self.pp) for at in range(self.ep * self.tp)]

    def chunk_layers(self, layers: int) -> list[int]:
        """Layers in each chunk; chunk i runs on stage i % pp. The last also has the head, so it gets no extra."""
        if sum(self.stage_layers) == layers:  # a critic or reward model of another depth is split evenly
            return list(self.stage_layers)
        chunks = self.pp * self.virtual_stages
        return [layers // chunks + (index < layers % chunks) for index in range(chunks)]

    def layers_on(self, stage: int, layers: int) -> set[int]:
        chunk_of = [chunk for chunk, count in enumerate(self.chunk_layers(layers)) for _ in range(count)]
        return {layer for layer, chunk in enumerate(chunk_of) if chunk % self.pp == stage}


def ranks_needed(layout: LayoutSettings) -> int:
    """Returns the number that the world size must be a multiple of."""
    engine = (layout.rollout_tp or layout.tp) * layout.rollout_dp
    return math.lcm(layout.tp * layout.pp * math.lcm(layout.cp, layout.ep), engine)
