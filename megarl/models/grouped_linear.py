"""One projection of all of a rank's experts, on rows that are sorted by expert."""

import torch
import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig

from megarl.models.parts import new_parameter

ALIGNMENT = 8  # grouped_mm takes rows of whole multiples of 16 bytes


class GroupedLinear(torch.nn.Module):
    def __init__(self, config: TransformerConfig, count: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.config = config
        self.weight = expert_parameter(config, count, outputs, inputs)

    def forward(self, rows: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
        return grouped_linear(rows, self.weight, ends)


def expert_parameter(config: TransformerConfig, *shape: int) -> torch.nn.Parameter:
    """Returns a parameter whose gradient DDP sums among the ranks that hold the same experts."""
    parameter = new_parameter(config.params_dtype, *shape)
    parameter.allreduce = config.expert_model_parallel_size == 1  # type: ignore[attr-defined]
    return parameter


def grouped_linear(rows: torch.Tensor, weight: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """Multiplies each run of `rows`, up to its entry of `ends`, by its own matrix of [runs, outputs, inputs].

    That is one kernel in bfloat16 from Hopper on. Elsewhere torch reads `ends` on the host and loops over the runs.
    """
    if not len(rows):  # no token chose an expert of this rank, whose weights still need a gradient
        return F.linear(rows, weight[0])
    outputs, inputs = weight.shape[1:]
    if outputs % ALIGNMENT or inputs % ALIGNMENT:
        padded = F.pad(weight, (0, -inputs % ALIGNMENT, 0, -outputs % ALIGNMENT))
        return grouped_linear(F.pad(rows, (0, -inputs % ALIGNMENT)), padded, ends)[:, :outputs].contiguous()
    return F.grouped_mm(rows, weight.mT, offs=ends)
