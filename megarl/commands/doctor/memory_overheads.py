"""The planner's allowances, beside what a tiny job really takes. Each figure is the largest of any rank."""

import psutil
import torch

from megarl.planning import estimate
from megarl.runtime import device
from megarl.runtime.ranks import RankGroup


def outside_torch() -> int:
    """Returns the card's bytes in use outside torch's allocator.

    Torch counts a sleeping engine's, so the engine must be awake.
    """
    return device.used_bytes() - torch.cuda.memory_reserved() if device.is_gpu() else 0


def allowances(context_bytes: int, plan: estimate.Estimate, ranks: RankGroup) -> dict[str, dict[str, float]]:
    """Collective. Returns each allowance, planned and measured.

    `context_bytes` is what the card held once CUDA had started.
    """
    resident = psutil.Process().memory_info().rss
    pairs = {"host process": (estimate.HOST_PROCESS if device.is_gpu() else estimate.CPU_PROCESS, resident)}
    if device.is_gpu():
        planned = sum(plan.runtime_parts.values()) - estimate.CUDA_CONTEXT
        pairs["CUDA context"] = estimate.CUDA_CONTEXT, context_bytes
        pairs["NCCL" if plan.config.is_offline else "NCCL and CUDA graphs"] = planned, outside_torch() - context_bytes
    return {
        name: {"planned": planned / estimate.GIB, "measured": ranks.all_reduce_max(measured)[0] / estimate.GIB}
        for name, (planned, measured) in pairs.items()
    }
