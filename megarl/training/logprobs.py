"""Log-probs and entropy from a vocabulary that is sharded over TP ranks, a chunk of it at a time.

Chunks of tokens would each read the whole weight and add to its whole gradient, and the vocabulary is the longer side.
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

from megarl.runtime.products import add_product

CHUNK_ENTRIES = 2048 + 64  # rows a power of two apart would compete for the same cache lines
KEPT_LOGITS = 1 << 26  # for backward, which computes the others again


def sharded_logprobs(
    hidden: torch.Tensor, weight: torch.Tensor, targets: torch.Tensor, vocab: int, temperature: float, group: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    """hidden [tokens, width] is whole on each rank; weight [padded vocabulary / tp, width] is this rank's.

    The gradient of `hidden` covers this rank's vocabulary only, and the caller sums it over ranks.
    The gradient of `weight` is added straight into its `main_grad`, the float32 buffer that DDP gave it.
    """
    first = group.rank() * len(weight)
    real = min(len(weight), vocab - first)  # padding stays out of the softmax
    chunks = [slice(start, min(start + CHUNK_ENTRIES, real)) for start in range(0, real, CHUNK_ENTRIES)]
    return _ShardedLogprobs.apply(hidden, weight, targets - first, chunks, temperature, group)


def _logits(hidden: torch.Tensor, weight: torch.Tensor, temperature: float) -> torch.Tensor:
    logits = F.linear(hidden, weight).float()
    return logits if temperature == 1 else logits.div_(temperature)


def _locate(targets: torch.Tensor, chunk: slice) -> tuple[torch.Tensor, torch.Tensor]:
    """[tokens, 1] each target's column in a chunk, and [tokens] whether it is there at all."""
    nearest = targets.clamp(chunk.start, chunk.stop - 1)
    return (nearest - chunk.start)[:, None], nearest == targets


class _ShardedLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        targets: torch.Tensor,
        chunks: list[slice],
        temperature: float,
        group: Any,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        peak, mass, weighted, picked = hidden.new_zeros(4, len(chunks), len(hidden), dtype=torch.float32)
        ctx.kept = []  # logits less their chunk's peak
        for number, chunk in enumerate(chunks):
            logits, (column, is_here) = _logits(hidden, weight[chunk], temperature), _locate(targets, chunk)
            peak[number], picked[number] = logits.amax(1), logits.gather(1, column)[:, 0] * is_here
            exp = logits.sub_(peak[number, :, None]).exp()
            mass[number] = exp.sum(1)
            weighted[number] = exp.mul_(logits).sum(1)
            if ctx.needs_input_grad[0] and len(hidden) * chunk.stop <= KEPT_LOGITS:
                ctx.kept.append(logits)
            del logits, exp

        top = peak.amax(0)
        dist.all_reduce(top, dist.ReduceOp.MAX, group=group)
        shift = peak - top
        sums = torch.stack([mass * shift.exp(), (weighted + mass * shift) * shift.exp(), picked]).sum(1)
        dist.all_reduce(sums, group=group)
        normalizer, entropy = top + sums[0].log(), sums[0].log() - sums[1] / sums[0]
        ctx.save_for_backward(hidden, weight, targets, peak, normalizer, entropy)
        ctx.chunks, ctx.temperature = chunks, temperature
        ctx.set_materialize_grads(False)
        return sums[2] - normalizer, entropy

    @staticmethod
    def backward(ctx: Any, d_logprob: torch.Tensor, d_entropy: torch.Tensor | None) -> Any:
        hidden, weight, targets, peak, normalizer, entropy = ctx.saved_tensors
        d_hidden, temperature = torch.zeros_like(hidden, dtype=torch.float32), ctx.temperature
        for number, chunk in enumerate(ctx.chunks):
            if ctx.kept:
                logprobs = ctx.kept.pop(0).sub_((normalizer - peak[number])[:, None])
            else:
                logprobs = _logits(hidden, weight[chunk], temperature).sub_(normalizer[:, None])
            factor, (column, is_here) = d_logprob[:, None], _locate(targets, chunk)
            if d_entropy is not None:
                factor = (logprobs + entropy[:, None]).mul_(d_entropy[:, None]).add_(factor)
            d_logits = logprobs.exp_().mul_(factor / -temperature)
            d_logits = d_logits.scatter_add_(1, column, (d_logprob * is_here / temperature)[:, None]).to(weight.dtype)
            add_product(d_hidden, d_logits, weight[chunk])
            if ctx.needs_input_grad[1]:
                add_product(weight.main_grad[chunk], d_logits.T, hidden)
            del logprobs, d_logits, factor
        # DDP wants a gradient for every weight. This one takes no memory, and adding it changes nothing.
        zero = torch._efficientzerotensor(weight.shape, dtype=weight.dtype, device=weight.device)
        return d_hidden.to(hidden.dtype), zero if ctx.needs_input_grad[1] else None, None, None, None, None
