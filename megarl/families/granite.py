"""IBM's Granite 3: Llama with constant factors on the embeddings, the scores, each block's output and the logits."""

from dataclasses import replace

from megarl.families.architecture import Architecture
from megarl.families.attention import Attention
from megarl.families.blocks import Block
from megarl.families.llama import Llama


class Granite(Llama):
    model_type = "granite"
    class_prefix = "Granite"

    def architecture(self) -> Architecture:
        return replace(
            super().architecture(),
            embedding_scale=self.config.embedding_multiplier,
            logit_divisor=self.config.logits_scaling,
        )

    def layer(self, layer: int) -> tuple[Block, ...]:
        return tuple(replace(block, output_scale=self.config.residual_multiplier) for block in super().layer(layer))

    def attention(self, layer: int) -> Attention:
        return replace(super().attention(layer), scale=self.config.attention_multiplier)
