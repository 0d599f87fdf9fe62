"""An engine with --rollout-dp: each replica has its own attention, cache and requests, and all share the experts.

In a layer of experts, each rank gathers the tokens of all replicas, runs its own experts on them, and scatters the sums
back. So whenever one replica runs a forward pass, all must, and one that has no requests runs a dummy batch.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist


def replica_options(dp: int) -> dict[str, Any]:
    """Returns vLLM's options for so many replicas. Its other all-to-alls need packages that are compiled apart."""
    if dp == 1:
        return {}
    return {"data_parallel_size": dp, "enable_expert_parallel": True, "all2all_backend": "allgather_reducescatter"}


def engine_config(arguments: Any) -> Any:
    """Returns vLLM's config for its `EngineArgs`, in a job that may have several engines.

    vLLM's groups allow for those, but its config takes RANK // tp as the replica's number (config/parallel.py). Its
    worker still gets the rank in the job, which keeps the engines' compile caches apart.
    """
    rank = os.environ["RANK"]
    os.environ["RANK"] = str(int(rank) % (arguments.tensor_parallel_size * arguments.data_parallel_size))
    try:
        return arguments.create_engine_config()
    finally:
        os.environ["RANK"] = rank


@contextmanager
def without_sequence_parallel_experts() -> Iterator[None]:
    """Makes vLLM give every rank of a replica all of its tokens around the experts, as it does for some families.

    For the others it would split the tokens among those ranks. Each rank then keeps the shared experts whole, and one
    model class, run eagerly, takes a step's only token to be unsplit (`input_is_sequence_parallel`).
    """
    from vllm.config import ParallelConfig

    real = ParallelConfig.use_sequence_parallel_moe
    ParallelConfig.use_sequence_parallel_moe = False
    try:
        yield
    finally:
        ParallelConfig.use_sequence_parallel_moe = real


def on_any_replica(condition: bool) -> bool:
    """Returns whether it holds on any replica of this engine. The same rank of each replica must call it."""
    from vllm.distributed import get_dp_group

    replicas = get_dp_group()
    if replicas.world_size == 1:
        return condition
    count = torch.tensor([int(condition)])
    dist.all_reduce(count, group=replicas.cpu_group)
    return bool(count)
