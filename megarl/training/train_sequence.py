"""A `Datum` as it is packed and sent between ranks: its prompt apart, so that data can share one."""

from collections.abc import Hashable
from dataclasses import dataclass, replace

import numpy as np
import xxhash

from megarl.datum import Datum
from megarl.images import ImageInput


@dataclass(frozen=True, eq=False)
class SequenceSize:
    """What every rank knows of a sequence, which is all that packing needs."""

    index: int  # the caller's number for it
    group: Hashable
    prompt_digest: bytes  # equal for sequences that can share a pass over their prompt
    prompt_tokens: int
    length: int  # of the rest


@dataclass(frozen=True, eq=False)
class TrainSequence:
    """The arrays after `prompt` are each [tokens after the prompt]."""

    index: int
    prompt: np.ndarray
    ids: np.ndarray
    loss_mask: np.ndarray
    inputs: dict[str, np.ndarray]
    images: tuple[ImageInput, ...] = ()
    routes: np.ndarray | None = None  # [all tokens but the last, layers, experts a token]

    @classmethod
    def of(cls, index: int, datum: Datum) -> "TrainSequence":
        """The datum must hold arrays, and have a `prompt_length`. Copies let a long prompt's part of them go."""
        start = datum.prompt_length
        inputs = {name: values[start:].copy() for name, values in datum.inputs.items()}
        split = (datum.ids[:start], datum.ids[start:].copy(), datum.loss_mask[start:].copy())
        return cls(index, *split, inputs, datum.images, datum.routed_experts)

    @property
    def length(self) -> int:
        return len(self.ids)

    def prompt_digest(self, with_routes: bool) -> bytes:
        """The engine may route equal prompts to other experts, and replayed ones are then not shared."""
        digest = xxhash.xxh3_128(self.prompt.tobytes())
        for image in self.images:
            digest.update(image.key.encode() if image.start < len(self.prompt) else b"")
        if with_routes and self.routes is not None:
            digest.update(np.sort(self.routes[: len(self.prompt)]).tobytes())
        return digest.digest()

    def for_stage(self, expert_layers: list[int], is_first: bool) -> "TrainSequence":
        """Returns it with the routes of these layers alone. Only the first stage needs the images' content."""
        routes = None if self.routes is None else self.routes[:, expert_layers]
        images = self.images if is_first else tuple(replace(image, source=b"", features={}) for image in self.images)
        return replace(self, routes=routes, images=images)
