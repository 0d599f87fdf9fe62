"""The gated delta rule over packed runs (Yang, Kautz and Hatamizadeh 2025).

Each head's state S is [key size, value size]. For each token, with its key and query scaled to length 1:
S *= exp(decay); S += key x strength * (value - key S); output = query S / sqrt(key size).
"""

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from megarl.runtime import device

CHUNK = 64
TUNING_LENGTHS = [1024] * 4  # the kernels keep one choice for all lengths


class Runs(NamedTuple):
    lengths: list[int]
    starts: Tensor
    starts_on_host: Tensor

    @classmethod
    def of(cls, lengths: list[int]) -> "Runs":
        starts = torch.tensor([0, *accumulate(lengths)])
        return cls(lengths, device.upload(starts), starts)


class Steps(NamedTuple):
    """The delta rule's inputs, each [tokens, heads, ...]. Several value heads may share a key head."""

    query: Tensor
    key: Tensor
    value: Tensor
    decay: Tensor
    strength: Tensor

    def part(self, tokens: slice) -> "Steps":
        return Steps(*(x[tokens] for x in self))


def scan(steps: Steps, runs: Runs, states: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Returns the outputs, and the last states of the runs that begin without a state."""
    form = kernel if has_kernel(steps.key.device, steps.key.dtype) else in_chunks
    return form(steps, runs, states)


def has_kernel(where: torch.device, dtype: torch.dtype) -> bool:
    return where.type != "cpu" and dtype != torch.float32


def autotune(key_shape: tuple[int, int], value_shape: tuple[int, int], dtype: torch.dtype, backward: bool) -> None:
    """Make each kind of call that a pass makes, so that Triton compiles and times the kernels' configurations now.

    The shapes are (heads, size).
    """
    runs = Runs.of(TUNING_LENGTHS)
    tokens = sum(TUNING_LENGTHS)

    def filled(value: float, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.full((tokens, *shape), value, dtype=dtype, device=device.current(), requires_grad=backward)

    vectors = (filled(1.0, shape, dtype) for shape in (key_shape, key_shape, value_shape))
    rates = (filled(value, value_shape[:1], torch.float32) for value in (-0.1, 0.5))
    steps = Steps(*vectors, *rates)
    with torch.set_grad_enabled(backward):
        prompts, states = kernel(steps, runs, None)
        responses, _ = kernel(steps, runs, states)
        if backward:
            (prompts + responses).sum().backward()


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
    padded = [pad_sequence(list(x.split(runs.lengths)), batch_first=True).transpose(1, 2) for x in packed]
    state = key.new_zeros(len(runs.lengths), *key.shape[1:], value.shape[-1]) if states is None else states
    for q, k, v, decays, strengths in zip(*(x.split(CHUNK, 2) for x in padded), strict=True):
        so_far = decays.cumsum(2)
        between = (so_far - so_far.mT).tril().exp().tril()  # what is left at each token of each earlier one
        missing = strengths * (v - so_far.exp() * k @ state)
        earlier = (strengths * k @ k.mT * between).tril(-1)
        corrections = torch.linalg.solve_triangular(earlier, missing, upper=False, unitriangular=True)
        outputs.append(so_far.exp() * q @ state + (q @ k.mT * between) @ corrections)
        in_all = so_far[:, :, -1:]
        state = in_all.exp() * state + (k * (in_all - so_far).exp()).mT @ corrections
    by_run = torch.cat(outputs, 2).transpose(1, 2)
    return torch.cat([run[:length] for run, length in zip(by_run, runs.lengths, strict=True)]).to(value.dtype), state


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
