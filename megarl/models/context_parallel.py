"""Context parallelism. A rank holds one run of a micro-batch's tokens, but in attention all tokens of some heads.

So rope, windows and shared prompts need no special handling, and any even cut of the tokens is balanced.
"""

import math
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.tensor_parallel import all_to_all

from megarl.runtime import device


def group() -> Any:
    return parallel_state.get_context_parallel_group()


def own_run(tokens: int) -> slice:
    share = tokens // group().size()
    return slice(group().rank() * share, (group().rank() + 1) * share)


def to_heads(x: torch.Tensor) -> torch.Tensor:
    """Exchanges [tokens / cp, heads, ...] for [tokens, heads / cp, ...].

    KV heads that do not divide are repeated first.
    """
    ranks = group().size()
    if ranks == 1:
        return x
    if (repeats := ranks // math.gcd(ranks, x.shape[1])) > 1:
        x = x[:, :, None].expand(-1, -1, repeats, *x.shape[2:]).flatten(1, 2)
    return all_to_all(group(), x.unflatten(1, (ranks, -1)).transpose(0, 1).flatten(0, 1).contiguous())


def to_tokens(x: torch.Tensor) -> torch.Tensor:
    """Exchanges [tokens, heads / cp, ...] for [tokens / cp, heads, ...]."""
    ranks = group().size()
    if ranks == 1:
        return x
    return all_to_all(group(), x).unflatten(0, (ranks, -1)).transpose(0, 1).flatten(1, 2)


def joined(outputs: tuple[torch.Tensor, ...], places: torch.Tensor, count: int) -> list[torch.Tensor]:
    """Returns each output for all `count` tokens, from what every rank has for its own `places`.

    A token that no rank has gets 0.
    """
    if group().size() == 1 and len(places) == count:
        return list(outputs)
    places = device.upload(places)
    return [_Joined.apply(values, places, count) for values in outputs]


class _Joined(torch.autograd.Function):
    """Joins the ranks' outputs, with no communication in backward.

    Every rank goes on to compute the same whole loss, so each already has the gradient of its own part.
    """

    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, places: torch.Tensor, count: int) -> torch.Tensor:
        ctx.places = places
        whole = values.new_zeros(count, *values.shape[1:]).index_copy_(0, places, values)
        ctx.set_materialize_grads(False)
        if group().size() > 1:  # NCCL would open a communicator even for one rank
            dist.all_reduce(whole, group=group())
        return whole

    @staticmethod
    def backward(ctx: Any, d_whole: torch.Tensor | None) -> Any:
        return None if d_whole is None else d_whole.index_select(0, ctx.places), None, None
