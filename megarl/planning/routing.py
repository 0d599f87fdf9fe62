"""Fake tensors have no values to route by, so a trace tells the dispatch how many rows each rank gets."""

import math

import torch

from megarl.planning.activations import IMBALANCE


def assume_imbalance() -> None:
    """Patches the dispatcher so that this rank gets IMBALANCE times its even share of tokens, in every layer.

    The patch lasts for the rest of the process.
    """
    from megarl.models import token_dispatcher

    def read_traffic(counts: torch.Tensor, rows: int, tp_rank: int, ep_rank: int) -> token_dispatcher.Traffic:
        tp, ep, _ = counts.shape
        from_a_rank = math.ceil(rows * min(IMBALANCE, ep) / ep)
        return token_dispatcher.Traffic(
            [(rows + n) // ep for n in range(ep)], [from_a_rank] * ep, [from_a_rank * ep] * tp
        )

    token_dispatcher.read_traffic = read_traffic
