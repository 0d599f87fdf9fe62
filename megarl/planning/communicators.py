"""The NCCL communicators that a job opens on a rank. Each keeps its buffers on the card for the life of the job.

Torch opens one for a group at its first collective, and one for each pair at a first plain send
(`initNCCLComm` in ProcessGroupNCCL.cpp), so the many groups that Megatron makes and never uses cost nothing.
Nor is a group of one rank counted, such as DDP's without data parallelism: it has no peer to keep buffers for.
"""

from megarl.config.process_grid import ProcessGrid
from megarl.families.architecture import Architecture
from megarl.roles import Role


def _trains_experts(arch: Architecture) -> bool:
    return any(not arch.lora or set(block.projections) & set(arch.lora.targets) for block in arch.expert_blocks[:1])


def communicators(
    grid: ProcessGrid, models: dict[Role, Architecture], balances_experts: bool, with_engine: bool = True
) -> dict[str, int]:
    """Returns the number of communicators by purpose, on the rank that has the most."""
    learners = [arch for role, arch in models.items() if role.trains]
    counts = {
        "weight sync" if with_engine else "all ranks": grid.size > 1,
        "tensor": grid.tp > 1,
        "context": grid.cp > 1,
        "expert": grid.ep > 1,
        "data": grid.copies > 1,
        "experts' data": 1 < grid.ep < grid.copies and any(map(_trains_experts, learners)),
        "load balancing": balances_experts and grid.tp > 1 and grid.cp > 1,
        "pipeline": 2 * (grid.pp > 1),  # to each neighbour, or with two stages one each way
        "tied embeddings": grid.pp > 1 and any(arch.tied for arch in models.values()),
        "engine": with_engine and grid.rollout_tp > 1,
        "engine's replicas and experts": 2 * (with_engine and grid.rollout_dp > 1),
    }
    return {name: int(count) for name, count in counts.items() if count}
