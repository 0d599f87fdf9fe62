"""A weight is described once: which Hugging Face tensors it is made of, and how tensor parallelism cuts it."""

from dataclasses import dataclass
from typing import Literal

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
SCORE, SCORE_BIAS = "score.weight", "score.bias"

Cut = Literal["whole", "rows", "cols", "vocab", "qkv"]


@dataclass(frozen=True)
class Weight:
    name: str  # Megatron's, with the block and the expert counted over the whole model
    engine_name: str  # vLLM's, or "" if it has none
    parts: tuple[tuple[str, int], ...]  # Hugging Face tensors and their rows; an unnamed part is unused
    cols: int  # 0 for a vector
    cut: Cut
    layer: int  # it lives on this layer's stage
    expert: int | None = None
    kv_heads: int = 0  # for the qkv cut
    trained: bool = True

    @property
    def is_tied_copy(self) -> bool:
        return self.name == "output_layer.weight" and self.parts[0][0] == EMBEDDING

    @property
    def is_adapter(self) -> bool:
        return ".lora." in self.name
