"""Attention with sinks: each head has one more logit in its softmax, which belongs to no value.

A sink only enlarges the softmax's denominator. So flash attention's output is scaled down, and its log-sum-exp takes
the sink in. The backward kernel computes each probability as exp(score - log-sum-exp) and uses the output as it is
given, so with those two corrected it returns exact gradients. Autograd would not: torch drops the log-sum-exp's.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import _varlen_attn, _varlen_attn_backward

from megarl.runtime.fusing import Fused

_ALIGNMENT = 8  # of a head's size, for torch's memory-efficient kernel


class FlashArguments(NamedTuple):
    lengths: tuple[Tensor, Tensor, int, int]  # where the segments' queries and keys start, and the most of each
    scale: float | None
    window: tuple[int, int]

    @property
    def is_causal(self) -> bool:
        """The kernel's flag, as `varlen_attn` sets it. A window's own right edge makes that causal."""
        return self.window == (-1, 0)


class FlashWithSinks(torch.autograd.Function):
    """`sinks` is [heads], a log-sum-exp is [heads, tokens], and the other tensors are [tokens, heads, head size]."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor, given: FlashArguments) -> Tensor:
        output, log_sum, rng_state = _varlen_attn(
            query, key, value, *given.lengths, given.is_causal, given.scale, list(given.window), True
        )
        output, log_sum = with_sinks(output, log_sum, sinks)
        ctx.save_for_backward(query, key, value, output, log_sum, rng_state, sinks)
        ctx.given = given
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> Any:
        *inputs, output, log_sum, rng_state, sinks = ctx.saved_tensors
        given = ctx.given
        d_output = d_output.contiguous()
        d_inputs = _varlen_attn_backward(
            d_output,
            *inputs,
            output,
            log_sum,
            *given.lengths,
            given.is_causal,
            rng_state,
            given.scale,
            list(given.window),
        )
        return *d_inputs, sinks_gradient(d_output, output, log_sum, sinks) if ctx.needs_input_grad[3] else None, None


@Fused
def with_sinks(output: Tensor, log_sum: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    """Returns attention's output and its log-sum-exp, from those without sinks."""
    logits = sinks.float()[:, None]
    kept = torch.sigmoid(log_sum - logits).T[..., None]
    return torch.mul(output, kept).to(output.dtype), torch.logaddexp(log_sum, logits)


@Fused
def sinks_gradient(d_output: Tensor, output: Tensor, log_sum: Tensor, sinks: Tensor) -> Tensor:
    probabilities = torch.exp(sinks.float()[:, None] - log_sum)
    return -(probabilities * (d_output.float() * output).sum(-1).T).sum(1).to(sinks.dtype)


def append_sink(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor, scale: float) -> tuple[Tensor, ...]:
    """Returns the inputs of dense attention with one more key, whose score is the sink and whose value is zero.

    Heads grow by a column, in which a query has its sink and only that key is not zero. So all layers share one mask.
    `key` and `value` are [..., KV heads, keys, head size], and `query` has a row for each head that shares the keys.
    """
    *leading, kv_heads, rows, size = query.shape
    column = sinks.view(kv_heads, -1).repeat(1, rows * kv_heads // len(sinks))[..., None].expand(*leading, -1, -1, -1)
    query = torch.cat([query, F.pad(column.to(query.dtype), (0, _ALIGNMENT - 1))], -1)
    key, value = (F.pad(x, (0, _ALIGNMENT, 0, 1)) for x in (key, value))
    key[..., -1, size] = 1 / scale
    return query, key, value
