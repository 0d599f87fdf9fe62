"""A micro-batch's images: their rope positions, and the features that replace their tokens' embeddings."""

from collections.abc import Iterator

import torch

from megarl.families.vision import Vision
from megarl.images import ImageInput
from megarl.models import context_parallel
from megarl.models.model_shard import ShardedModel
from megarl.models.vision_embedding import ImageFeatures
from megarl.runtime import device
from megarl.training.train_sequence import TrainSequence


def _placed(by_prompt: list[list[TrainSequence]]) -> Iterator[tuple[int, ImageInput]]:
    """Each image of a micro-batch, with the row at which it starts."""
    at = 0
    for shared in by_prompt:
        prompt = len(shared[0].prompt)
        yield from ((at + image.start, image) for image in shared[0].images if image.start < prompt)
        at += prompt
        for sequence in shared:
            yield from ((at + p.start - prompt, p) for p in sequence.images if p.start >= prompt)
            at += sequence.length - 1


def bidirectional_rows(by_prompt: list[list[TrainSequence]], vision: Vision | None) -> list[range]:
    """Returns the micro-batch's runs of rows whose tokens all attend to each other."""
    if not vision or not vision.is_bidirectional:
        return []
    return [
        run for start, image in _placed(by_prompt) for run in image.moved(start - image.start).runs_of(vision.token)
    ]


def positions(by_prompt: list[list[TrainSequence]]) -> torch.Tensor | None:
    """[tokens, 3], if an image has a grid. Its tokens share a time, and text goes on after its longer side."""
    if not any(image.grid for _, image in _placed(by_prompt)):
        return None
    parts = []
    for shared in by_prompt:
        for sequence in shared:
            found = torch.arange(len(shared[0].prompt) + sequence.length - 1)[:, None].repeat(1, 3)
            for image in sequence.images:
                assert image.grid
                grid = torch.cartesian_prod(torch.zeros(1, dtype=torch.long), *map(torch.arange, image.grid))
                found[image.start : image.stop] = found[image.start, 0] + grid
                found[image.stop :] += max(image.grid) - len(grid)
            parts.append(found if sequence is shared[0] else found[len(shared[0].prompt) :])
    return torch.cat(parts)


def features(by_prompt: list[list[TrainSequence]], model: ShardedModel, padded: int) -> ImageFeatures | None:
    """For the tokens that this rank embeds: its sequence-parallel part of its context-parallel run."""
    vision, tower, run = model.arch.vision, model.chunks[0].tower, context_parallel.own_run(padded)
    assert vision
    share = (run.stop - run.start) // model.grid.tp
    first, rows, parts = run.start + model.grid.tp_rank(model.rank) * share, [], []
    made: dict[str, torch.Tensor] = {}
    for start, image in _placed(by_prompt):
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
