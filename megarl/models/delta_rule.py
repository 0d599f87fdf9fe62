"""The gated delta rule over packed runs (Yang, Kautz and Hatamizadeh 2025).

Each head's state S is [key size, value size]. For each token, with its key and query scaled to length 1:
S *= exp(decay); S += key x strength * (value - key S); output = query S / sqrt(key size).
"""

from typing import NamedTuple

import torch
from torch import Tensor

from megarl.models import recurrence
from megarl.models.recurrence import Runs


class Steps(NamedTuple):
    """The delta rule's inputs, each [tokens, heads, ...]. Several value heads may share a key head."""

    query: Tensor
    key: Tensor
    value: Tensor
    decay: Tensor
    strength: Tensor


def scan(steps: Steps, runs: Runs, states: Tensor | None) -> tuple[Tensor, Tensor]:
    """Returns the outputs, and the last states of the runs that begin without a state."""
    form = kernel if recurrence.has_kernel(steps.key.device, steps.key.dtype) else in_chunks
    return form(steps, runs, states)


def autotune(key_shape: tuple[int, int], value_shape: tuple[int, int], dtype: torch.dtype, backward: bool) -> None:
    """Tune the kernels for these shapes, which are (heads, size)."""
    vectors = (recurrence.tuning_input(1.0, shape, dtype) for shape in (key_shape, key_shape, value_shape))
    rates = (recurrence.tuning_input(value, value_shape[:1], torch.float32) for value in (-0.1, 0.5))
    recurrence.tune(kernel, Steps(*vectors, *rates), backward)


def kernel(steps: Steps, runs: Runs, states: Tensor | None) -> tuple[Tensor, Tensor]:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    output, last = chunk_gated_delta_rule(
        *(x[None] for x in steps._replace(strength=steps.strength.to(steps.value.dtype))),
        initial_state=states,
        output_final_state=states is None,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=runs.starts,
        cu_seqlens_cpu=runs.starts_on_host,
    )
    return output[0], last


def in_chunks(steps: Steps, runs: Runs, states: Tensor | None) -> tuple[Tensor, Tensor]:
    """Computes `scan` in torch. Runs are padded with tokens that neither decay nor correct the state."""
    query, key, value, decay, strength = steps
    sharing = value.shape[1] // key.shape[1]
    outputs = []
    query, key = (_unit(x.float()).repeat_interleave(sharing, 1) for x in (query, key))
    packed = query * query.shape[-1] ** -0.5, key, value.float(), decay[..., None], strength[..., None]
    state = key.new_zeros(len(runs.lengths), *key.shape[1:], value.shape[-1]) if states is None else states
    for q, k, v, decays, strengths in runs.chunks(*packed):
        so_far = decays.cumsum(2)
        between = (so_far - so_far.mT).tril().exp().tril()  # what is left at each token of each earlier one
        missing = strengths * (v - so_far.exp() * k @ state)
        earlier = (strengths * k @ k.mT * between).tril(-1)
        corrections = torch.linalg.solve_triangular(earlier, missing, upper=False, unitriangular=True)
        outputs.append(so_far.exp() * q @ state + (q @ k.mT * between) @ corrections)
        in_all = so_far[:, :, -1:]
        state = in_all.exp() * state + (k * (in_all - so_far).exp()).mT @ corrections
    return runs.packed(outputs).to(value.dtype), state


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
