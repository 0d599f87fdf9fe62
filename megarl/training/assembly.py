"""Build a job's Megatron models, one at a time, and put them under the offload manager's care."""

from collections.abc import Callable

import torch

from megarl.config.memory import ResolvedMemorySettings
from megarl.config.optimizer import OptimizerSettings
from megarl.config.process_grid import ProcessGrid
from megarl.families.architecture import Architecture
from megarl.models.sharded import ShardedModel
from megarl.roles import Role
from megarl.runtime.offload import OffloadManager, Sleeper
from megarl.training.learner import Learner
from megarl.weights.bridge import Bridge
from megarl.weights.sources import Source


def build_models(
    models: dict[Role, Architecture],
    grid: ProcessGrid,
    offload: OffloadManager,
    load: Callable[[Role, ShardedModel], None],
    *,
    memory: ResolvedMemorySettings,
    optimizer: OptimizerSettings,
    balance_coef: float,
) -> tuple[dict[Role, Learner], dict[Role, ShardedModel]]:
    """Returns those that train and those that are frozen."""
    learners, frozen, dtype = {}, {}, getattr(torch, memory.dtype)
    for role, arch in models.items():
        if role.trains:
            model = ShardedModel(arch, grid, dtype, True, memory.recomputed(arch.layers), balance_coef)
            load(role, model)
            learners[role] = Learner(model, optimizer, offload=memory.optimizer_offload == "on")
            buffers = learners[role].buffers  # trained weights are views into these
        else:
            model = frozen[role] = ShardedModel(arch, grid, dtype)
            load(role, model)
            buffers = []
        weights = [
            p for name, p in model.parameters.items() if not (p.requires_grad or model.weights[name].is_constant)
        ]
        offload.add(role, weights + [b.param_data for b in buffers], [b.grad_data for b in buffers])
    return learners, frozen


def connect_engine(
    engine: Sleeper, policy: ShardedModel, offload: OffloadManager, bucket_mib: float, source: Source | None = None
) -> Bridge:
    bridge = Bridge(policy.arch, policy.grid, policy.dtype, int(bucket_mib * 2**20), source)
    offload.connect(engine, lambda parameters: bridge.sync(policy.read, parameters))
    return bridge
