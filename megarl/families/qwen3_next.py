"""Qwen3-Next and Qwen3-Coder-Next: Qwen3.5's blocks, for text, with DeltaNet's inputs stored head by head."""

from dataclasses import replace

from megarl.families.attention import DeltaNet
from megarl.families.blocks import Block
from megarl.families.feed_forwards import Experts
from megarl.families.qwen3_5 import Qwen35Moe
from megarl.families.qwen3_moe import dense_layer_refusals
from megarl.families.tensor_names import TensorNames


class Qwen3Next(Qwen35Moe):
    model_type = "qwen3_next"
    class_prefix = "Qwen3Next"
    other_types = ()
    reads_norm_topk_prob = True
    engine_ties = False
    vision = None

    def names(self) -> TensorNames:
        return TensorNames(untrained=r"mtp\.")

    def mixer(self, layer: int) -> Block:
        block = super().mixer(layer)
        return replace(block, interleaved=True) if isinstance(block, DeltaNet) else block

    def feed_forward(self, layer: int) -> Experts:
        return replace(super().feed_forward(layer), renormalize=self.config.norm_topk_prob)

    def refusals(self) -> list[str]:
        return super().refusals() + dense_layer_refusals(self)
