"""What a `Trainer` is given."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from megarl.images import ImageInput


@dataclass(frozen=True, eq=False)
class Datum:
    """One sequence to train on. `ids`, `loss_mask` and each of `inputs` is a list, an array or a tensor.

    Entry i of each is about token i. An input may also be one number, which then holds for every token.
    """

    ids: Any
    loss_mask: Any  # 1 where the token is a target
    inputs: Mapping[str, Any] = field(default_factory=dict)  # what the loss needs, by name
    _: KW_ONLY
    prompt_length: int | None = None  # the tokens that may be shared with other data. Default: all before a target
    images: tuple[ImageInput, ...] = ()
    routed_experts: Any = None  # the engine's, as in `TokenSequence`
