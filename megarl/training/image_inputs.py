"""Images in training: from each sample's owner to the ranks that need them, and into a micro-batch's order."""

import pickle
from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.distributed as dist

from megarl.images import ImageInput
from megarl.models import context
from megarl.models.sharded import ShardedModel
from megarl.models.vision_embedding import ImageFeatures
from megarl.runtime import device, world
from megarl.samples import Sample
from megarl.training.packing import Bundle


def deliver(needed: list[list[Sample]], model: ShardedModel) -> None:
    """Collective. The first stage gets the images and their features, and the others only where they stand."""
    me, messages = world.rank(), []
    for rank, samples in enumerate(needed):
        mine = [sample.images for sample in samples if sample.owner == me]
        if model.grid.stage(rank):
            mine = [tuple(replace(image, source=b"", features={}) for image in images) for images in mine]
        messages.append(pickle.dumps([] if rank == me else mine))  # which sends a group's shared objects once
    sent, received = torch.tensor(list(map(len, messages))), torch.zeros(len(needed), dtype=torch.long)
    dist.all_to_all_single(received, sent, group=world.host_group())
    outbox = torch.frombuffer(bytearray(b"".join(messages)), dtype=torch.uint8)
    inbox = outbox.new_empty(int(received.sum()))
    dist.all_to_all_single(inbox, outbox, received.tolist(), sent.tolist(), group=world.host_group())
    for owner, message in enumerate(inbox.split(received.tolist())):
        samples = [sample for sample in needed[me] if sample.owner == owner]
        for sample, images in zip(samples, pickle.loads(message.numpy().tobytes()), strict=False):
            sample.images = images


def _placed(bundles: list[Bundle]) -> Iterator[tuple[int, ImageInput]]:
    """Each image of a micro-batch, with the row at which it starts."""
    at = 0
    for bundle in bundles:
        prompt = bundle.prompt_tokens
        yield from ((at + image.start, image) for image in bundle.samples[0].images if image.start < prompt)
        at += prompt
        for sample in bundle.samples:
            yield from ((at + p.start - prompt, p) for p in sample.images if p.start >= prompt)
            at += sample.length - 1


def positions(bundles: list[Bundle]) -> torch.Tensor | None:
    """[tokens, 3], if an image has a grid. Its tokens share a time, and text goes on after its longer side."""
    if not any(image.grid for _, image in _placed(bundles)):
        return None
    parts = []
    for bundle in bundles:
        for sample in bundle.samples:
            found = torch.arange(bundle.prompt_tokens + sample.length - 1)[:, None].repeat(1, 3)
            for image in sample.images:
                assert image.grid
                grid = torch.cartesian_prod(torch.zeros(1, dtype=torch.long), *map(torch.arange, image.grid))
                found[image.start : image.stop] = found[image.start, 0] + grid
                found[image.stop :] += max(image.grid) - len(grid)
            parts.append(found if sample is bundle.samples[0] else found[bundle.prompt_tokens :])
    return torch.cat(parts)


def features(bundles: list[Bundle], model: ShardedModel, padded: int) -> ImageFeatures | None:
    """For the tokens that this rank embeds: its sequence-parallel part of its context-parallel run."""
    vision, tower, run = model.arch.vision, model.chunks[0].tower, context.own_run(padded)
    assert vision
    share = (run.stop - run.start) // model.grid.tp
    first, rows, parts = run.start + model.grid.tp_rank(model.rank) * share, [], []
    made: dict[str, torch.Tensor] = {}
    for start, image in _placed(bundles):
        places = (torch.tensor(image.ids) == vision.token).nonzero()[:, 0] + start - first
        low, high = torch.searchsorted(places, torch.tensor([0, share])).tolist()
        if low < high:
            if image.key not in made:
                made[image.key] = _features(image, model)
            rows.append(places[low:high])
            parts.append(made[image.key][low:high])
    trains = vision.trained and torch.is_grad_enabled()
    if not rows and not trains:
        return None
    nothing = torch.zeros(0, model.arch.hidden * (1 + vision.later_layers), dtype=model.dtype, device=device.current())
    if trains:  # DDP waits for a gradient of every weight, in every micro-batch
        nothing = nothing + sum(weight.view(-1)[0] for weight in tower.parameters())
    places = torch.cat([torch.zeros(0, dtype=torch.long), *rows])
    return ImageFeatures.of(device.upload(places), torch.cat([nothing, *parts]), model.arch.hidden)


def _features(image: ImageInput, model: ShardedModel) -> torch.Tensor:
    assert model.image_processor and model.arch.vision
    if model.arch.vision.trained:
        return model.image_processor.features(model.chunks[0].tower, image)
    if model.tower_name not in image.features:
        image.features[model.tower_name] = model.image_processor.features(model.chunks[0].tower, image).cpu()
    return device.upload(image.features[model.tower_name])
