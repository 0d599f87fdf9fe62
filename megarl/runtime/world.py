"""The job's processes, and the small host-side collectives that keep them in agreement."""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from megarl.config.grid import Grid
from megarl.errors import UsageError
from megarl.runtime import device

_groups: dict[str, Any] = {}
_timeouts: dict[str, timedelta] = {}


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))


def size() -> int:
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def local_size() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def start(timeout_minutes: int = 30, save_timeout_minutes: int = 120) -> None:
    """Join the other ranks. Plain `python` is a world of one."""
    device.prepare_environment()
    if device.has_gpu() and local_size() > (gpus := torch.cuda.device_count()):
        raise UsageError(f"{local_size()} processes on a node with {gpus} GPUs. Use --nproc-per-node {gpus}.")
    if size() == local_size():  # nothing needs to listen beyond this machine
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
    _timeouts.update(host=timedelta(minutes=timeout_minutes), patient=timedelta(minutes=save_timeout_minutes))
    if device.has_gpu():
        device.select(local_rank())
    if not dist.is_initialized():
        alone: dict[str, Any] = {"store": dist.HashStore(), "rank": 0, "world_size": 1} if size() == 1 else {}
        dist.init_process_group("nccl" if device.has_gpu() else "gloo", timeout=_timeouts["host"], **alone)
    if device.is_gpu():  # NCCL allocates at a group's first use, which must come before the KV cache takes the rest
        dist.all_reduce(torch.zeros(1, device=device.current()))
    os.environ.setdefault("RANK", "0")  # vLLM reads these
    os.environ.setdefault("LOCAL_RANK", "0")
    _groups.update({name: dist.new_group(backend="gloo", timeout=limit) for name, limit in _timeouts.items()})


def stop() -> None:
    _groups.clear()
    if dist.is_initialized():
        dist.destroy_process_group()


def start_alone() -> None:
    """A world of one on the host, for tools that only read and write checkpoints."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)


def split(grid: Grid) -> None:
    """Make Megatron's groups. They do not inherit the world's timeout, so it is passed on."""
    from megatron.core import parallel_state, tensor_parallel

    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(
        grid.tp,
        grid.pp,
        virtual_pipeline_model_parallel_size=grid.virtual_stages if grid.virtual_stages > 1 else None,
        expert_model_parallel_size=grid.ep,
        distributed_timeout_minutes=int(timeout().total_seconds() // 60),
        create_gloo_process_groups=False,
    )
    tensor_parallel.model_parallel_cuda_manual_seed(0)  # recompute needs the tracker; nothing draws from it


def timeout() -> timedelta:
    return _timeouts.get("host", timedelta(minutes=30))


def host_group(patient: bool = False) -> Any:
    """All ranks, for host tensors. The patient group is for waiting on disks and downloads."""
    return _groups.get("patient" if patient else "host")


def barrier() -> None:
    dist.barrier(host_group(patient=True))


def total(tensor: torch.Tensor) -> torch.Tensor:
    dist.all_reduce(tensor, group=host_group())
    return tensor


def largest(*values: float) -> list[float]:
    tensor = torch.tensor(values, dtype=torch.float64)
    dist.all_reduce(tensor, dist.ReduceOp.MAX, group=host_group())
    return tensor.tolist()


def everyones[T](value: T, patient: bool = True) -> list[T]:
    """Each rank's value, on every rank."""
    values: list[Any] = [None] * size()
    dist.all_gather_object(values, value, group=host_group(patient))
    return values


def to_first[T](value: T) -> list[T]:
    """Each rank's value on rank 0, and an empty list elsewhere."""
    values: list[Any] = [None] * size() if rank() == 0 else []
    dist.gather_object(value, values or None, dst=0, group=host_group())
    return values


def agree(problems: list[str]) -> None:
    """Raise on every rank if any rank has a problem."""
    if found := dict.fromkeys(problem for theirs in everyones(problems) for problem in theirs):
        raise UsageError(*found)


def on_first[T](work: Callable[[], T]) -> T:
    """Do something on rank 0 alone. Every rank gets the result, or the refusal."""
    outcome: list[Any] = [None]
    if rank() == 0:
        try:
            outcome = [work()]
        except UsageError as error:
            outcome = [error]
    dist.broadcast_object_list(outcome, src=0, group=host_group(patient=True))
    if isinstance(outcome[0], UsageError):
        raise outcome[0]
    return outcome[0]
