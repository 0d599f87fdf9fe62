"""Joining the job's processes and making Megatron's groups. Only start-up code imports this."""

import os
import resource
import socket
import time
from datetime import timedelta

import torch
import torch.distributed as dist

from megarl import console
from megarl.config.process_grid import ProcessGrid
from megarl.errors import UsageError
from megarl.runtime import compilers, device, gpu_driver_checks, network
from megarl.runtime.ranks import RankGroup


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))


def size() -> int:
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def local_size() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def start(timeout_minutes: int = 30, save_timeout_minutes: int = 120, name: str = "megarl") -> RankGroup:
    """Join the other ranks. Plain `python` is a world of one. Each world under one torchrun needs its own `name`."""
    device.prepare_environment()
    _allow_open_files()
    _check_node()
    timeout = timedelta(minutes=timeout_minutes)
    io_timeout = timedelta(minutes=save_timeout_minutes)
    if size() == local_size():  # nothing needs to listen beyond this machine
        network.use_loopback()
    if device.has_gpu():
        device.select(local_rank())
    joined = dist.is_initialized()
    store = dist.distributed_c10d._get_default_store() if joined else _meet(name, timeout)
    if size() > local_size():
        network.use_route_to_master(store, is_last_rank=rank() == size() - 1)
    if not joined:
        backend = "nccl" if device.has_gpu() else "gloo"
        dist.init_process_group(backend, timeout=timeout, store=store, rank=rank(), world_size=size())
    if device.is_gpu():  # NCCL allocates at a group's first use, which must come before the KV cache takes the rest
        dist.all_reduce(torch.zeros(1, device=device.current()))
    os.environ.setdefault("RANK", "0")  # vLLM reads these
    os.environ.setdefault("LOCAL_RANK", "0")
    return RankGroup(
        rank(),
        size(),
        local_rank(),
        local_size(),
        timeout,
        group=dist.new_group(backend="gloo", timeout=timeout),
        io_group=dist.new_group(backend="gloo", timeout=io_timeout),
        background_group=dist.new_group(backend="gloo", timeout=io_timeout),
    )


def _meet(name: str, timeout: timedelta) -> dist.Store:
    if size() == 1:
        return dist.HashStore()
    store = dist.PrefixStore(name, next(dist.rendezvous("env://", timeout=timeout))[0])
    return dist.PrefixStore(_new_prefix(store, timeout), store)


def _new_prefix(store: dist.Store, timeout: timedelta) -> str:
    """Collective. Returns a key prefix that no earlier start has used.

    torchrun's store outlives a restart, with the dead ranks' addresses in it. Its restart count will not do as the
    prefix: a node that restarts because another one did leaves its own count as it was. So each rank takes a new
    number, and rank 0 answers every number with its own.
    """
    number = store.add("arrivals", 1)
    if rank() > 0:
        prefix = store.get(f"prefix/{number}").decode()
        store.add(f"{prefix}/joined", 1)
        return prefix
    prefix = f"start_{number}"
    answered = 0
    deadline = time.monotonic() + timeout.total_seconds()
    while (joined := 1 + store.add(f"{prefix}/joined", 0)) < size():
        if time.monotonic() > deadline:
            raise TimeoutError(f"Timed out waiting for the other ranks: {joined} of {size()} have started.")
        for _ in range(answered, store.add("arrivals", 0)):
            answered += 1
            store.set(f"prefix/{answered}", prefix)
        time.sleep(0.01)
    return prefix


def _allow_open_files() -> None:
    """Raises the limit on open files.

    Each gloo group keeps a socket to every other rank, so 256 ranks pass the usual soft limit of 1,024.
    """
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _check_node() -> None:
    problems = gpu_driver_checks.problems(local_size())
    if device.has_gpu():
        problems += compilers.triton_problems()
    if not problems:
        return
    error = UsageError(*problems)
    if rank() > 0 and local_rank() == 0:  # rank 0 prints for the job, but cannot know of this before the ranks join
        console.complain(f"Error on {socket.gethostname()}: {error}")
    raise error


def stop() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def start_alone() -> RankGroup:
    """Starts a world of one on the host, for tools that only read and write checkpoints."""
    device.prepare_environment()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return RankGroup()


def split(grid: ProcessGrid, timeout: timedelta) -> None:
    """Make Megatron's groups. They do not inherit the world's timeout, so it is passed on."""
    from megatron.core import parallel_state, tensor_parallel

    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(
        grid.tp,
        grid.pp,
        virtual_pipeline_model_parallel_size=grid.virtual_stages if grid.virtual_stages > 1 else None,
        context_parallel_size=grid.cp,
        expert_model_parallel_size=grid.ep,
        distributed_timeout_minutes=int(timeout.total_seconds() // 60),
        create_gloo_process_groups=False,
    )
    tensor_parallel.model_parallel_cuda_manual_seed(0)  # recompute needs the tracker; no layer uses it
