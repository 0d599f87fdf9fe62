"""LoRA beside a tensor-parallel linear layer, or beside one projection of a rank's experts."""

from abc import ABC, abstractmethod
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel

from megarl.families.architecture import Lora
from megarl.families.weight_spec import Weight
from megarl.models.grouped_linear import GroupedLinear, expert_parameter, grouped_linear
from megarl.models.parameter_rows import RowsOf
from megarl.models.parts import new_parameter, sum_over_tp
from megarl.runtime import device
from megarl.weights.layouts import Layout
from megarl.weights.sources import merge


class Adapter(torch.nn.Module, ABC):
    """`down` holds A and `up` holds B. The one that shares the base's cut dimension is cut like it."""

    def __init__(self, lora: Lora, base: Weight, down: torch.nn.Parameter, up: torch.nn.Parameter) -> None:
        super().__init__()
        self.scale = lora.scale
        self.enabled = True
        self.cut = base.cut
        self.down = down if self.cut == "cols" else sum_over_tp(down)
        self.up = sum_over_tp(up) if self.cut in ("cols", "whole") else up

    def forward_hook(self, _: Any, inputs: tuple[torch.Tensor, ...], output: Any) -> Any:
        return self.added_to(output, *inputs) if self.enabled else output

    @abstractmethod
    def added_to(self, output: Any, *inputs: torch.Tensor) -> Any:
        """Returns the base's output plus the adapter's."""

    @abstractmethod
    def merged(self, values: torch.Tensor, rows: slice, cols: slice, rows_of: RowsOf) -> torch.Tensor:
        """Returns `values`, which are these rows and columns of the base as a matrix, plus the adapter."""


class LinearAdapter(Adapter):
    """The adapters of one fused layer, one for each Hugging Face projection in it.

    `down` stacks the projections' A matrices; `up` has the base's rows, each with its own projection's B.
    Only rank-wide activations cross between TP ranks.
    """

    def __init__(self, lora: Lora, down: Weight, base: Weight, layout: Layout, dtype: torch.dtype) -> None:
        up_name = down.name.removesuffix("down") + "up"
        super().__init__(lora, base, *(new_parameter(dtype, *layout.shapes[name]) for name in (down.name, up_name)))
        keys = [key.replace(".lora_A.", ".lora_B.") for key, _ in down.parts]
        uses = torch.zeros(len(self.up), len(keys), 1, dtype=dtype)
        for piece in layout.pieces:
            if piece.parameter == up_name:
                uses[piece.slices()[0], keys.index(piece.box.key)] = 1
        self.uses = device.upload(uses)

    def _spread(self, up: torch.Tensor, rows: slice = slice(None)) -> torch.Tensor:
        """Returns these rows of B as [rows, projections x rank], with zeros where a row is another projection's."""
        return (up[:, None, :] * self.uses[rows]).flatten(1)

    def added_to(self, output: tuple[torch.Tensor, Any], *inputs: torch.Tensor) -> tuple[torch.Tensor, Any]:
        narrow = F.linear(inputs[0], self.down) * self.scale
        if self.cut == "cols":
            narrow = tensor_parallel.reduce_scatter_to_sequence_parallel_region(narrow)
        elif self.cut != "whole":
            narrow = tensor_parallel.gather_from_sequence_parallel_region(narrow)
        return output[0] + F.linear(narrow, self._spread(self.up)), output[1]

    def merged(self, values: torch.Tensor, rows: slice, cols: slice, rows_of: RowsOf) -> torch.Tensor:
        up = self._spread(rows_of(self.up, rows), rows)
        return merge(values, up, rows_of(self.down, slice(None))[:, cols], self.scale)


class ExpertsAdapter(Adapter):
    """An adapter for each of a rank's experts, stacked like them.

    It needs no collective: every TP rank has all rows, and the dispatcher sums the ranks' outputs and gradients.
    """

    def __init__(self, lora: Lora, base: Weight, linear: GroupedLinear) -> None:
        count, outputs, inputs = linear.weight.shape
        down = expert_parameter(linear.config, count, lora.rank, inputs)
        up = expert_parameter(linear.config, count, outputs, lora.rank)
        super().__init__(lora, base, down, up)

    def added_to(self, output: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        rows, ends = inputs
        narrow = grouped_linear(rows, self.down, ends) * self.scale
        return output + grouped_linear(narrow, self.up, ends)

    def merged(self, values: torch.Tensor, rows: slice, cols: slice, rows_of: RowsOf) -> torch.Tensor:
        outputs, rank = self.up.shape[1:]
        parts = []
        for expert in range(rows.start // outputs, -(-rows.stop // outputs)):
            start = max(rows.start, expert * outputs)
            stop = min(rows.stop, (expert + 1) * outputs)
            own = values[start - rows.start : stop - rows.start]
            down = rows_of(self.down, slice(expert * rank, (expert + 1) * rank))[:, cols]
            parts.append(merge(own, rows_of(self.up, slice(start, stop)), down, self.scale))
        return torch.cat(parts) if parts[1:] else parts[0]


def attach(linear: Any, lora: Lora, down: Weight, base: Weight, layout: Layout, dtype: torch.dtype) -> Adapter:
    """Gives `linear`, which holds the weight `base`, its adapter."""
    if isinstance(linear, GroupedLinear):
        adapter: Adapter = ExpertsAdapter(lora, base, linear)
    else:
        adapter = LinearAdapter(lora, down, base, layout, dtype)
    linear.lora = adapter
    linear.register_forward_hook(adapter.forward_hook)
    return adapter
