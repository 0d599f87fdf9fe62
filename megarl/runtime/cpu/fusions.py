"""Torch versions of the fused kernels that training uses on a GPU, so that the same branches of Megatron run."""

from typing import Any

import torch
from torch import Tensor


def add_embedding_gradient(ids: Tensor, d_outputs: Tensor, main_grad: Tensor) -> None:
    main_grad.index_add_(0, ids.flatten(), d_outputs.flatten(0, -2).float())


def swiglu(inputs: Tensor) -> Tensor:
    gate, up = inputs.chunk(2, -1)
    return torch.nn.functional.silu(gate).mul_(up)


def swiglu_back(d_outputs: Tensor, inputs: Tensor) -> Tensor:
    d_inputs = torch.empty_like(inputs)
    gate, up = inputs.chunk(2, -1)
    d_gate, d_up = d_inputs.chunk(2, -1)
    torch.ops.aten.silu_backward(torch.mul(d_outputs, up, out=d_gate), gate, grad_input=d_gate)
    torch.ops.aten.silu(gate, out=d_up).mul_(d_outputs)
    return d_inputs


class RmsNorm(torch.autograd.Function):
    """RMS norm that, like torch's GPU kernel, keeps only its input and a number for each row for backward."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, eps: float) -> Tensor:
        norms = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True, dtype=torch.float32)
        scales = norms.square_().div_(len(weight)).add_(eps).rsqrt_()
        ctx.save_for_backward(inputs, weight, scales)
        return (inputs * scales).mul_(weight).to(inputs.dtype)

    @staticmethod
    def backward(ctx: Any, d_outputs: Tensor) -> Any:
        inputs, weight, scales = ctx.saved_tensors
        normed = inputs * scales
        products = (d_outputs * normed).reshape(-1, len(weight))
        along = (products @ weight.float()).view_as(scales) / -len(weight)
        d_inputs = normed.mul_(along).addcmul_(d_outputs, weight).mul_(scales)
        return d_inputs.to(inputs.dtype), products.sum(0).to(weight.dtype), None


def install() -> None:
    from megatron.core.fusions import fused_bias_swiglu, fused_embedding_wgrad

    # Not in a trace, which should count the whole gradient that a GPU makes where Megatron's Triton kernel declines.
    fused_embedding_wgrad.can_accumulate_embedding_wgrad = lambda ids, *_: ids.device.type == "cpu"
    fused_embedding_wgrad.accumulate_embedding_wgrad = add_embedding_gradient
    fused_bias_swiglu.swiglu = swiglu
    fused_bias_swiglu.swiglu_back = swiglu_back
