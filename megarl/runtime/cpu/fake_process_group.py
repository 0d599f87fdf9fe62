"""A process group with no other processes in it, for tracing one rank on fake tensors."""

from typing import Any

import torch
import torch._meta_registrations
import torch.distributed as dist
from torch._C._distributed_c10d import FakeWork
from torch.testing._internal.distributed.fake_pg import FakeStore


def join_fake_world(rank: int, size: int) -> None:
    from megatron.core.models.common.language_module.language_module import LanguageModule

    dist.init_process_group("fake", rank=rank, world_size=size, store=FakeStore())
    # Megatron's DDP uses these two, for which torch has no fake kernel.
    for name in ("reduce_scatter_tensor_coalesced_", "allgather_into_tensor_coalesced_"):
        torch.library.register_fake(f"c10d::{name}", lambda *args, **kwargs: FakeWork().boxed())

    def all_gather_object(gathered: list[Any], mine: Any, group: Any = None) -> None:
        """Megatron's optimizer calls it. Objects travel as the contents of tensors, and fake tensors have none."""
        gathered[:] = [mine] * len(gathered)

    dist.all_gather_object = all_gather_object  # type: ignore[assignment]
    # Adding a storage-free zero works out its shape on `meta`, which would count as device memory.
    torch._efficientzerotensor = lambda shape, **options: torch.zeros((), **options).expand(shape)  # type: ignore[assignment]
    # Torch's own rule for this shape refuses float32.
    torch._meta_registrations._meta_grouped_mm_common = _grouped_product  # type: ignore[assignment]
    # Megatron takes a tied weight on `meta` to be unallocated, but here that device stands in for the GPU.
    LanguageModule._materialize_shared_embedding_weight = lambda self: None
    # The batched form asks for the device's backend, and `meta` has none.
    dist.batch_isend_irecv = lambda ops: [op.op(op.tensor, op.peer, op.group) for op in ops]  # type: ignore[assignment,misc]


def _grouped_product(left: torch.Tensor, right: torch.Tensor, *_: Any, offs: torch.Tensor, **__: Any) -> torch.Tensor:
    runs = (len(offs),) if right.dim() == 2 else ()  # a weight's gradient has a matrix for each
    return left.new_empty(*runs, len(left), right.shape[-1])
