"""Build a job's trainers, one at a time, and register their memory with the offload manager."""

from collections.abc import Callable, Mapping
from functools import partial

import torch

from megarl.config.memory import ResolvedMemorySettings
from megarl.config.optimizer import OptimizerSettings
from megarl.config.process_grid import ProcessGrid
from megarl.families.architecture import Architecture
from megarl.models.model_shard import ShardedModel
from megarl.roles import POLICY, Role
from megarl.runtime.offload import OffloadManager
from megarl.runtime.ranks import RankGroup
from megarl.training.optimizer import ShardedOptimizer
from megarl.training.origin import ModelOrigin
from megarl.training.trainer import Trainer
from megarl.weights.sources import float32_keys
from megarl.weights.vllm_bridge import Bridge


def build_trainers(
    models: Mapping[Role, Architecture],
    grid: ProcessGrid,
    offload: OffloadManager,
    ranks: RankGroup,
    load: Callable[[Role, ShardedModel], None],
    *,
    memory: ResolvedMemorySettings,
    optimizer: OptimizerSettings,
    max_tokens: int,
    temperature: float,
    balance_coef: float,
    routing_replay: bool,
    with_bridge: bool = True,
    origins: Mapping[Role, ModelOrigin] = {},
) -> dict[Role, Trainer]:
    """Collective. `load` sets a model's weights."""
    trainers = {}
    dtype = getattr(torch, memory.dtype)
    for role, arch in models.items():
        build = partial(ShardedModel, arch, grid, ranks.rank, dtype, tp_overlap=memory.tp_overlap)
        model = build(True, memory.recomputed(arch.layers), balance_coef) if role.trains else build()
        if role in origins:
            model.keep_in_float32(float32_keys(arch, origins[role].weights))
        load(role, model)
        frozen = [p for name, p in model.parameters.items() if not (p.requires_grad or model.weights[name].is_constant)]
        sharded = None
        if role.trains:
            sharded = ShardedOptimizer(model, optimizer, ranks, on_host=memory.optimizer_offload == "on")
            trained = [buffer.param_data for buffer in sharded.buffers]  # the weights are views into these
            gradients = [buffer.grad_data for buffer in sharded.buffers]
            offload.add(role, frozen, trained, gradients, sharded.before_gradient_release, has_lora=bool(arch.lora))
        else:
            offload.add(role, frozen)
        trainers[role] = Trainer(
            role,
            model,
            sharded,
            offload,
            ranks,
            micro_batch_tokens=memory.micro_batch_tokens,
            max_tokens=max_tokens,
            temperature=temperature,
            routing="own" if role != POLICY else "replayed" if routing_replay else "compared",
            origin=origins.get(role),
        )
    if with_bridge and (policy := trainers.get(POLICY)):
        constants = origins[POLICY].weights if origins else None
        bucket_bytes = int(memory.bucket_mib * 2**20)
        tp_group = policy.model.chunks[0].pg_collection.tp
        policy.bridge = Bridge(policy.model.arch, grid, ranks.rank, dtype, bucket_bytes, constants, tp_group)
    return trainers
