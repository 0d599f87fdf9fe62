"""The engine's choice of experts, in a micro-batch's order."""

import numpy as np
import torch

from megarl.models import context_parallel
from megarl.models.model_shard import ShardedModel
from megarl.models.router import Routes
from megarl.runtime import device
from megarl.training.train_sequence import TrainSequence


def of_batch(by_prompt: list[list[TrainSequence]], model: ShardedModel, padded: int, replay: bool) -> Routes | None:
    """For the tokens that this rank routes: its sequence-parallel part of its context-parallel run."""
    if all(sequence.routes is None for shared in by_prompt for sequence in shared):
        return None
    blocks = [model.arch.expert_blocks[number] for number in expert_layers(model, model.grid.stage(model.rank))]
    whole = np.full((padded, len(blocks), model.arch.expert_blocks[0].per_token), -1, np.int16)
    at = 0
    for shared in by_prompt:
        prompt = len(shared[0].prompt)
        if known := [sequence.routes for sequence in shared if sequence.routes is not None]:
            whole[at : at + prompt] = known[0][:prompt]
        at += prompt
        for sequence in shared:
            if sequence.routes is not None:
                whole[at : at + sequence.length - 1] = sequence.routes[prompt:]
            at += sequence.length - 1
    mine = torch.from_numpy(whole[context_parallel.own_run(padded)]).chunk(model.grid.tp)[
        model.grid.tp_rank(model.rank)
    ]
    by_layer = device.upload(mine.transpose(0, 1).contiguous())
    return Routes({block.layer: routes for block, routes in zip(blocks, by_layer, strict=True)}, replay)


def expert_layers(model: ShardedModel, stage: int) -> list[int]:
    """Returns a stage's layers with experts, by their place among all such layers."""
    layers = model.grid.layers_on(stage, model.arch.layers)
    return [number for number, block in enumerate(model.arch.expert_blocks) if block.layer in layers]
