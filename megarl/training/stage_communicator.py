"""Sends and receives between pipeline stages, for micro-batches of unequal lengths."""

import copy
from collections.abc import Iterator, Sequence
from itertools import accumulate, batched
from typing import Any

from megatron.core import parallel_state
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator

from megarl.models.model_shard import ShardedModel

Shape = list[int] | None


class StageCommunicator(P2PCommunicator):
    """Megatron's communicator, which here knows the shape of everything that it will receive in one pass.

    With unequal lengths Megatron sends each shape ahead of its tensor, and the host waits for the device to read it.
    But every stage holds the same micro-batches, and the schedule fixes the order in which they arrive.
    """

    def __init__(self, model: ShardedModel, rows: Sequence[int]) -> None:
        """`rows` is this rank's number of tokens of each micro-batch."""
        config = copy.copy(model.config)
        config.variable_seq_lengths = True  # so that it asks `_communicate_shapes`
        super().__init__(parallel_state.get_pipeline_model_parallel_group(), config)
        arch = model.arch
        grid = model.grid
        ends = list(accumulate(grid.chunk_layers(arch.layers)))[:-1]
        sent = [arch.hidden + sum(arch.carried_into(end, grid.tp).values()) for end in ends]  # by each chunk
        stage = grid.stage(model.rank)
        self._activations = self._arrivals(rows, sent[(stage - 1) % grid.pp :: grid.pp])
        self._gradients = self._arrivals(rows, sent[stage :: grid.pp][::-1])

    def _arrivals(self, rows: Sequence[int], widths: list[int]) -> Iterator[list[int]]:
        """Yields the shapes in the schedule's order: a round of micro-batches for each receiving chunk in turn."""
        for one_round in batched(rows, self.config.microbatch_group_size_per_vp_stage or 1):
            yield from ([count, 1, width] for width in widths for count in one_round)

    def _communicate_shapes(self, _: Any, __: Any, recv_prev: bool, recv_next: bool) -> tuple[Shape, Shape]:
        return next(self._activations) if recv_prev else None, next(self._gradients) if recv_next else None
