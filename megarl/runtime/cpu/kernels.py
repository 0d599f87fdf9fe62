"""Torch versions of the compiled operations that vLLM's CPU runner calls. The signatures are vLLM's.

`state` maps each request in the batch to its row in the runner's tables; `starts` holds the
offset of each request's first scheduled token.
"""

import hashlib
import struct
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _unpack(starts: Tensor, requests: int) -> tuple[Tensor, Tensor]:
    """Returns each scheduled token's request, and its offset within it."""
    starts = starts[: requests + 1].long()
    owner = torch.repeat_interleave(starts.diff())
    return owner, torch.arange(len(owner)) - starts[owner]


def gather_block_table_cpu(table: Tensor, out: Tensor, state: Tensor, *_: Any) -> None:
    out[: len(state)] = table[state.long()]


def compute_slot_mapping_cpu(
    table: Tensor, slots: Tensor, state: Tensor, starts: Tensor, positions: Tensor, block: int, enabled: bool, pad: int
) -> None:
    owner, _ = _unpack(starts, len(state))
    at = positions[: len(owner)]
    slots[: len(owner)] = table[state.long()[owner], at // block] * block + at % block
    slots[len(owner) :] = pad


def prepare_prefill_inputs_cpu(
    ids: Tensor, _next: Tensor, state: Tensor, starts: Tensor, tokens: Tensor, prefill_len: Tensor, computed: Tensor
) -> None:
    owner, offset = _unpack(starts, len(state))
    row = state.long()[owner]
    prefilling = computed[row] < prefill_len[row]
    ids[: len(owner)][prefilling] = tokens[row[prefilling], (computed[row] + offset)[prefilling]].to(ids.dtype)


def prepare_pos_seq_lens_cpu(state: Tensor, starts: Tensor, computed: Tensor, positions: Tensor, lens: Tensor) -> None:
    owner, offset = _unpack(starts, len(state))
    done = computed[state.long()]
    lens.zero_()
    lens[: len(state)] = done + starts[: len(state) + 1].diff()
    positions[: len(owner)] = done[owner] + offset


def combine_sampled_and_draft_tokens_cpu(
    ids: Tensor, state: Tensor, last: Tensor, starts: Tensor, lens: Tensor, prefill_len: Tensor, *_: Any
) -> Tensor:
    row = state.long()
    final = starts[1 : len(state) + 1].long() - 1
    decoding = lens[: len(state)] > prefill_len[row]
    ids[final[decoding]] = last.view(-1)[row[decoding]].to(ids.dtype)
    return final


def post_update_cpu(
    state: Tensor,
    computed: Tensor,
    last: Tensor,
    _bins: Tensor | None,
    sampled: Tensor,
    sampled_counts: Tensor,
    rejected: Tensor,
    starts: Tensor,
    tokens: Tensor,
    totals: Tensor,
) -> None:
    row = state.long()
    has_token = sampled_counts > 0
    token = sampled[has_token, 0]
    grown = row[has_token]
    last.view(-1)[grown] = token.to(last.dtype)
    tokens[grown, totals[grown].long()] = token.to(tokens.dtype)
    totals[grown] += 1
    computed[row] += (starts[: len(row) + 1].diff() - rejected).to(computed.dtype)


def gumbel_sample_cpu(
    logits: Tensor, state: Tensor, temperatures: Tensor, seeds: Tensor, positions: Tensor, scale: bool, *_: Any
) -> Tensor:
    """Samples by inverse CDF. The noise depends on the request's seed and position alone, never on the batch."""
    temperature = temperatures[state.long()]
    logits = logits.float()
    if not temperature.any():
        return logits.argmax(-1)
    if scale:
        logits = logits / torch.where(temperature > 0, temperature, 1)[:, None]
    keys = (struct.pack("qq", *key) for key in zip(seeds[state.long()].tolist(), positions.tolist(), strict=True))
    uniforms = [(int.from_bytes(hashlib.blake2b(key, digest_size=6).digest()) + 1) / 2**48 for key in keys]
    cdf = logits.softmax(-1).cumsum(-1, dtype=torch.float64)
    picked = torch.searchsorted(cdf, torch.tensor(uniforms, dtype=torch.float64)[:, None] * cdf[:, -1:])[:, 0]
    picked.clamp_(max=cdf.shape[1] - 1)  # poisoned weights give NaN, which sorts last
    return picked if temperature.all() else torch.where(temperature > 0, picked, logits.argmax(-1))


def _swiglu(inputs: Tensor) -> Tensor:
    gate, up = inputs.chunk(2, -1)
    return F.silu(gate) * up


def _geglu(inputs: Tensor) -> Tensor:
    gate, up = inputs.chunk(2, -1)
    return F.gelu(gate, approximate="tanh") * up


def _clamped_swiglu(inputs: Tensor) -> Tensor:
    gate = inputs[:, 0::2].clamp(max=7.0)
    return gate * torch.sigmoid(1.702 * gate) * (inputs[:, 1::2].clamp(-7.0, 7.0) + 1)


def _squared_relu(inputs: Tensor) -> Tensor:
    return F.relu(inputs).square()


# By the values of vLLM's MoEActivation.
ACTIVATIONS = {"silu": _swiglu, "gelu_tanh": _geglu, "swigluoai": _clamped_swiglu, "relu2_no_mul": _squared_relu}


def apply_experts(experts: Any, w1: Tensor, w2: Tensor, **arguments: Any) -> None:
    sum_experts(
        experts, lambda expert, x: F.linear(x, w1[expert]), lambda expert, x: F.linear(x, w2[expert]), **arguments
    )


def sum_experts(
    experts: Any,
    first: Callable[[int, Tensor], Tensor],
    second: Callable[[int, Tensor], Tensor],
    output: Tensor,
    hidden_states: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    activation: Any,
    expert_map: Tensor | None,
    **_: Any,
) -> None:
    """Adds up what this rank's experts give each token. `expert_map` has their places here, and -1 for the others."""
    ids = topk_ids if expert_map is None else expert_map[topk_ids]
    total = torch.zeros_like(hidden_states)
    for expert in ids[ids >= 0].unique().tolist():
        token, choice = (ids == expert).nonzero(as_tuple=True)
        first_bias, second_bias = (0 if bias is None else bias[expert] for bias in (experts.w1_bias, experts.w2_bias))
        activated = ACTIVATIONS[activation.value](first(expert, hidden_states[token]) + first_bias)
        result = (second(expert, activated) + second_bias) * topk_weights[token, choice, None]
        total.index_add_(0, token, result.to(total.dtype))
    output.copy_(total)


def prepare_mrope_positions_cpu(
    positions: Tensor,
    stored: Tensor,
    shifts: Tensor,
    state: Tensor,
    starts: Tensor,
    prefill_len: Tensor,
    computed: Tensor,
) -> None:
    owner, offset = _unpack(starts, len(state))
    row = state.long()[owner]
    at = computed[row] + offset
    of_prompt = stored.view(-1, len(positions), stored.shape[1])[row, :, at.clamp(max=stored.shape[1] - 1)].T
    positions[:, : len(owner)] = torch.where(at < prefill_len[row], of_prompt, at + shifts[row])
