"""Torch versions of the kernels that vLLM's Mamba2 layer calls, one token at a time. The signatures are vLLM's."""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.model_executor.layers.mamba import checkpoint, mamba_mixer2
from vllm.model_executor.layers.mamba.ops import ssd_combined
from vllm.model_executor.layers.mamba.ops.cpu.causal_conv1d import causal_conv1d_update_torch


def _advance(states: Tensor, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor) -> Tensor:
    """Takes `states`, [..., heads, head size, state size], one token on, in place. Returns that token's outputs.

    `dt`, `A` and `D` have one number for each head.
    """
    B, C = (shared.float().repeat_interleave(len(A) // B.shape[-2], -2) for shared in (B, C))
    states.mul_((dt * A).exp()[..., None, None]).addcmul_((x * dt[..., None])[..., None], B[..., None, :])
    return (states @ C[..., None])[..., 0] + x * D.float()[:, None]


def prefill(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    _chunk_size: int,
    out: Tensor,
    D: Tensor,
    dt_bias: Tensor,
    initial_states: Tensor | None,
    return_intermediate_states: bool,
    seq_idx: Tensor,
    cu_chunk_seqlens: Tensor,
    last_chunk_indices: Tensor,
    state_dtype: torch.dtype,
    **_: Any,
) -> Tensor:
    """Writes the outputs. Returns the states after each request, or with `return_intermediate_states` each chunk."""
    dt = F.softplus(dt.float() + dt_bias)
    states = torch.zeros(len(last_chunk_indices), *x.shape[1:], B.shape[-1])
    if initial_states is not None:
        states.copy_(initial_states)
    after_chunks = []
    for request, (start, stop) in zip(seq_idx.tolist(), pairwise(cu_chunk_seqlens.tolist()), strict=True):
        for token in range(start, stop):
            out[token] = _advance(states[request], x[token], dt[token], A, B[token], C[token], D)
        after_chunks.append(states[request].clone())
    return (torch.stack(after_chunks) if return_intermediate_states else states).to(state_dtype)


def decode(
    cache: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    dt_bias: Tensor,
    state_batch_indices: Tensor,
    out: Tensor,
    **_: Any,
) -> None:
    """Writes each request's output for one token, and updates its cached state. vLLM repeats each head's numbers."""
    slots = state_batch_indices.flatten().long()
    states = cache[slots].float()
    out.copy_(_advance(states, x, F.softplus(dt[..., 0].float() + dt_bias[:, 0]), A[:, 0, 0], B, C, D[:, 0]))
    cache[slots] = states.to(cache.dtype)


def convolve_one_token(
    x: Tensor, cache: Tensor, weight: Tensor, bias: Tensor | None, activation: str, conv_state_indices: Tensor, **_: Any
) -> Tensor:
    slots = conv_state_indices.flatten().long()
    recent = cache[slots]
    output = causal_conv1d_update_torch(x[..., None], recent, weight, bias, activation)
    cache[slots] = recent
    return output[..., 0]


def store_checkpoints(
    exporter: Any,
    places: Any,
    raw_qkv: Tensor,
    conv_state: Tensor,
    cu_seqlens: Tensor,
    recurrent_checkpoint: Tensor,
    recurrent_state: Tensor,
    recurrent_rows: Tensor,
) -> None:
    """Stores the states that prompts had at the end of a cache block, for the prefix cache."""
    for request, (offset, slot) in enumerate(zip(places.offsets, places.state_indices.tolist(), strict=True)):
        if offset and slot != checkpoint.NULL_BLOCK_ID:
            end = int(cu_seqlens[request]) + offset
            conv_state[slot] = raw_qkv[end - exporter.state_len : end].T
            recurrent_state[slot] = recurrent_checkpoint[recurrent_rows[request]]


def install() -> None:
    ssd_combined._mamba_chunk_scan_combined_fwd = prefill
    mamba_mixer2.selective_state_update = decode
    mamba_mixer2.causal_conv1d_update = convolve_one_token
    mamba_mixer2.MambaMixer2._warmup_ssd_kernels = lambda *_: None
    checkpoint.MambaPrefillCheckpointExporter.export = store_checkpoints
