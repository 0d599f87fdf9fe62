"""Tensor-parallel linear layers whose collectives run beside their matrix products, at any number of tokens.

A rank's tokens are cut into parts, and one part travels while another is multiplied. Gathered part by part, the rows
are in the order [part, rank, row], where the tokens' own order is [rank, part, row].

Each collective is started just before the product that it runs beside. With CUDA_DEVICE_MAX_CONNECTIONS=1 the card
begins kernels in the order of their launch, so a second collective in line would hold that product up.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from torch import Tensor

from megarl.runtime.fp32_matmul import add_weight_gradient, zero_gradient
from megarl.runtime.tp_parts import wanted_parts


class Cut(NamedTuple):
    """How one call's tokens are cut into parts."""

    group: Any
    parts: int
    reorders: bool  # the layer's sharded side is in the tokens' order, and not in the parts'

    def to_parts(self, rows: Tensor) -> Tensor:
        return _swapped(rows, self.group.size(), self.parts) if self.reorders else rows

    def to_tokens(self, rows: Tensor) -> Tensor:
        return _swapped(rows, self.parts, self.group.size()) if self.reorders else rows

    def start_all(self, collective: Callable[..., Any], output: Tensor, source: Tensor) -> Any:
        """Starts all parts' collectives as one launch, with the whole tensor in the order of the sharded side."""
        parts = 1 if self.reorders else self.parts
        with dist._coalescing_manager(self.group, async_ops=True) as started:
            for pair in zip(output.chunk(parts), source.chunk(parts), strict=True):
                collective(*pair, group=self.group, async_op=True)
        return started

    def gather_and_multiply(self, own: Tensor, matrix: Tensor) -> tuple[Tensor, Tensor]:
        """Returns all ranks' rows, in the parts' order, and their product with the matrix, as the sharded side."""
        gathered = own.new_empty(len(own) * self.group.size(), own.shape[1])
        product = own.new_empty(len(gathered), matrix.shape[1])
        pairs = zip(gathered.chunk(self.parts), own.contiguous().chunk(self.parts), strict=True)
        gathers = (dist.all_gather_single(*pair, group=self.group, async_op=True) for pair in pairs)
        arriving: Any = next(gathers)
        for rows, output in zip(gathered.chunk(self.parts), product.chunk(self.parts), strict=True):
            arriving.wait()
            arriving = next(gathers, None)
            torch.mm(rows, matrix, out=output)
        return gathered, self.to_tokens(product)

    def multiply_and_scatter(self, rows: Tensor, matrix: Tensor) -> Tensor:
        """Returns this rank's tokens of the sum over the ranks of `rows`, the sharded side, times the matrix."""
        own = rows.new_empty(len(rows) // self.group.size(), matrix.shape[1])
        product = rows.new_empty(len(rows), matrix.shape[1])
        leaving: list[Any] = []
        for part, output, total in zip(
            *(x.chunk(self.parts) for x in (self.to_parts(rows), product, own)), strict=True
        ):
            torch.mm(part, matrix, out=output)
            leaving.append(dist.reduce_scatter_single(total, output, group=self.group, async_op=True))
        for work in leaving:
            work.wait()
        return own


def _swapped(rows: Tensor, outer: int, inner: int) -> Tensor:
    return rows.unflatten(0, (outer, inner, -1)).transpose(0, 1).flatten(0, 2)


class _ColumnProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, weight: Tensor, cut: Cut) -> Tensor:
        ctx.cut = cut
        ctx.save_for_backward(own if weight.requires_grad else None, weight)
        return cut.gather_and_multiply(own, weight.T)[1]

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> Any:
        own, weight = ctx.saved_tensors
        cut = ctx.cut
        if own is None:
            return cut.multiply_and_scatter(d_output, weight), None, None
        # There are two products, and each hides a whole collective.
        gathered = own.new_empty(len(d_output), own.shape[1])
        arriving = cut.start_all(dist.all_gather_single, gathered, own.contiguous())
        d_gathered = d_output @ weight
        arriving.wait()
        d_own = own.new_empty(own.shape)
        leaving = cut.start_all(dist.reduce_scatter_single, d_own, d_gathered)
        d_weight = _add_gradient(weight, gathered, d_output)
        leaving.wait()
        return d_own, d_weight, None


class _RowProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, cut: Cut) -> Tensor:
        ctx.cut = cut
        ctx.save_for_backward(rows if weight.requires_grad else None, weight)
        return cut.multiply_and_scatter(rows, weight.T)

    @staticmethod
    def backward(ctx: Any, d_own: Tensor) -> Any:
        rows, weight = ctx.saved_tensors
        d_gathered, d_rows = ctx.cut.gather_and_multiply(d_own, weight)
        return d_rows, None if rows is None else _add_gradient(weight, ctx.cut.to_parts(rows), d_gathered), None


def _add_gradient(weight: Any, inputs: Tensor, d_outputs: Tensor) -> Tensor:
    add_weight_gradient(inputs, d_outputs, weight.main_grad)
    weight.grad_added_to_main_grad = True
    return zero_gradient(weight)


class _Overlapped:
    """Layers without `in_token_order` must come in pairs, with nothing between them that minds the order of rows."""

    tp_group: Any

    def __init__(self, *args: Any, in_token_order: bool = True, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.in_token_order = in_token_order

    def cut(self, tokens: int, width: int, sharded_width: int) -> Cut:
        parts = math.gcd(wanted_parts(tokens, width), tokens // self.tp_group.size())
        if self.in_token_order and sharded_width > width:  # reordering it would cost more than is hidden
            parts = 1
        return Cut(self.tp_group, parts, reorders=self.in_token_order and parts > 1)


class OverlappedColumn(_Overlapped, ColumnParallelLinear):
    def forward(self, own: Tensor) -> tuple[Tensor, None]:
        """From [this rank's tokens, 1, inputs] to [all tokens, 1, this rank's outputs]."""
        cut = self.cut(len(own) * self.tp_group.size(), self.input_size, self.output_size_per_partition)
        output = _ColumnProduct.apply(own.squeeze(1), self.weight, cut)[:, None]
        return output if self.bias is None else output + self.bias, None


class OverlappedRow(_Overlapped, RowParallelLinear):
    def forward(self, rows: Tensor) -> tuple[Tensor, None]:
        """From [all tokens, 1, this rank's inputs] to [this rank's tokens, 1, outputs]. It has no bias."""
        cut = self.cut(len(rows), self.output_size, self.input_size_per_partition)
        return _RowProduct.apply(rows.squeeze(1), self.weight, cut)[:, None], None
