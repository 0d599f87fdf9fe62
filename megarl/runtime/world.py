"""The job's processes, and the small host-side collectives that keep them in agreement."""

import os
import resource
import socket
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from megarl import console
from megarl.config.process_grid import ProcessGrid
from megarl.errors import RunError, UsageError
from megarl.runtime import cards, compilers, device, network

_groups: dict[str, Any] = {}
_timeouts: dict[str, timedelta] = {}
_this_thread = threading.local()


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
    patient = timedelta(minutes=save_timeout_minutes)
    _timeouts.update(host=timedelta(minutes=timeout_minutes), patient=patient, background=patient)
    if size() == local_size():  # nothing needs to listen beyond this machine
        network.use_loopback()
    if device.has_gpu():
        device.select(local_rank())
    joined = dist.is_initialized()
    store = dist.distributed_c10d._get_default_store() if joined else _meet(name)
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


def _meet(name: str) -> dist.Store:
    if size() == 1:
        return dist.HashStore()
    store = dist.PrefixStore(name, next(dist.rendezvous("env://", timeout=timeout()))[0])
    return dist.PrefixStore(_new_prefix(store), store)


def _new_prefix(store: dist.Store) -> str:
    """Collective. Returns a key prefix that no earlier start has used.

    torchrun's store outlives a restart, with the dead ranks' addresses in it. Its restart count will not do as the
    prefix: a node that restarts because another one did leaves its own count as it was. So each rank draws a new
    number, and rank 0 answers every number with its own.
    """
    number = store.add("arrivals", 1)
    if rank() > 0:
        prefix = store.get(f"prefix/{number}").decode()
        store.add(f"{prefix}/joined", 1)
        return prefix
    prefix, answered, deadline = f"start_{number}", 0, time.monotonic() + timeout().total_seconds()
    while (joined := 1 + store.add(f"{prefix}/joined", 0)) < size():
        if time.monotonic() > deadline:
            raise TimeoutError(f"Timed out waiting for the other ranks: {joined} of {size()} have started.")
        for _ in range(answered, store.add("arrivals", 0)):
            answered += 1
            store.set(f"prefix/{answered}", prefix)
        time.sleep(0.01)
    return prefix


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


def split(grid: ProcessGrid) -> None:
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
    return _groups.get(getattr(_this_thread, "group", "patient" if patient else "host"))


def use_background_group() -> None:
    """Gives this thread's host collectives a group of their own, so that they never mix with the main thread's."""
    _this_thread.group = "background"


def check_all_answer(seconds: float) -> None:
    """A barrier that raises, and names the ranks, if some do not come in time."""
    dist.monitored_barrier(host_group(), timedelta(seconds=seconds))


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
    """Do something on rank 0 alone. Every rank gets the result, or its `UsageError` or `RunError`."""
    outcome: list[Any] = [None]
    if rank() == 0:
        try:
            outcome = [work()]
        except (UsageError, RunError) as error:
            outcome = [error]
    dist.broadcast_object_list(outcome, src=0, group=host_group(patient=True))
    if isinstance(outcome[0], UsageError | RunError):
        raise outcome[0]
    return outcome[0]
