"""An attention block in Megatron."""

from functools import partial
from typing import Any

from megatron.core.transformer import ModuleSpec, TransformerLayer, TransformerLayerSubmodules
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType

from megarl.families.attention import Attention
from megarl.models.all_heads_norm import AllHeadsNorm
from megarl.models.packed_attention import PackedAttention
from megarl.models.parts import Linears, Norm, ResidualAdd, new_parameter

SYMBOL = "*"
SLOT = "attention_layer"


def options(block: Attention) -> dict[str, Any]:
    return {
        "num_attention_heads": block.heads,
        "num_query_groups": block.kv_heads,
        "kv_channels": block.head_size,
        "qk_layernorm": block.qk_norm or bool(block.all_heads_norm),
        "add_qkv_bias": block.qkv_bias,
        "attention_output_gate": block.gated,
    }


def spec(block: Attention, linears: Linears) -> ModuleSpec:
    linears = linears if block.input_norm else linears.without_norm()
    parts = SelfAttentionSubmodules(
        linear_qkv=linears.column,
        core_attention=PackedAttention,
        linear_proj=linears.row,
        q_layernorm=_qk_norm(block, block.heads),
        k_layernorm=_qk_norm(block, block.kv_heads),
    )
    attention = ModuleSpec(SelfAttention, params={"attn_mask_type": AttnMaskType.causal}, submodules=parts)
    return ModuleSpec(
        TransformerLayer, submodules=TransformerLayerSubmodules(input_layernorm=linears.norm, self_attention=attention)
    )


def _qk_norm(block: Attention, heads: int) -> Any:
    if block.all_heads_norm:
        return partial(AllHeadsNorm, heads)
    return Norm if block.qk_norm else None


def finish(layer: Any, block: Attention) -> None:
    layer.self_attn_bda = ResidualAdd(layer.config, block, has_bias=block.output_bias)
    core = layer.self_attention.core_attention
    core.block = block
    if block.sinks:
        core.sinks = new_parameter(layer.config.params_dtype, block.heads // layer.config.tensor_model_parallel_size)
