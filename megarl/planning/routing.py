"""Fake tensors have no values to route by, so a trace tells Megatron's dispatcher how many tokens each expert gets."""

import math
from typing import Any

import numpy as np
import torch

from megarl.planning.estimate import IMBALANCE


def assume_imbalance() -> None:
    """For good. With expert parallelism, this rank gets IMBALANCE times its even share, in every layer."""
    from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher

    def preprocess(self: Any, routing_map: torch.Tensor) -> np.ndarray:
        self.num_out_tokens = sent = len(routing_map) * self.config.moe_router_topk
        local, ep = self.num_local_experts, self.ep_size
        from_a_rank = math.ceil(sent * min(IMBALANCE, ep) / ep)
        counts = np.tile(_spread(from_a_rank, local), (self.tp_size * ep, 1))  # [sender, expert here]
        self.input_splits, self.output_splits = _spread(sent, ep), np.full(ep, from_a_rank)
        self.output_splits_tp = np.full(self.tp_size, ep * from_a_rank)
        self.num_global_tokens_per_local_expert = counts
        self.sort_input_by_local_experts = np.arange(counts.size).reshape(counts.shape).T.ravel()
        self.restore_output_by_local_experts = np.arange(counts.size).reshape(counts.T.shape).T.ravel()
        return counts.sum(0)

    MoEAlltoAllTokenDispatcher.preprocess = preprocess
    MoEAlltoAllTokenDispatcher._maybe_dtoh_and_synchronize = lambda self, point, counts=None: counts


def _spread(total: int, parts: int) -> np.ndarray:
    return (total + np.arange(parts)) // parts
