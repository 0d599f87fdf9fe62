"""Log-probs and entropy from a vocabulary that is sharded over TP ranks, a chunk of tokens at a time.

Only the last chunk's logits are kept for backward, which computes the others again.
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

CHUNK_LOGITS = 1 << 24


def sharded_logprobs(
    hidden: torch.Tensor, weight: torch.Tensor, targets: torch.Tensor, vocab: int, temperature: float, group: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    """hidden [tokens, width] is whole on each rank; weight [padded vocabulary / tp, width] is this rank's.

    The gradient of `hidden` covers this rank's vocabulary only, and the caller sums it over ranks.
    The gradient of `weight` is added straight into its `main_grad`, the float32 buffer that DDP gave it.
    """
    return _ShardedLogprobs.apply(hidden, weight, targets, vocab, temperature, group)


def add_weight_gradient(inputs: torch.Tensor, d_outputs: torch.Tensor, main_grad: torch.Tensor) -> None:
    if inputs.dtype == main_grad.dtype:
        main_grad.addmm_(d_outputs.T, inputs)
    else:
        main_grad += d_outputs.T @ inputs


def _chunks(tokens: int, width: int) -> list[slice]:
    step = max(1, CHUNK_LOGITS // width)
    return [slice(max(0, stop - step), stop) for stop in range(tokens, 0, -step)][::-1]  # the last one is full


def _logits(hidden: torch.Tensor, weight: torch.Tensor, temperature: float) -> torch.Tensor:
    logits = F.linear(hidden, weight).float()
    return logits if temperature == 1 else logits.div_(temperature)


class _ShardedLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: torch.Tensor, weight: torch.Tensor, targets: torch.Tensor, vocab: int, t: float, group: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        first = group.rank() * len(weight)
        real = min(len(weight), vocab - first)  # padding stays out of the softmax
        is_mine = (targets >= first) & (targets < first + real)
        column = (targets - first).clamp(0, real - 1)[:, None]
        peak, mass, weighted, picked = hidden.new_zeros(4, len(hidden), dtype=torch.float32)
        for rows in _chunks(len(hidden), real):
            ctx.kept = logits = None  # freed before the next is made
            ctx.kept = logits = _logits(hidden[rows], weight[:real], t)
            peak[rows] = logits.amax(1)
            picked[rows] = logits.gather(1, column[rows])[:, 0] * is_mine[rows]
            logits.sub_(peak[rows, None])
            for part in _chunks(len(logits), 8 * real):  # so that no second tensor of this size is made
                exp = logits[part].exp()
                mass[rows][part] = exp.sum(1)
                weighted[rows][part] = exp.mul_(logits[part]).sum(1)

        top = peak.clone()
        dist.all_reduce(top, dist.ReduceOp.MAX, group=group)
        shift = peak - top
        sums = torch.stack([mass * shift.exp(), (weighted + mass * shift) * shift.exp(), picked])
        dist.all_reduce(sums, group=group)
        normalizer, entropy = top + sums[0].log(), sums[0].log() - sums[1] / sums[0]
        ctx.save_for_backward(hidden, weight, column, is_mine, peak, normalizer, entropy)
        ctx.real, ctx.temperature = real, t
        ctx.set_materialize_grads(False)
        return sums[2] - normalizer, entropy

    @staticmethod
    def backward(ctx: Any, d_logprob: torch.Tensor, d_entropy: torch.Tensor | None) -> Any:
        hidden, weight, column, is_mine, peak, normalizer, entropy = ctx.saved_tensors
        real, t = ctx.real, ctx.temperature
        d_hidden = torch.empty_like(hidden)
        for rows in reversed(_chunks(len(hidden), real)):
            if ctx.kept is None:
                logprobs = _logits(hidden[rows], weight[:real], t).sub_(normalizer[rows, None])
            else:
                logprobs, ctx.kept = ctx.kept.sub_((normalizer - peak)[rows, None]), None
            factor = d_logprob[rows, None]
            if d_entropy is not None:
                factor = (logprobs + entropy[rows, None]).mul_(d_entropy[rows, None]).add_(factor)
            d_logits = logprobs.exp_().mul_(factor / -t)
            d_logits.scatter_add_(1, column[rows], (d_logprob[rows] * is_mine[rows] / t)[:, None])
            d_logits = d_logits.to(weight.dtype)
            d_hidden[rows] = d_logits @ weight[:real]
            if ctx.needs_input_grad[1]:
                add_weight_gradient(hidden[rows], d_logits, weight.main_grad[:real])
            del logprobs, d_logits, factor
        # DDP wants a gradient for every weight. This one takes no memory, and adding it changes nothing.
        zero = torch._efficientzerotensor(weight.shape, dtype=weight.dtype, device=weight.device)
        return d_hidden, zero if ctx.needs_input_grad[1] else None, None, None, None, None
