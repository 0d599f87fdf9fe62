"""Gated DeltaNet over vLLM's cached states, in torch, one token at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name


def core(mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor, layer_name: LayerNameType) -> None:
    """Replaces vLLM's `cpu_gdn_attention_core`: writes a step's outputs and updates the cached states."""
    context = get_forward_context()
    if context.attn_metadata is None:
        return
    layer = context.no_compile_layers[_resolve_layer_name(layer_name)]
    step = context.attn_metadata[layer.prefix]
    recent, states = layer.kv_cache[:2]
    recent = recent if is_conv_state_dim_first() else recent.mT  # [slots, channels, taps - 1]
    starts = step.non_spec_query_start_loc.long()
    counts = starts.diff()
    slots = step.non_spec_state_indices_tensor.long()
    if step.has_initial_state is not None:
        new = slots[~step.has_initial_state]
        recent[new] = 0
        states[new] = 0
    decay = (-layer.A_log.exp() * F.softplus(a.float() + layer.dt_bias)).exp()
    strength = b.float().sigmoid()
    heads = core_attn_out.shape[1]
    sharing = layer.num_v_heads // layer.num_k_heads
    keys = heads // sharing * layer.head_k_dim
    for count in counts[counts > 0].unique().tolist():
        requests = (counts == count).nonzero()[:, 0]
        tokens = starts[requests, None] + torch.arange(count)
        slot = slots[requests]
        inputs = torch.cat([recent[slot].to(mixed_qkv.dtype), mixed_qkv[tokens].mT], -1)
        recent[slot] = inputs[..., count:].to(recent.dtype)
        mixed = F.silu(F.conv1d(inputs, layer.conv1d.weight, groups=inputs.shape[1])).mT.float()
        query, key, value = mixed.tensor_split([keys, 2 * keys], -1)
        query, key = (_unit(x.unflatten(2, (-1, layer.head_k_dim))).repeat_interleave(sharing, 2) for x in (query, key))
        value = value.unflatten(2, (heads, -1))
        state = states[slot].float()  # [requests, heads, value size, key size]
        for at, rows in enumerate(tokens.T):
            state *= decay[rows, :, None, None]
            missing = value[:, at, :, :, None] - state @ key[:, at, :, :, None]
            state += strength[rows, :, None, None] * missing * key[:, at, :, None]
            output = (state @ query[:, at, :, :, None])[..., 0] * layer.head_k_dim**-0.5
            core_attn_out[rows] = output.to(core_attn_out.dtype)
        states[slot] = state.to(states.dtype)


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
