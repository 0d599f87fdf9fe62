"""Plain Transformers with the rounding that docs/fp8.md describes, written from the E4M3 format's definition.

Nothing here imports megarl or vLLM, or uses torch's own FP8 type.
"""

from contextlib import ExitStack
from functools import partial
from unittest import mock

import torch
import torch.nn.functional as F
from transformers.models.gpt_oss import modeling_gpt_oss

from tests.support import oracle

CUT_INPUTS = ("o_proj", "out_proj", "down_proj")
ROUNDED = ("q_proj", "k_proj", "v_proj", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa")
ROUNDED += ("gate_proj", "up_proj", *CUT_INPUTS)


def e4m3(values):
    """The nearest number with 3 bits after its leading one, ties to even. The steps end at 2^-9, the range at 448."""
    values = values.clamp(-448, 448)
    exponent = (torch.frexp(values).exponent - 1).clamp(min=-6)
    step = 2.0 ** (exponent - 3)
    return (values / step).round() * step


def by_row(values, least_scale):
    scales = (values.abs().amax(-1, keepdim=True) / 448).clamp(min=least_scale)
    return e4m3(values / scales) * scales


def project(inputs, weight, bias=None, parts=1):
    """A weight has a scale for each whole row. A token has one for each of the `parts` that ranks hold of it."""
    rounded = torch.cat([by_row(part, 1 / (448 * 512)) for part in inputs.chunk(parts, -1)], -1)
    return F.linear(rounded, by_row(weight, 1e-30), bias)


def _experts(module, parts, hidden, chosen, shares):
    total = torch.zeros_like(hidden)
    for token, place in torch.ones_like(chosen).nonzero().tolist():
        expert = chosen[token, place]
        if module.has_bias:  # gpt-oss's, which are transposed too
            first = project(hidden[token], module.gate_up_proj[expert].T, module.gate_up_proj_bias[expert])
            second = project(
                module._apply_gate(first), module.down_proj[expert].T, module.down_proj_bias[expert], parts
            )
            total[token] += shares[token, place] * second
            continue
        if module.has_gate:
            gate, up = project(hidden[token], module.gate_up_proj[expert]).chunk(2)
            activated = module.act_fn(gate) * up
        else:
            activated = module.act_fn(project(hidden[token], module.up_proj[expert]))
        total[token] += shares[token, place] * project(activated, module.down_proj[expert], parts=parts)
    return total


def load(folder, rollout_dtype="auto", rollout_tp=1, rollout_dp=1, **_):
    model = oracle.load(folder)
    for name, module in model.get_decoder().named_modules() if rollout_dtype == "fp8" else ():
        kind = name.rpartition(".")[2]
        if kind in ROUNDED:
            parts = rollout_tp if kind in CUT_INPUTS else 1
            module.forward = partial(project, weight=module.weight, bias=module.bias, parts=parts)
        elif kind == "experts":
            module.forward = partial(_experts, module, 1 if rollout_dp > 1 else rollout_tp)
    return model


@torch.no_grad()
def logprobs(model, sample, kv_cache_dtype="auto", **_):
    """Of a sample's response. An FP8 cache has the scale 1."""
    attend = F.scaled_dot_product_attention
    rope_size = getattr(model.config, "qk_rope_head_dim", 0)

    def attend_rounded(query, key, value, *arguments, **options):
        if not rope_size:
            return attend(e4m3(query), e4m3(key), e4m3(value), *arguments, **options)
        key = torch.cat([key[..., :-rope_size], e4m3(key[..., -rope_size:])], -1)  # the rest is made from the latent
        return attend(query, key, value, *arguments, **options)

    def attend_with_sinks(
        module, query, key, value, *arguments, real=modeling_gpt_oss.eager_attention_forward, **options
    ):
        return real(module, e4m3(query), e4m3(key), e4m3(value), *arguments, **options)

    with ExitStack() as stack:
        if kv_cache_dtype == "fp8":
            stack.enter_context(mock.patch.object(F, "scaled_dot_product_attention", attend_rounded))
            stack.enter_context(mock.patch.object(modeling_gpt_oss, "eager_attention_forward", attend_with_sinks))
            for name, module in model.named_modules():
                if name.endswith("kv_a_layernorm"):
                    stack.enter_context(module.register_forward_hook(lambda _, __, latent: e4m3(latent)))
        everything = oracle.logits(model, sample).log_softmax(-1)
    return everything[range(len(everything)), sample["response_ids"]]
