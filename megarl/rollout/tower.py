"""The engine's vision tower. It is Transformers' own and runs outside vLLM, which is given each picture's features.

So a picture passes through a tower once, for all of its samples and, while that tower is frozen, for training too.
"""

from collections import OrderedDict
from itertools import groupby
from typing import Any, NamedTuple

import torch

from megarl.families.weight import TOWER
from megarl.pictures import FROZEN, Picture
from megarl.runtime import device
from megarl.runtime.residency import Allocation
from megarl.weights.eyes import Eyes

KEPT_BYTES = 256 << 20  # of the most recent features, for pictures that come again


class Shown(NamedTuple):
    """An unbroken run of a picture's features, such as a tile's, as every rank of an engine needs it."""

    name: str  # under which vLLM caches it, and whatever follows it in a prompt
    start: int
    length: int
    fields: dict[str, torch.Tensor]


class Tower:
    """It sleeps with the engine, and its weights come over the bridge with the others."""

    def __init__(self, eyes: Eyes, dtype: torch.dtype) -> None:
        self.eyes, self.vision = eyes, eyes.vision
        with torch.device(device.current()):
            self.model = self.vision.build(dtype)
        self.parameters = {TOWER + name: weight for name, weight in self.model.named_parameters()}
        self.memory = Allocation(list(self.parameters.values()), keep_contents=False)
        self.recent: OrderedDict[str, torch.Tensor] = OrderedDict()
        self.kept_bytes = 0

    @torch.no_grad()
    def see(self, picture: Picture, version: int) -> list[Shown]:
        name = f"{picture.key} {version}" if self.vision.trained else picture.key
        features = picture.features.get(FROZEN, self.recent.get(name))
        if features is None:
            features = self.recent[name] = self.eyes.features(self.model, picture).cpu()
            self.kept_bytes += features.nbytes
            while self.kept_bytes > KEPT_BYTES and len(self.recent) > 1:
                self.kept_bytes -= self.recent.popitem(last=False)[1].nbytes
        if not self.vision.trained:
            picture.features[FROZEN] = features
        shown, at, taken = [], picture.start, 0
        for token, run in groupby(picture.ids):
            length = len(list(run))
            if token == self.vision.token:
                fields = self.vision.engine_fields(features[taken : taken + length], picture.grid)
                shown.append(Shown(f"{name} {taken}", at, length, fields))
                taken += length
            at += length
        return shown


def engine_input(ids: list[int], shown: tuple[Shown, ...]) -> Any:
    """Already processed, so that vLLM neither expands a placeholder again nor minds one that the policy drew."""
    from vllm.inputs.engine import mm_input
    from vllm.multimodal import inputs

    def item(fields: dict[str, torch.Tensor]) -> Any:
        kinds = {
            name: inputs.MultiModalBatchedField(keep_on_cpu=not x.is_floating_point()) for name, x in fields.items()
        }
        if "image_grid_thw" in fields:  # those with a grid are joined end to end
            kinds["image_embeds"] = inputs.MultiModalFlatField(slices=[slice(0, len(fields["image_embeds"]))])
        return inputs.MultiModalKwargsItem(
            {name: inputs.MultiModalFieldElem(x, kinds[name]) for name, x in fields.items()}
        )

    places = [inputs.PlaceholderRange(one.start, one.length) for one in shown]
    items = inputs.MultiModalKwargsItems({"image": [item(one.fields) for one in shown]})
    return mm_input(ids, items, {"image": [one.name for one in shown]}, {"image": places})
