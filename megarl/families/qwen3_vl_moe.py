"""Qwen3-VL with experts."""

from dataclasses import replace

from megarl.families.architecture import Architecture
from megarl.families.qwen3_moe import Qwen3Moe
from megarl.families.qwen_vl import Qwen3Vl
from megarl.families.tensor_names import TensorNames


class Qwen3VlMoe(Qwen3Vl, Qwen3Moe):
    model_type = "qwen3_vl_moe"
    text_type = "qwen3_moe"
    renormalizes = True  # in Transformers, whatever the config says

    def architecture(self) -> Architecture:
        return replace(super().architecture(), engine_config=(("norm_topk_prob", True),))

    def names(self) -> TensorNames:
        return replace(super().names(), keeps_stacks=True)

    def refusals(self) -> list[str]:
        return super().refusals() + self.only(norm_topk_prob=True)
