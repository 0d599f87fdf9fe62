"""A block is one mixer or one feed-forward of one layer, with the norm before it and the residual around it.

It knows its weights, operations, activations and cache. Sizes are in elements, for one token on one rank.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from megarl.families.weight_spec import Cut, Weight


class Carried(NamedTuple):
    """A tensor that a block reads beside the hidden state."""

    name: str
    layer: int  # which makes it
    width: int  # for each of the tokens that sequence parallelism leaves a rank


@dataclass(frozen=True, kw_only=True)
class Block(ABC):
    gpu_engine_takes_float32: ClassVar[bool] = True  # whether vLLM has CUDA kernels for it in that type
    has_whole_projections: ClassVar[bool] = False  # on every TP rank, so that it needs no collective around them

    layer: int
    hidden: int
    output_scale: float = 1.0  # on what the block adds to the residual
    output_norm: str = ""  # the name of a norm on it
    sum_scale: str = ""  # the name of a stored factor on the sum of that and the residual

    @property
    def lora_targets(self) -> tuple[str, ...]:
        return ()

    @property
    def engine_attributes(self) -> dict[str, dict[str, Any]]:
        """By module name, what vLLM must be told so that it computes what Transformers does."""
        return {}

    @abstractmethod
    def weights(self) -> Iterator[Weight]:
        """Returns the block's weights, with Megatron's names relative to the block."""

    @property
    @abstractmethod
    def shape(self) -> str:
        """The sizes that tensor parallelism cuts, in words."""

    @abstractmethod
    def splits_over(self, tp: int, engine: bool) -> bool:
        """Whether Megatron, or vLLM for `engine`, can cut it into so many parts."""

    def splits_tokens_over(self, tp: int, cp: int) -> bool:
        """Whether context parallelism can cut its tokens into so many runs."""
        return True

    @property
    @abstractmethod
    def multiplies(self) -> int:
        """Counts the multiplies in one token's projections, over all ranks."""

    @property
    def pair_multiplies(self) -> int:
        """Counts the multiplies for one query and one key, over all ranks."""
        return 0

    @property
    def tiled_heads(self) -> int:
        """Counts the heads that attend in tiles, whose scores pass through memory."""
        return 0

    @abstractmethod
    def activations(self, tp: int) -> float:
        """Counts a token's activations that are kept for backward, beside the residual and the norm."""

    def carried(self, tp: int) -> Carried | None:
        """What it reads of an earlier block."""
        return None

    def engine_activations(self, tp: int) -> float:
        return 0.0

    def exchanged(self, tp: int, cp: int) -> float:
        """What a token brings to context parallelism's all-to-alls in one forward pass."""
        return 0.0

    def cache(self, tp: int, cp: int = 1) -> int:
        """What later tokens read of this one: in training, in each copy of a shared prompt."""
        return 0

    def engine_cache(self, tp: int) -> int:
        return self.cache(tp)

    @property
    def owns_cache(self) -> bool:
        """False if the engine's cache that it reads is another block's."""
        return True

    def state_bytes(self, tp: int, item_size: int) -> int:
        """What the engine keeps for each sequence, whatever its length."""
        return 0

    def _output_norm(self, adder: str) -> Iterator[Weight]:
        if self.output_norm:
            yield self._weight(f"{adder}.norm", {self.output_norm: self.hidden}, 0, "whole")
        if self.sum_scale:
            key = f"model.layers.{self.layer}.{self.sum_scale}"
            yield Weight(
                f"{adder}.sum_scale", key, ((key, 1),), 0, "whole", self.layer, trained=False, is_constant=True
            )

    def _weight(
        self, name: str, parts: dict[str, int], cols: int, cut: Cut, fused: str = "", kind: str = "weight"
    ) -> Weight:
        """`fused` is vLLM's name where it joins the parts."""
        prefix = f"model.layers.{self.layer}."
        named = tuple((f"{prefix}{part}.{kind}", rows) for part, rows in parts.items())
        engine_name = f"{prefix}{fused}.{kind}" if fused else named[0][0]
        return Weight(f"{name}.{kind}", engine_name, named, cols, cut, self.layer)
