"""Build a job's Megatron models, one at a time, and put them under the residency's care."""

from collections.abc import Callable

import torch

from megarl.config.grid import Grid
from megarl.config.settings import Config
from megarl.families.architecture import Architecture
from megarl.models.sharded import ShardedModel
from megarl.runtime.residency import Residency, Sleeper
from megarl.training.learner import Learner
from megarl.training.trainer import Trainer
from megarl.weights.bridge import Bridge


def build_trainer(
    config: Config,
    grid: Grid,
    models: dict[str, Architecture],
    residency: Residency,
    load: Callable[[str, ShardedModel], None],
) -> tuple[Trainer, dict[str, ShardedModel]]:
    """`models` has a role for each: policy, and perhaps critic, reference and `reward N`.
    Returns the trainer and the frozen models."""
    learners, frozen = {}, {}
    for role, arch in models.items():
        trains = role in ("policy", "critic")
        recompute, balance = trains and config.recompute == "on", config.moe_balance_coef * trains
        model = ShardedModel(arch, grid, getattr(torch, config.dtype), trains, recompute, balance)
        load(role, model)
        buffers = []
        if trains:
            learners[role] = Learner(model, config, offload=config.optimizer_offload == "on")
            buffers = learners[role].buffers  # trained weights are views into these
        else:
            frozen[role] = model
        weights = [parameter for parameter in model.parameters.values() if not parameter.requires_grad]
        residency.add(role, weights + [b.param_data for b in buffers], [b.grad_data for b in buffers])
    policy = learners["policy"]
    reference = frozen.get("reference", policy.model) if config.kl_coef else None
    return Trainer(config, residency, policy, learners.get("critic"), reference, config.kl_coef), frozen


def connect_engine(engine: Sleeper, trainer: Trainer) -> Bridge:
    model = trainer.policy.model
    bridge = Bridge(model.arch, model.grid, model.dtype, int(trainer.config.bucket_mib * 2**20))
    trainer.residency.connect(engine, lambda parameters: bridge.sync(model.read, parameters))
    return bridge
