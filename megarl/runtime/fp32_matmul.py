"""Matrix products with a float32 result, or that are added into a float32 buffer."""

from types import SimpleNamespace

import torch


def product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    if left.dtype == torch.float32 or left.device.type == "cpu":  # where torch has no product of mixed precision
        return left.float() @ right.float()
    return torch.mm(left, right, out_dtype=torch.float32)


def add_product(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    elif total.device.type == "cpu":  # where torch has no product of mixed precision
        total += left @ right
    else:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)


def add_weight_gradient(inputs: torch.Tensor, d_outputs: torch.Tensor, main_grad: torch.Tensor) -> None:
    add_product(main_grad, d_outputs.T, inputs)


def zero_gradient(weight: torch.Tensor) -> torch.Tensor:
    """Returns zeros that take no memory. DDP wants a gradient even of a weight whose buffer already has it."""
    return torch._efficientzerotensor(weight.shape, dtype=weight.dtype, device=weight.device)


def offer_to_megatron() -> None:
    """Gives Megatron `add_weight_gradient` in place of apex's kernel, if that is missing.

    Only with such a kernel does Megatron add a weight's gradient to its buffer in the product that computes it.
    """
    from megatron.core.tensor_parallel import layers

    if not layers._grad_accum_fusion_available:
        layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(wgrad_gemm_accum_fp32=add_weight_gradient)
        layers._grad_accum_fusion_available = True
