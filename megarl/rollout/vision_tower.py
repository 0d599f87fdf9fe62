"""The engine's vision tower. It is Transformers' own and runs outside vLLM, which is given each image's features.

So an image passes through a tower once, for all of its samples and, while that tower is frozen, for training too.
"""

from collections import OrderedDict
from typing import Any, NamedTuple

import torch

from megarl.families.weight_spec import TOWER
from megarl.images import FROZEN, ImageInput
from megarl.runtime import device
from megarl.runtime.offload import Allocation
from megarl.weights.image_encoding import ImageProcessor

KEPT_BYTES = 256 << 20  # of the most recent features, for images that come again


class EngineImage(NamedTuple):
    """An unbroken run of an image's features, such as a tile's, as every rank of an engine needs it."""

    name: str  # under which vLLM caches it, and whatever follows it in a prompt
    start: int
    length: int
    fields: dict[str, torch.Tensor]


class Tower:
    """It sleeps with the engine, and its weights come over the bridge with the others."""

    def __init__(self, image_processor: ImageProcessor, dtype: torch.dtype) -> None:
        self.image_processor = image_processor
        self.vision = image_processor.vision
        with torch.device(device.current()):
            self.model = self.vision.build(dtype)
        self.parameters = {TOWER + name: weight for name, weight in self.model.named_parameters()}
        self.memory = Allocation(list(self.parameters.values()), keep_contents=False)
        self.recent: OrderedDict[str, torch.Tensor] = OrderedDict()
        self.kept_bytes = 0

    @torch.no_grad()
    def encode_image(self, image: ImageInput, version: int) -> list[EngineImage]:
        name = f"{image.key} {version}" if self.vision.trained else image.key
        features = image.features.get(FROZEN, self.recent.get(name))
        if features is None:
            features = self.recent[name] = self.image_processor.features(self.model, image).cpu()
            self.kept_bytes += features.nbytes
            while self.kept_bytes > KEPT_BYTES and len(self.recent) > 1:
                self.kept_bytes -= self.recent.popitem(last=False)[1].nbytes
        if not self.vision.trained:
            image.features[FROZEN] = features
        runs = []
        taken = 0
        for run in image.runs_of(self.vision.token):
            fields = self.vision.engine_fields(features[taken : taken + len(run)], image.grid)
            runs.append(EngineImage(f"{name} {taken}", run.start, len(run), fields))
            taken += len(run)
        return runs


def engine_input(ids: list[int], runs: tuple[EngineImage, ...]) -> Any:
    """Returns vLLM's input as already processed, so that it expands no placeholder, not even a sampled one."""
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

    places = [inputs.PlaceholderRange(one.start, one.length) for one in runs]
    items = inputs.MultiModalKwargsItems({"image": [item(one.fields) for one in runs]})
    return mm_input(ids, items, {"image": [one.name for one in runs]}, {"image": places})
