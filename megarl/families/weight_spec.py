"""A weight is described once: which Hugging Face tensors it is made of, and how tensor parallelism cuts it."""

import math
from dataclasses import dataclass, replace
from typing import Literal

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
SCORE = "score.weight"
SCORE_BIAS = "score.bias"
TOWER = "tower."  # the prefix of a vision tower's parameters, in the trainer and in the engine

Cut = Literal["whole", "rows", "cols", "vocab", "qkv"]


@dataclass(frozen=True)
class Weight:
    name: str  # Megatron's, with the block counted over the whole model. A block's experts share theirs
    engine_name: str  # vLLM's, or "" if it has none
    parts: tuple[tuple[str, int], ...]  # Hugging Face tensors and their rows; an unnamed part is unused
    cols: int  # 0 for a vector
    cut: Cut
    layer: int  # it lives on this layer's stage
    expert: int | None = None
    kv_heads: int = 0  # in each part after the first, which holds queries
    keys_are_values: bool = False  # so vLLM holds the last part twice
    gated: bool = False  # for the qkv cut: each head's queries are followed by as many rows of its gate
    sections: tuple[int, ...] = ()  # for the rows cut: runs of the first part that are each cut alone
    middle: tuple[int, ...] = ()  # dimensions between the first and the last, which count as rows
    engine_heads: int = 0  # for a whole weight that vLLM cuts: its heads, which it repeats if there are more ranks
    engine_adds_once: bool = False  # for a bias before a sum over TP: vLLM has zeros on all ranks but the first
    engine_holds_negative_exp: bool = False  # of its values, as vLLM's loader makes it
    engine_rounds: bool = False  # vLLM's module takes it only in the run's type, even if it keeps float32
    trained: bool = True
    keeps_float32: bool = False  # in a bfloat16 run, if the model's files have it in float32. So does the engine
    is_constant: bool = False  # never trained, and float32 in every run
    is_tied_copy: bool = False
    takes_fp8: bool = False  # whether --rollout-dtype fp8 rounds the engine's copy

    def shape(self, rows: int) -> tuple[int, ...]:
        """Returns the shape of one of its Hugging Face tensors."""
        return (rows // math.prod(self.middle), *self.middle, self.cols) if self.cols else (rows,)

    def taking_fp8(self) -> "Weight":
        return replace(self, takes_fp8=True)

    def keeping_float32(self) -> "Weight":
        return replace(self, keeps_float32=True)

    @property
    def is_adapter(self) -> bool:
        return ".lora." in self.name

    @property
    def in_tower(self) -> bool:
        return self.name.startswith(TOWER)
