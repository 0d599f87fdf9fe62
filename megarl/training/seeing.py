"""Pictures in training: from each sample's holder to the ranks that need them, and into a micro-batch's order."""

import pickle
from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.distributed as dist

from megarl.models import context
from megarl.models.sharded import ShardedModel
from megarl.models.sight import Seen
from megarl.pictures import Picture
from megarl.runtime import device, world
from megarl.samples import Sample
from megarl.training.packing import Bundle


def deliver(needed: list[list[Sample]], model: ShardedModel) -> None:
    """Collective. The first stage gets the pictures and their features, and the others only where they stand."""
    me, messages = world.rank(), []
    for rank, samples in enumerate(needed):
        mine = [sample.pictures for sample in samples if sample.holder == me]
        if model.grid.stage(rank):
            mine = [tuple(replace(picture, source=b"", features={}) for picture in pictures) for pictures in mine]
        messages.append(pickle.dumps([] if rank == me else mine))  # which sends a group's shared objects once
    sent, received = torch.tensor(list(map(len, messages))), torch.zeros(len(needed), dtype=torch.long)
    dist.all_to_all_single(received, sent, group=world.host_group())
    outbox = torch.frombuffer(bytearray(b"".join(messages)), dtype=torch.uint8)
    inbox = outbox.new_empty(int(received.sum()))
    dist.all_to_all_single(inbox, outbox, received.tolist(), sent.tolist(), group=world.host_group())
    for holder, message in enumerate(inbox.split(received.tolist())):
        samples = [sample for sample in needed[me] if sample.holder == holder]
        for sample, pictures in zip(samples, pickle.loads(message.numpy().tobytes()), strict=False):
            sample.pictures = pictures


def _placed(bundles: list[Bundle]) -> Iterator[tuple[int, Picture]]:
    """Each picture of a micro-batch, with the row at which it starts."""
    at = 0
    for bundle in bundles:
        prompt = bundle.prompt_tokens
        yield from ((at + picture.start, picture) for picture in bundle.samples[0].pictures if picture.start < prompt)
        at += prompt
        for sample in bundle.samples:
            yield from ((at + p.start - prompt, p) for p in sample.pictures if p.start >= prompt)
            at += sample.length - 1


def positions(bundles: list[Bundle]) -> torch.Tensor | None:
    """[tokens, 3], if a picture has a grid. Its tokens share a time, and text goes on after its longer side."""
    if not any(picture.grid for _, picture in _placed(bundles)):
        return None
    parts = []
    for bundle in bundles:
        for sample in bundle.samples:
            found = torch.arange(bundle.prompt_tokens + sample.length - 1)[:, None].repeat(1, 3)
            for picture in sample.pictures:
                assert picture.grid
                grid = torch.cartesian_prod(torch.zeros(1, dtype=torch.long), *map(torch.arange, picture.grid))
                found[picture.start : picture.stop] = found[picture.start, 0] + grid
                found[picture.stop :] += max(picture.grid) - len(grid)
            parts.append(found if sample is bundle.samples[0] else found[bundle.prompt_tokens :])
    return torch.cat(parts)


def seen(bundles: list[Bundle], model: ShardedModel, padded: int) -> Seen | None:
    """For the tokens that this rank embeds: its sequence-parallel part of its context-parallel run."""
    vision, tower, run = model.arch.vision, model.chunks[0].tower, context.own_run(padded)
    assert vision
    share = (run.stop - run.start) // model.grid.tp
    first, rows, features = run.start + model.grid.tp_rank(model.rank) * share, [], []
    made: dict[str, torch.Tensor] = {}
    for start, picture in _placed(bundles):
        places = (torch.tensor(picture.ids) == vision.token).nonzero()[:, 0] + start - first
        low, high = torch.searchsorted(places, torch.tensor([0, share])).tolist()
        if low < high:
            if picture.key not in made:
                made[picture.key] = _features(picture, model)
            rows.append(places[low:high])
            features.append(made[picture.key][low:high])
    trains = vision.trained and torch.is_grad_enabled()
    if not rows and not trains:
        return None
    nothing = torch.zeros(0, model.arch.hidden * (1 + vision.later_layers), dtype=model.dtype, device=device.current())
    if trains:  # DDP waits for a gradient of every weight, in every micro-batch
        nothing = nothing + sum(weight.view(-1)[0] for weight in tower.parameters())
    places = torch.cat([torch.zeros(0, dtype=torch.long), *rows])
    return Seen.of(device.upload(places), torch.cat([nothing, *features]), model.arch.hidden)


def _features(picture: Picture, model: ShardedModel) -> torch.Tensor:
    assert model.eyes and model.arch.vision
    if model.arch.vision.trained:
        return model.eyes.features(model.chunks[0].tower, picture)
    if model.tower_name not in picture.features:
        picture.features[model.tower_name] = model.eyes.features(model.chunks[0].tower, picture).cpu()
    return device.upload(picture.features[model.tower_name])
