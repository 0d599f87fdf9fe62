"""How fast the matrix multiplies, the memory, the links and the host are. Each figure is the slowest rank's."""

import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.optim.adamw import adamw

from megarl.runtime import device
from megarl.runtime.ranks import RankGroup

# InfiniBand gives 12 GB/s or more for each adapter, and NCCL over TCP rarely half of this.
SOCKET_SPEED = 5.0
ALL_RANKS = "all-reduce, all ranks"
BETWEEN_NODES = "all-reduce, between nodes"
_UNITS = {"matmul": "TFLOP/s", "host optimizer": "billion parameters/s", "operation": "µs", "message": "µs"}


def unit(name: str) -> str:
    return _UNITS.get(name, "GB/s")


def measure(ranks: RankGroup, weight_bytes: float = math.inf) -> dict[str, float]:
    """Collective. Returns the machine's rates by name.

    It works on no more memory than a rank's weights take, since small ones stay in the cache.
    """
    on_gpu = device.is_gpu()
    here = device.current()
    side, dtype = (8192, torch.bfloat16) if on_gpu else (768, torch.float32)
    matrix = torch.randn(side, side, dtype=dtype, generator=torch.Generator()).to(here)
    count = math.ceil(min(weight_bytes, 1 << 28) / matrix.nbytes / 2) * 2
    weights = matrix.repeat(count, 1, 1)
    few = matrix[:8]
    one = matrix[0, :1]
    # As in a pass, each operation reads other weights and writes a new tensor.
    some = weights[:8]
    left, right = weights.chunk(2)
    rates = {"matmul": 2 * side**3 * len(some) / _seconds(ranks, lambda: [F.linear(matrix, w) for w in some]) / 1e12}
    rates["memory"] = 3 * left.nbytes / _seconds(ranks, lambda: [a + b for a, b in zip(left, right, strict=True)]) / 1e9
    rates["weights, in decoding"] = weights.nbytes / _seconds(ranks, lambda: [F.linear(few, w) for w in weights]) / 1e9
    rates["operation"] = _seconds(ranks, lambda: [one[None].mul(1) for _ in range(200)]) / 200 * 1e6
    load = left.flatten().view(torch.float32).zero_()
    host = device.pinned(len(load), torch.float32).zero_()
    rates["copy to the host"] = load.nbytes / _seconds(ranks, lambda: host.copy_(load, non_blocking=True)) / 1e9
    rates["copy from the host"] = load.nbytes / _seconds(ranks, lambda: load.copy_(host, non_blocking=True)) / 1e9
    rates["host optimizer"] = _host_optimizer(ranks, host)
    if ranks.size > 1:
        rates[ALL_RANKS] = _bus_rate(ranks, load if on_gpu else load[: 1 << 20], dist.group.WORLD)
        rates["message"] = _seconds(ranks, lambda: dist.all_reduce(load[:1])) * 1e6
    return rates


def _host_optimizer(ranks: RankGroup, memory: torch.Tensor) -> float:
    """Returns billions of parameters a second, for the fused update and one copy as in training/adam.py."""
    master, gradient, first, second = memory.fill_(1).view(4, -1)
    options: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "lr": 0.0, "weight_decay": 0.0, "eps": 1e-8}

    def step() -> None:
        count = [torch.ones(())]
        adamw([master], [gradient], [first], [second], [], count, fused=True, amsgrad=False, maximize=False, **options)
        gradient.copy_(master)

    return len(master) / _seconds(ranks, step) / 1e9


def measure_links(ranks: RankGroup) -> dict[str, float]:
    """Collective. Returns the all-reduce rates of Megatron's groups, which must exist."""
    from megatron.core import parallel_state as state

    rates = {}
    load = torch.zeros(1 << (26 if device.is_gpu() else 20), device=device.current())
    groups = {
        "all-reduce, tensor": state.get_tensor_model_parallel_group(),
        "all-reduce, context": state.get_context_parallel_group(),
        "all-reduce, pipeline": state.get_pipeline_model_parallel_group(),
        "all-reduce, data": state.get_data_parallel_group(),
        "all-reduce, expert": state.get_expert_model_parallel_group(),
    }
    if (per_node := ranks.local_size) < ranks.size:
        across = [list(range(first, ranks.size, per_node)) for first in range(per_node)]
        groups[BETWEEN_NODES] = dist.new_subgroups_by_enumeration(across, timeout=ranks.timeout)[0]
    for name, group in groups.items():
        if dist.get_world_size(group) > 1:
            rates[name] = _bus_rate(ranks, load, group)
    return rates


def _bus_rate(ranks: RankGroup, load: torch.Tensor, group: Any) -> float:
    """Returns an all-reduce's bus bandwidth in GB/s, as nccl-tests counts it."""
    size = dist.get_world_size(group)
    return 2 * (size - 1) / size * load.nbytes / _seconds(ranks, lambda: dist.all_reduce(load, group=group)) / 1e9


def _seconds(ranks: RankGroup, work: Callable[[], Any], rounds: int = 5, repeats: int = 2) -> float:
    """Returns the seconds of `work` in the median round.

    The first round warms up and any may be disturbed, but no step runs at the best one's speed.
    """
    times = []
    for _ in range(rounds):
        device.synchronize()
        ranks.barrier()
        started = time.perf_counter()
        for _ in range(repeats):
            work()
        device.synchronize()
        times.append(ranks.all_reduce_max(time.perf_counter() - started)[0] / repeats)
    return statistics.median(times)


def warnings(rates: dict[str, float]) -> list[str]:
    if rates.get(BETWEEN_NODES, SOCKET_SPEED) >= SOCKET_SPEED:
        return []
    return [
        f"Links between nodes carry {rates[BETWEEN_NODES]:.2g} GB/s a rank, which is socket speed. If the cluster has "
        "InfiniBand or RoCE, check that libibverbs is installed and NCCL_IB_DISABLE unset; NCCL_DEBUG=INFO names the "
        "network in use."
    ]
