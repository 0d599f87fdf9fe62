"""Mamba2's scan over packed runs (Dao and Gu 2024), written as linear attention with a decay for each head.

Each head's state S is [key size, value size]. For each token: S *= exp(decay); S += key x value; output = query S.
In the paper's letters the query is C, the key is B, the value is x times the step, and the decay is A times the step.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from megarl.models import recurrence
from megarl.models.recurrence import Runs


class Steps(NamedTuple):
    """The scan's inputs, each [tokens, heads, ...]. The heads of a group share one query and one key."""

    query: Tensor
    key: Tensor
    value: Tensor
    decay: Tensor


def scan(steps: Steps, runs: Runs, states: Tensor | None) -> tuple[Tensor, Tensor]:
    """Returns the outputs, and the last states of the runs that begin without a state."""
    tokens, heads, _ = steps.value.shape
    sharing = heads // steps.key.shape[1]
    query, key = (x[:, :, None].expand(-1, -1, sharing, -1).reshape(tokens, heads, -1) for x in steps[:2])
    form = kernel if recurrence.has_kernel(key.device, key.dtype) else in_chunks
    return form(steps._replace(query=query, key=key), runs, states)


def autotune(heads: int, key_size: int, value_size: int, dtype: torch.dtype, backward: bool) -> None:
    """Tune the kernels for these sizes."""
    key, value = (recurrence.tuning_input(1.0, (heads, size), dtype) for size in (key_size, value_size))
    recurrence.tune(kernel, Steps(key, key, value, recurrence.tuning_input(-0.1, (heads,), torch.float32)), backward)


def kernel(steps: Steps, runs: Runs, states: Tensor | None) -> tuple[Tensor, Tensor]:
    """Computes `scan` with Triton, from a query and a key for every head."""
    from fla.ops.simple_gla import chunk_simple_gla

    output, last = chunk_simple_gla(
        *(x[None] for x in steps),
        scale=1.0,
        initial_state=states,
        output_final_state=states is None,
        cu_seqlens=runs.starts,
        cu_seqlens_cpu=runs.starts_on_host,
    )
    return output[0], last


def in_chunks(steps: Steps, runs: Runs, states: Tensor | None) -> tuple[Tensor, Tensor]:
    """Computes the same as `kernel` in torch. Runs are padded with tokens that neither decay nor add to the state."""
    query, key, value, decay = (x.float() for x in steps)
    outputs = []
    state = key.new_zeros(len(runs.lengths), *key.shape[1:], value.shape[-1]) if states is None else states
    for q, k, v, decays in runs.chunks(query, key, value, decay[..., None]):
        so_far = decays.cumsum(2)
        between = (so_far - so_far.mT).tril().exp().tril()  # what is left at each token of each earlier one
        outputs.append(so_far.exp() * q @ state + (q @ k.mT * between) @ v)
        in_all = so_far[:, :, -1:]
        state = in_all.exp() * state + (k * (in_all - so_far).exp()).mT @ v
    return runs.packed(outputs).to(steps.value.dtype), state
