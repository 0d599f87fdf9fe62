"""The engine's experts: from each sample's owner to the ranks that train on it, and into a micro-batch's order."""

import torch
import torch.distributed as dist
import torch.nn.functional as F

from megarl.models import context
from megarl.models.router import Routes
from megarl.models.sharded import ShardedModel
from megarl.runtime import device, world
from megarl.samples import Sample
from megarl.training.packing import Bundle


def deliver(needed: list[list[Sample]], model: ShardedModel) -> None:
    """Collective, if any sample has routes. Each rank gets those of its own layers."""
    needed = [[sample for sample in samples if sample.prompt_routing is not None] for samples in needed]
    if not any(needed):
        return
    me, count, layers = world.rank(), model.arch.expert_blocks[0].per_token, _own_layers(model, world.rank())
    parts, sent, received = [torch.zeros(0, dtype=torch.int16)], [0] * len(needed), [0] * len(needed)
    for rank, samples in enumerate(needed):
        theirs = _own_layers(model, rank)
        for routes in (sample.routes for sample in samples if sample.owner == me and sample.routes is not None):
            parts.append(routes[:, theirs].flatten())
            sent[rank] += parts[-1].nbytes
    incoming = sorted(needed[me], key=lambda sample: sample.owner)
    sizes = [_fed(sample) * len(layers) * count for sample in incoming]
    for sample, size in zip(incoming, sizes, strict=True):
        received[sample.owner] += 2 * size
    inbox = torch.empty(sum(sizes), dtype=torch.int16)
    outbox = torch.cat(parts).view(torch.uint8)  # gloo has no int16
    dist.all_to_all_single(inbox.view(torch.uint8), outbox, received, sent, group=world.host_group())
    for sample, flat in zip(incoming, inbox.split(sizes), strict=False):
        sample.stage_routes = flat.view(_fed(sample), len(layers), count)


def of_batch(bundles: list[Bundle], model: ShardedModel, padded: int, replay: bool) -> Routes | None:
    """For the tokens that this rank routes: its sequence-parallel part of its context-parallel run."""
    if all(sample.stage_routes is None for bundle in bundles for sample in bundle.samples):
        return None
    blocks = [model.arch.expert_blocks[number] for number in _own_layers(model, model.rank)]
    unknown, parts = torch.full((1, len(blocks), model.arch.expert_blocks[0].per_token), -1, dtype=torch.int16), []
    for bundle in bundles:
        each = [unknown.expand(_fed(s), -1, -1) if s.stage_routes is None else s.stage_routes for s in bundle.samples]
        told = next((number for number, s in enumerate(bundle.samples) if s.stage_routes is not None), 0)
        parts += [each[told][: bundle.prompt_tokens], *(routes[bundle.prompt_tokens :] for routes in each)]
    whole = torch.cat(parts)
    mine = F.pad(whole, (0, 0, 0, 0, 0, padded - len(whole)), value=-1)[context.own_run(padded)]
    by_layer = device.upload(mine.chunk(model.grid.tp)[model.grid.tp_rank(model.rank)].transpose(0, 1).contiguous())
    return Routes({block.layer: routes for block, routes in zip(blocks, by_layer, strict=True)}, replay)


def _fed(sample: Sample) -> int:
    return len(sample.prompt.ids) + sample.length - 1


def _own_layers(model: ShardedModel, rank: int) -> list[int]:
    """By their place among the layers that have experts."""
    layers = model.grid.layers_on(model.grid.stage(rank), model.arch.layers)
    return [number for number, block in enumerate(model.arch.expert_blocks) if block.layer in layers]
