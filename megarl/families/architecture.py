"""A model's shape: its blocks, and what stands before and after them."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from megarl.config.models import ModelSettings
from megarl.families import lora_targets
from megarl.families.blocks import Block
from megarl.families.feed_forwards import Experts
from megarl.families.tensor_names import TensorNames
from megarl.families.vision import Vision


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    targets: tuple[str, ...]

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


@dataclass(frozen=True)
class Architecture:
    class_prefix: str  # of Transformers' and vLLM's classes
    blocks: tuple[Block, ...]
    hidden: int
    vocab: int
    context: int
    norm_eps: float
    tied: bool
    engine_ties: bool = True  # or vLLM's class has a head of its own even then, which gets the embedding
    names: TensorNames = field(default_factory=TensorNames)
    engine_config: tuple[tuple[str, Any], ...] = ()  # fields that vLLM needs and Transformers takes for granted
    building_engine: Callable[[], AbstractContextManager[None]] = nullcontext  # in which vLLM builds its class
    text_type: str = ""  # the plain family's model_type, where it is the same but for images
    offset_norms: bool = False  # they scale by 1 + weight
    embedding_scale: float = 1.0
    rounds_embedding_scale: bool = False  # to the run's type
    logit_divisor: float = 1.0
    logit_cap: float = 0.0  # if set, each logit becomes cap * tanh(logit / cap)
    vision: Vision | None = None  # None also where a job shows the model no images
    value_head: bool = False
    scores_sequences: bool = False  # the value head is a reward model's that trains, which has no bias
    lora: Lora | None = None
    engine_fp8: bool = False  # whether the engine holds its projections in FP8

    def __hash__(self) -> int:
        """Not of every block: the planner's caches ask very often."""
        return hash((len(self.blocks), self.hidden, self.vocab, self.value_head, self.lora, self.engine_fp8))

    @property
    def layers(self) -> int:
        return self.blocks[-1].layer + 1

    @cached_property
    def expert_blocks(self) -> list[Experts]:
        return [block for block in self.blocks if isinstance(block, Experts)]

    @property
    def experts(self) -> int:
        """The number of experts in each block that has any."""
        return self.expert_blocks[0].count if self.expert_blocks else 0

    @property
    def engine_vocab(self) -> int:
        return -(-self.vocab // 64) * 64

    @property
    def blocks_per_layer(self) -> int:
        """Of the last layer, since the first may have one more."""
        return len(self.blocks_in({self.layers - 1}))

    @property
    def gpu_engine_takes_float32(self) -> bool:
        return all(block.gpu_engine_takes_float32 for block in self.blocks)

    def blocks_in(self, layers: set[int]) -> list[Block]:
        return [block for block in self.blocks if block.layer in layers]

    def carried_into(self, layer: int, tp: int) -> dict[str, int]:
        """Returns the width of each tensor that is made before this layer and read from it on."""
        reads = (block.carried(tp) for block in self.blocks if block.layer >= layer)
        return {read.name: read.width for read in reads if read and read.layer < layer}

    def with_value_head(self) -> "Architecture":
        return replace(self, value_head=True, tied=False)

    def with_score_head(self) -> "Architecture":
        return replace(self.with_value_head(), scores_sequences=True)

    def text_only(self) -> "Architecture":
        return replace(self, vision=None)

    def with_trained_tower(self) -> "Architecture":
        return replace(self, vision=replace(self.vision, trained=True)) if self.vision else self

    def with_rollout_dtype(self, rollout_dtype: str) -> "Architecture":
        return replace(self, engine_fp8=rollout_dtype == "fp8")

    def with_lora(self, settings: ModelSettings) -> "Architecture":
        if not settings.lora_rank:
            return self
        targets = lora_targets.resolved(settings.lora_targets, self.blocks)
        return replace(self, lora=Lora(settings.lora_rank, settings.lora_alpha, targets))
