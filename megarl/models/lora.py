"""LoRA beside a tensor-parallel linear layer, with one adapter for each Hugging Face projection in it."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel

from megarl.families.architecture import Lora
from megarl.families.weight_spec import Weight
from megarl.models.parts import new_parameter, sum_over_tp
from megarl.runtime import device
from megarl.weights.layouts import Layout


class Adapter(torch.nn.Module):
    """The LoRA adapters of one fused layer.

    `down` stacks the projections' A matrices; `up` has the base's rows, each with its own projection's B.

    Only rank-wide activations cross between TP ranks.
    """

    def __init__(self, lora: Lora, down: Weight, base: Weight, layout: Layout, dtype: torch.dtype) -> None:
        super().__init__()
        up_name = down.name.removesuffix("down") + "up"
        self.scale = lora.scale
        self.enabled = True
        self.cut = base.cut
        self.down = new_parameter(dtype, *layout.shapes[down.name])
        self.up = new_parameter(dtype, *layout.shapes[up_name])
        if self.cut != "cols":
            sum_over_tp(self.down)
        if self.cut in ("cols", "whole"):
            sum_over_tp(self.up)
        keys = [key.replace(".lora_A.", ".lora_B.") for key, _ in down.parts]
        uses = torch.zeros(len(self.up), len(keys), 1, dtype=dtype)
        for piece in layout.pieces:
            if piece.parameter == up_name:
                uses[piece.slices()[0], keys.index(piece.box.key)] = 1
        self.uses = device.upload(uses)

    def spread_up(self, rows: slice = slice(None)) -> torch.Tensor:
        """Returns `up` as [rows, projections x rank], with zeros where a row belongs to another projection."""
        return (self.up[rows, None, :] * self.uses[rows]).flatten(1)

    def add_to_output(self, _: Any, inputs: tuple[torch.Tensor], output: tuple[torch.Tensor, Any]) -> Any:
        if not self.enabled:
            return output
        narrow = F.linear(inputs[0], self.down) * self.scale
        if self.cut == "cols":
            narrow = tensor_parallel.reduce_scatter_to_sequence_parallel_region(narrow)
        elif self.cut != "whole":
            narrow = tensor_parallel.gather_from_sequence_parallel_region(narrow)
        return output[0] + F.linear(narrow, self.spread_up()), output[1]


def attach(linear: Any, adapter: Adapter) -> None:
    linear.lora = adapter
    linear.register_forward_hook(adapter.add_to_output)
