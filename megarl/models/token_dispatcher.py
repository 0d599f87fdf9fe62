"""Take tokens to their experts' ranks, sorted by expert, and bring the results back.

Megatron's own dispatcher adds a token's results with `scatter_add_` (`unpermute` in transformer/moe/moe_utils.py),
which is atomic on CUDA, so its rounding changes from pass to pass. It also cuts the rows into a tensor for each expert.
Here every move is a gather, forward and backward, and the number of launches does not depend on the number of experts.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import tensor_parallel
from torch import Tensor

# From rows sorted by expert, each row's routing weight, and the row at which each expert ends, to the experts' outputs.
Compute = Callable[[Tensor, Tensor, Tensor], Tensor]


class Order(NamedTuple):
    """A sorting of rows, of which each may be wanted by several experts."""

    sources: Tensor  # [sorted rows]: the row that each is a copy of
    places: Tensor  # [rows, copies]: where each row's copies went
    ends: Tensor  # [experts], int32: the sorted row after each expert's last

    @classmethod
    def by(cls, experts: Tensor, count: int, padded: bool = False) -> "Order":
        """Sorts the rows by expert. `experts` is [rows, copies], with values below `count`.

        If `padded`, every expert also gets a copy of the last row, with the weight 0. grouped_mm has left the gradient
        of an expert with no rows uninitialised on some cards (pytorch#172439).
        """
        numbers = torch.arange(count, device=experts.device)
        keys, order = (torch.cat([experts.flatten(), numbers]) if padded else experts.flatten()).sort(stable=True)
        sources = (order // experts.shape[1]).clamp(max=len(experts) - 1)
        places = order.argsort()[: experts.numel()].view(experts.shape)
        return cls(sources, places, torch.searchsorted(keys, numbers, right=True, out_int32=True))

    def spread(self, rows: Tensor) -> Tensor:
        return _Gather.apply(rows, self.sources[:, None], self.places)

    def add_up(self, sorted_rows: Tensor) -> Tensor:
        return _Gather.apply(sorted_rows, self.places, self.sources[:, None])

    def sort(self, values: Tensor) -> Tensor:
        """Returns `values`, which is [rows, copies], as a column in the sorted order."""
        return values.new_zeros(len(self.sources)).index_copy(0, self.places.flatten(), values.flatten())[:, None]


class _Gather(torch.autograd.Function):
    """Output row i is the sum of the rows `wanted[i]`, in that order. `wanted_by` is the same map, transposed."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, wanted: Tensor, wanted_by: Tensor) -> Tensor:
        ctx.save_for_backward(wanted_by)
        return _sum_of_rows(rows, wanted)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> Any:
        return _sum_of_rows(d_output, *ctx.saved_tensors), None, None


def _sum_of_rows(rows: Tensor, wanted: Tensor) -> Tensor:
    if wanted.shape[1] == 1:
        return rows.index_select(0, wanted[:, 0])
    return F.embedding_bag(wanted, rows.detach().contiguous(), mode="sum")  # one thread adds each element, in float32


class Traffic(NamedTuple):
    """Numbers of rows, on the host."""

    sent: list[int]  # to each expert-parallel rank
    received: list[int]  # from each
    gathered: list[int]  # from each tensor-parallel rank


def read_traffic(counts: Tensor, rows: int, tp_rank: int, ep_rank: int) -> Traffic:
    """Reads the all-to-all's sizes to the host, which is a layer's one wait for the device.

    `counts` is [tp, sender, receiver], of which this rank sends `rows` in all.
    """
    table = counts.tolist()
    arriving = [[sender[ep_rank] for sender in senders] for senders in table]
    return Traffic(table[tp_rank][ep_rank], arriving[tp_rank], [sum(senders) for senders in arriving])


def through_experts(
    tokens: Tensor, experts: Tensor, weights: Tensor, count: int, compute: Compute, tp_group: Any, ep_group: Any
) -> Tensor:
    """Returns the sum of each token's experts' outputs.

    `tokens` is this rank's [tokens, width]. `experts`, out of `count`, and `weights` are [tokens, experts a token].
    """

    def gather(rows: Tensor, sizes: list[int] | None = None) -> Tensor:
        return tensor_parallel.gather_from_sequence_parallel_region(rows, group=tp_group, output_split_sizes=sizes)

    def scatter(rows: Tensor, sizes: list[int] | None = None) -> Tensor:
        return tensor_parallel.reduce_scatter_to_sequence_parallel_region(rows, group=tp_group, input_split_sizes=sizes)

    def here(rows: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        order = Order.by(experts, count // ep_group.size(), padded=len(rows) > 0)
        return order.add_up(compute(order.spread(rows), order.sort(weights), order.ends))

    if ep_group.size() == 1:  # no size depends on the routing, so nothing waits
        return scatter(here(gather(tokens), _from_each(experts, tp_group).flatten(0, 1), gather(weights)))

    order = Order.by(experts, count)
    ep_rank = ep_group.rank()
    counts = order.ends.diff(prepend=order.ends.new_zeros(1)).view(ep_group.size(), -1)
    counts = _from_each(_from_each(counts, ep_group), tp_group)  # [tp, sender, receiver, the receiver's expert]
    sent, received, gathered = read_traffic(counts.sum(3), experts.numel(), tp_group.rank(), ep_rank)
    rows, row_weights = (
        gather(tensor_parallel.all_to_all(ep_group, leaving, received, sent), gathered)
        for leaving in (order.spread(tokens), order.sort(weights))
    )
    runs = torch.repeat_interleave(counts[:, :, ep_rank].flatten().long(), output_size=len(rows))
    outputs = scatter(here(rows, runs[:, None] % counts.shape[3], row_weights), gathered)
    return order.add_up(tensor_parallel.all_to_all(ep_group, outputs, sent, received))


def _from_each(values: Tensor, group: Any) -> Tensor:
    """All-gathers `values` into [ranks, ...], with no gradient."""
    if group.size() == 1:
        return values[None]
    gathered = values.new_empty(group.size() * len(values), *values.shape[1:])
    dist.all_gather_single(gathered, values.contiguous(), group=group)
    return gathered.view(group.size(), *values.shape)
