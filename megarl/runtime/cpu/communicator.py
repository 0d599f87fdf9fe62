"""vLLM's CPU communicator, with the two collectives of uneven sizes that carry tokens between attention replicas."""

import torch
import torch.distributed as dist
from torch import Tensor
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


class Communicator(CpuCommunicator):
    def all_gatherv(self, input_: Tensor | list[Tensor], dim: int = 0, sizes: list[int] | None = None) -> list[Tensor]:
        assert isinstance(input_, list) and dim == 0 and sizes
        own = sizes[self.rank_in_group]
        gathered = [tensor.new_empty(sum(sizes), *tensor.shape[1:]) for tensor in input_]
        for tensor, result in zip(input_, gathered, strict=True):
            copies = torch.cat([tensor] * self.world_size)
            # As bytes, since gloo does not know every type.
            dist.all_to_all_single(
                result.view(torch.uint8), copies.view(torch.uint8), sizes, [own] * self.world_size, self.device_group
            )
        return gathered

    def reduce_scatterv(self, input_: Tensor, dim: int = -1, sizes: list[int] | None = None) -> Tensor:
        assert dim == 0 and sizes
        own = sizes[self.rank_in_group]
        parts = input_.new_empty(self.world_size * own, *input_.shape[1:])
        dist.all_to_all_single(parts, input_.contiguous(), [own] * self.world_size, sizes, self.device_group)
        return parts.unflatten(0, (self.world_size, own)).sum(0)
