"""Log-probs and entropy from a vocabulary that is sharded over TP ranks, a chunk of it at a time.

Chunks of tokens would each read the whole weight and add to its whole gradient, and the vocabulary is the longer side.
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from megarl.runtime import cpu
from megarl.runtime.fp32_matmul import add_product, zero_gradient
from megarl.runtime.fusing import Fused

CHUNK_LOGITS = 1 << 27  # on a GPU: 256 MiB in bfloat16
KEPT_LOGITS = 1 << 26  # for backward, which computes the others again


def chunk_entries(tokens: int, on_gpu: bool) -> int:
    return max(1, CHUNK_LOGITS // max(1, tokens) // 128) * 128 if on_gpu else cpu.CHUNK_ENTRIES


def sharded_logprobs(
    hidden: Tensor, weight: Tensor, targets: Tensor, vocab: int, temperature: float, group: Any, cap: float = 0.0
) -> tuple[torch.Tensor, torch.Tensor]:
    """hidden [tokens, width] is whole on each rank; weight [padded vocabulary / tp, width] is this rank's.

    The gradient of `hidden` covers this rank's vocabulary only, and the caller sums it over ranks.
    The gradient of `weight` is added straight into its `main_grad`, the float32 buffer that DDP gave it.
    With a `cap`, each logit becomes cap * tanh(logit / cap) before the temperature divides it.
    """
    first = group.rank() * len(weight)
    real = min(len(weight), vocab - first)  # padding stays out of the softmax
    size = chunk_entries(len(hidden), hidden.device.type != "cpu")
    chunks = [slice(start, min(start + size, real)) for start in range(0, real, size)]
    return _ShardedLogprobs.apply(hidden, weight, targets - first, chunks, temperature, group, cap)


def _scaled(logits: Tensor, temperature: float, cap: float) -> Tensor:
    if cap:
        return logits.float().div_(cap).tanh_().mul_(cap / temperature)
    return logits.float() if temperature == 1 else logits.float().div_(temperature)


def _locate(targets: Tensor, entries: int) -> tuple[Tensor, Tensor]:
    """[tokens, 1] each target's column in a chunk, and [tokens] whether it is there at all."""
    nearest = targets.clamp(0, entries - 1)
    return nearest[:, None], nearest == targets


@Fused
def _summarize(
    logits: Tensor, targets: Tensor, temperature: float, keep: bool, cap: float = 0.0
) -> tuple[Tensor, Tensor | None]:
    """A chunk's peak, mass, weighted mass and target's logit for each token. To `keep`, the logits less that peak."""
    logits, (column, is_here) = _scaled(logits, temperature, cap), _locate(targets, logits.shape[1])
    peak, picked = logits.amax(1), logits.gather(1, column)[:, 0] * is_here
    exp = logits.sub_(peak[:, None]).exp()
    return torch.stack([peak, exp.sum(1), exp.mul_(logits).sum(1), picked]), logits if keep else None


@Fused
def _gradient(
    logits: Tensor,
    divisor: float,
    normalizer: Tensor,
    targets: Tensor,
    d_logprob: Tensor,
    entropy: tuple[Tensor, Tensor] | None,
    temperature: float,
    dtype: torch.dtype,
    cap: float = 0.0,
) -> Tensor:
    """Of a chunk's logits. Their log-probs are logits / divisor - normalizer. `entropy` comes with its gradient."""
    scaled = _scaled(logits, divisor, cap)
    slope = (scaled * (divisor / cap)).square_().neg_().add_(1) if cap else None
    logprobs = scaled.sub_(normalizer[:, None])
    factor, (column, is_here) = d_logprob[:, None], _locate(targets, logits.shape[1])
    if entropy is not None:
        factor = (logprobs + entropy[0][:, None]).mul_(entropy[1][:, None]).add_(factor)
    d_logits, direct = logprobs.exp_().mul_(factor / -temperature), (d_logprob * is_here / temperature)[:, None]
    if torch.compiler.is_compiling():  # a scatter would be a kernel of its own, after a float32 copy of the chunk
        d_logits = d_logits + direct * (column == torch.arange(logits.shape[1], device=column.device))
    else:
        d_logits.scatter_add_(1, column, direct)
    return (d_logits if slope is None else d_logits.mul_(slope)).to(dtype)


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
        cap: float,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        summaries = hidden.new_zeros(4, len(chunks), len(hidden), dtype=torch.float32)
        ctx.kept = []
        for number, chunk in enumerate(chunks):
            # What is kept has lost its peak, which a cap's slope depends on.
            keep = ctx.needs_input_grad[0] and len(hidden) * chunk.stop <= KEPT_LOGITS and not cap
            summaries[:, number], kept = _summarize(
                F.linear(hidden, weight[chunk]), targets - chunk.start, temperature, keep, cap
            )
            if keep:
                ctx.kept.append(kept)

        peak, mass, weighted, picked = summaries
        top = peak.amax(0)
        if group.size() > 1:  # NCCL would open a communicator even for one rank
            dist.all_reduce(top, dist.ReduceOp.MAX, group=group)
        shift = peak - top
        sums = torch.stack([mass * shift.exp(), (weighted + mass * shift) * shift.exp(), picked]).sum(1)
        if group.size() > 1:
            dist.all_reduce(sums, group=group)
        normalizer, entropy = top + sums[0].log(), sums[0].log() - sums[1] / sums[0]
        ctx.save_for_backward(hidden, weight, targets, peak, normalizer, entropy)
        ctx.chunks, ctx.temperature = chunks, temperature
        ctx.cap = cap
        ctx.set_materialize_grads(False)
        return sums[2] - normalizer, entropy

    @staticmethod
    def backward(ctx: Any, d_logprob: torch.Tensor, d_entropy: torch.Tensor | None) -> Any:
        hidden, weight, targets, peak, normalizer, entropy = ctx.saved_tensors
        d_hidden, temperature = torch.zeros_like(hidden, dtype=torch.float32), ctx.temperature
        for number, chunk in enumerate(ctx.chunks):
            if ctx.kept:
                logits = ctx.kept.pop(0), 1.0, normalizer - peak[number]
            else:
                logits = F.linear(hidden, weight[chunk]), temperature, normalizer
            with_entropy = None if d_entropy is None else (entropy, d_entropy)
            d_logits = _gradient(
                *logits, targets - chunk.start, d_logprob, with_entropy, temperature, weight.dtype, ctx.cap
            )
            add_product(d_hidden, d_logits, weight[chunk])
            if ctx.needs_input_grad[1]:
                add_product(weight.main_grad[chunk], d_logits.T, hidden)
            del logits, d_logits
        d_weight = zero_gradient(weight) if ctx.needs_input_grad[1] else None
        return d_hidden.to(hidden.dtype), d_weight, None, None, None, None, None
