"""A model's gradient, in Megatron's DDP buffers, and the optimizer step on each rank's slice of it."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads

from megarl.config.optimizer import OptimizerSettings
from megarl.models.model_shard import ShardedModel
from megarl.runtime import device
from megarl.runtime.ranks import RankGroup
from megarl.training.adam import STAGING_ELEMENTS, DeviceAdam, Shard
from megarl.training.host_step import HostStep
from megarl.weights.layouts import Box, Piece
from megarl.weights.sources import Slab


class ShardedOptimizer:
    """The model's weights must be loaded first, since the master weights are copied from them."""

    def __init__(self, model: ShardedModel, settings: OptimizerSettings, ranks: RankGroup, on_host: bool) -> None:
        self.model = model
        self.settings = settings
        self.ranks = ranks
        self.updates = 0
        self.skipped = 0  # updates in a row, up to the last, whose gradient was not finite
        self._gradient_is_on_device = False
        self._host_gradient: list[torch.Tensor] = []  # of earlier passes since the last step, for each shard
        options = {
            "use_distributed_optimizer": True,
            "grad_reduce_in_fp32": True,
            "overlap_grad_reduce": model.grid.copies > 1,
        }
        device.release_cache()  # lasting tensors must not be cut from freed blocks, which they would keep from vLLM
        self.wrapped = [
            DistributedDataParallel(model.config, DistributedDataParallelConfig(**options), chunk, index > 0)
            for index, chunk in enumerate(model.chunks)
        ]
        model.config.finalize_model_grads_func = finalize_model_grads
        hold_back = [chunk.no_sync for chunk in self.wrapped]  # reduce once, during the last backward
        model.config.no_sync_func = hold_back if len(hold_back) > 1 else hold_back[0]
        self.buffers = [buffer for chunk in self.wrapped for buffer in chunk.buffers + chunk.expert_parallel_buffers]
        self.shards = list(self._shards())
        device.release_cache()  # DDP has moved the weights into its buffers
        self.adam: DeviceAdam | HostStep = (
            HostStep(model, self.wrapped, self.shards, settings)
            if on_host
            else DeviceAdam(self.wrapped, self.shards, model.dtype, settings)
        )

    def _shards(self) -> Iterator[Shard]:
        """Reducing a bucket leaves each data-parallel rank with one equal run of it."""
        names = {id(parameter): name for name, parameter in self.model.parameters.items()}
        for buffer in self.buffers:
            group = buffer.data_parallel_group
            for bucket in buffer.buckets:
                size = bucket.grad_data.numel() // group.size()
                low, high = group.rank() * size, (group.rank() + 1) * size
                for parameter, (start, stop) in bucket.param_to_index.items():
                    if max(start, low) < min(stop, high):
                        yield Shard(names[id(parameter)], parameter, max(start, low) - start, min(stop, high) - start)

    @property
    def has_gradient(self) -> bool:
        return self._gradient_is_on_device or bool(self._host_gradient)

    @contextmanager
    def accumulating(self) -> Iterator[list[Any]]:
        """Yields the model's chunks in DDP, for one pass whose gradient is added to any that is there.

        A pass ends by reducing the whole buffer over the ranks, which must not take in an earlier pass a second time.
        So that waits on the host meanwhile.
        """
        self._move_gradient_to_host()
        for chunk in self.wrapped:  # DDP's `zero_grad_buffer`, less the zeroing
            for parameter in chunk.params_with_grad:
                parameter.grad_added_to_main_grad = False
            for group in chunk.bucket_groups + chunk.expert_parallel_bucket_groups:
                group.reset()
        if isinstance(self.adam, HostStep):
            self.adam.finish_during_forward(then=self._zero_gradient)
        else:
            self._zero_gradient()
        yield self.wrapped
        self._gradient_is_on_device = True

    def _zero_gradient(self) -> None:
        for buffer in self.buffers:
            buffer.reset()

    def finish_step(self) -> None:
        """Collective. Returns once the device has the last step's weights, and that step has read its gradient."""
        if isinstance(self.adam, HostStep):
            self.adam.finish()

    def before_gradient_release(self) -> None:
        """Collective. Leaves nothing that needs the gradient's buffers."""
        self.finish_step()
        self._move_gradient_to_host()

    def _move_gradient_to_host(self) -> None:
        if not self._gradient_is_on_device:
            return
        self._host_gradient = self._host_gradient or [torch.zeros(shard.stop - shard.start) for shard in self.shards]
        for kept, shard in zip(self._host_gradient, self.shards, strict=True):
            kept += shard.gradient.cpu()
        self._gradient_is_on_device = False

    def discard_last_gradient(self) -> None:
        self._gradient_is_on_device = False

    def clear_gradient(self) -> None:
        self._gradient_is_on_device = False
        self._host_gradient = []

    @torch.no_grad()
    def begin_step(self, lr: float) -> float:
        """Clips and updates. Returns the norm before clipping; if that is not finite, nothing changes on any rank.

        On the host the update goes on in the background, until `finish_step` or the next pass.
        """
        self._add_host_gradient()
        self.clear_gradient()
        squares = torch.zeros((), dtype=torch.float64, device=device.current())
        for shard in self.shards:
            if not self.model.is_copy(shard.name, across_dp=False):
                for part in shard.gradient.split(STAGING_ELEMENTS):
                    squares += part.dot(part)
        norm = math.sqrt(self.ranks.all_reduce(squares.cpu()).item())
        self.skipped = 0 if math.isfinite(norm) else self.skipped + 1
        if math.isfinite(norm):
            if 0 < self.settings.grad_clip < norm:
                for shard in self.shards:
                    shard.gradient.mul_(self.settings.grad_clip / (norm + 1e-6))
            self.updates += 1
            self.adam.step(lr, self.updates)
        return norm

    def _add_host_gradient(self) -> None:
        for kept, shard in zip(self._host_gradient, self.shards, strict=False):
            if not self._gradient_is_on_device:
                shard.gradient.zero_()
            for part, more in zip(shard.gradient.split(STAGING_ELEMENTS), kept.split(STAGING_ELEMENTS), strict=True):
                part += more.to(part.device)

    @torch.no_grad()
    def reset_masters(self) -> None:
        """Copies the master weights from the model's, after those were loaded anew."""
        for shard in self.shards:
            shard.state["master"].copy_(shard.weights)

    @property
    def state_names(self) -> tuple[str, ...]:
        moments = ("exp_avg", "exp_avg_sq")
        return moments if self.model.dtype == torch.float32 else (*moments, "master")

    def slabs(self, state: str, owned_only: bool = False, shards: list[Shard] | None = None) -> Iterator[Slab]:
        """Optimizer state, or the `gradient`, as boxes of Hugging Face tensors, so that any layout can read it."""
        if isinstance(self.adam, HostStep):
            self.adam.wait_for_state()
        pieces: dict[str, list[Piece]] = defaultdict(list)
        for piece in self.model.layout.pieces:
            pieces[piece.parameter].append(piece)
        for shard in shards or self.shards:
            if owned_only and self.model.is_copy(shard.name, across_dp=False):
                continue
            flat = shard.gradient if state == "gradient" else shard.state[state]
            for row, col, block in _rectangles(flat.detach(), shard.start, self.model.layout.shapes[shard.name][1]):
                for box, _, first_row in pieces[shard.name]:
                    held = Box(box.key, box.row + row - first_row, box.col + col, *block.shape)
                    if overlap := held.overlap(box):
                        yield overlap, block[overlap.within(held)]


def _rectangles(flat: torch.Tensor, start: int, width: int) -> Iterator[tuple[int, int, torch.Tensor]]:
    """A run of a flattened matrix is the end of a row, some whole rows, and the start of a row."""
    head = min(len(flat), -start % width)
    body = (len(flat) - head) // width * width
    for part in flat.split([head, body, len(flat) - head - body]):
        if len(part):
            yield start // width, start % width, part.view(-1, min(len(part), width))
        start += len(part)
