"""How fast the matrix multiplies, the links and the host copies are. Each figure is the slowest rank's."""

import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from megarl.runtime import device, world

# InfiniBand gives 12 GB/s or more for each adapter, and NCCL over TCP rarely half of this.
SOCKET_SPEED = 5.0
BETWEEN_NODES = "all-reduce, between nodes"


def measure() -> dict[str, float]:
    """Collective, once Megatron's groups exist."""
    from megatron.core import parallel_state as state

    on_gpu, here = device.is_gpu(), device.current()
    side, elements = (8192, 1 << 26) if on_gpu else (512, 1 << 20)
    matrix = torch.randn(side, side, dtype=torch.bfloat16 if on_gpu else torch.float32, device=here)
    rates = {"matmul": 2 * side**3 / _seconds(lambda: matrix @ matrix) / 1e12}
    load, host = torch.zeros(elements, device=here), device.pinned(elements, torch.float32).zero_()
    rates["copy to the host"] = load.nbytes / _seconds(lambda: host.copy_(load, non_blocking=True)) / 1e9
    rates["copy from the host"] = load.nbytes / _seconds(lambda: load.copy_(host, non_blocking=True)) / 1e9
    groups = {
        "all-reduce, all ranks": dist.group.WORLD,
        "all-reduce, tensor": state.get_tensor_model_parallel_group(),
        "all-reduce, pipeline": state.get_pipeline_model_parallel_group(),
        "all-reduce, data": state.get_data_parallel_group(),
        "all-reduce, expert": state.get_expert_model_parallel_group(),
    }
    if (per_node := world.local_size()) < world.size():
        across = [list(range(first, world.size(), per_node)) for first in range(per_node)]
        groups[BETWEEN_NODES] = dist.new_subgroups_by_enumeration(across, timeout=world.timeout())[0]
    for name, group in groups.items():
        if dist.get_world_size(group) > 1:
            rates[name] = _bus_rate(load, group)
    return rates


def _bus_rate(load: torch.Tensor, group: Any) -> float:
    """As nccl-tests counts it: the bytes that each rank has to send."""
    ranks = dist.get_world_size(group)
    return 2 * (ranks - 1) / ranks * load.nbytes / _seconds(lambda: dist.all_reduce(load, group=group)) / 1e9


def _seconds(work: Callable[[], Any], repeats: int = 5) -> float:
    work()
    device.synchronize()
    world.barrier()
    started = time.perf_counter()
    for _ in range(repeats):
        work()
    device.synchronize()
    return world.largest(time.perf_counter() - started)[0] / repeats


def warnings(rates: dict[str, float]) -> list[str]:
    if rates.get(BETWEEN_NODES, SOCKET_SPEED) >= SOCKET_SPEED:
        return []
    return [
        f"Links between nodes carry {rates[BETWEEN_NODES]:.2g} GB/s a rank, which is socket speed. If the cluster has "
        "InfiniBand or RoCE, check that libibverbs is installed and NCCL_IB_DISABLE unset; NCCL_DEBUG=INFO names the "
        "network in use."
    ]
