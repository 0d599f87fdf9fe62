"""An RMS norm over all of a token's heads, of which tensor parallelism gives each rank some."""

from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer import TransformerConfig

from megarl.models.parts import new_parameter, sum_over_tp
from megarl.runtime.fusing import Fused


class AllHeadsNorm(torch.nn.Module):
    """Only one number for each token crosses between the ranks. Each has the whole weight, and uses its heads' part."""

    def __init__(self, heads: int, config: TransformerConfig, hidden_size: int, eps: float, **_: Any) -> None:
        """`hidden_size` is one head's, as Megatron passes it."""
        super().__init__()
        self.weight = sum_over_tp(new_parameter(config.params_dtype, heads * hidden_size))
        self.eps = eps
        self.ranks = config.tensor_model_parallel_size
        self.first = parallel_state.get_tensor_model_parallel_rank() * heads // self.ranks * hidden_size

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Normalises [tokens, 1, this rank's heads, head size]. All heads are on equally many ranks."""
        rows = x.flatten(1)
        # The sum over ranks in forward, and that of its gradient in backward.
        total = tensor_parallel.reduce_from_tensor_model_parallel_region(mean_square(rows))
        total = tensor_parallel.copy_to_tensor_model_parallel_region(total)
        weight = self.weight[self.first : self.first + rows.shape[1]]
        return normalized(rows, total / self.ranks, weight, self.eps).view(x.shape)


@Fused
def mean_square(rows: torch.Tensor) -> torch.Tensor:
    return rows.float().square().mean(1, keepdim=True)


@Fused
def normalized(rows: torch.Tensor, mean_squares: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    return (rows * (mean_squares + eps).rsqrt() * weight).to(rows.dtype)
