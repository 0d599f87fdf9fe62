"""The job's processes, and the small host-side collectives that keep them in agreement."""

import os
import resource
import socket
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from megarl import console
from megarl.config.grid import Grid
from megarl.errors import UsageError
from megarl.runtime import cards, compilers, device, network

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


def start(timeout_minutes: int = 30, save_timeout_minutes: int = 120, name: str = "megarl") -> None:
    """Join the other ranks. Plain `python` is a world of one. Each world under one torchrun needs its own `name`."""
    device.prepare_environment()
    _allow_open_files()
    _check_node()
    _timeouts.update(host=timedelta(minutes=timeout_minutes), patient=timedelta(minutes=save_timeout_minutes))
    if size() == local_size():  # nothing needs to listen beyond this machine
        network.use_loopback()
    if device.has_gpu():
        device.select(local_rank())
    joined = dist.is_initialized()
    store = dist.distributed_c10d._get_default_store() if joined else dist.PrefixStore(name, _meet())
    if size() > local_size():
        network.use_route_to_master(store, is_last_rank=rank() == size() - 1)
    if not joined:
        backend = "nccl" if device.has_gpu() else "gloo"
        dist.init_process_group(backend, timeout=timeout(), store=store, rank=rank(), world_size=size())
    if device.is_gpu():  # NCCL allocates at a group's first use, which must come before the KV cache takes the rest
        dist.all_reduce(torch.zeros(1, device=device.current()))
    os.environ.setdefault("RANK", "0")  # vLLM reads these
    os.environ.setdefault("LOCAL_RANK", "0")
    _groups.update({kind: dist.new_group(backend="gloo", timeout=limit) for kind, limit in _timeouts.items()})


def _meet() -> dist.Store:
    return dist.HashStore() if size() == 1 else next(dist.rendezvous("env://", timeout=timeout()))[0]


def _allow_open_files() -> None:
    """Each gloo group keeps a socket to every other rank, so 256 ranks pass the usual soft limit of 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _check_node() -> None:
    problems = cards.problems(local_size())
    if device.has_gpu():
        problems += compilers.triton_problems()
    if not problems:
        return
    error = UsageError(*problems)
    if rank() > 0 and local_rank() == 0:  # rank 0 speaks for the job, but cannot hear of this before the ranks meet
        console.complain(f"Error on {socket.gethostname()}: {error}")
    raise error


def stop() -> None:
    _groups.clear()
    if dist.is_initialized():
        dist.destroy_process_group()


def start_alone() -> None:
    """A world of one on the host, for tools that only read and write checkpoints."""
    device.prepare_environment()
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
        context_parallel_size=grid.cp,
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
