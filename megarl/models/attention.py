"""An attention block in Megatron."""

from typing import Any

from megatron.core.transformer import ModuleSpec, TransformerLayer, TransformerLayerSubmodules
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType

from megarl.families.attention import Attention
from megarl.models.packed_attention import PackedAttention
from megarl.models.parts import Linears, Norm, ResidualAdd

SYMBOL = "*"
SLOT = "attention_layer"


def options(block: Attention) -> dict[str, Any]:
    return {
        "num_attention_heads": block.heads,
        "num_query_groups": block.kv_heads,
        "kv_channels": block.head_size,
        "qk_layernorm": block.qk_norm,
        "add_qkv_bias": block.qkv_bias,
        "attention_output_gate": block.gated,
    }


def spec(block: Attention, linears: Linears) -> ModuleSpec:
    qk_norm = Norm if block.qk_norm else None
    parts = SelfAttentionSubmodules(
        linear_qkv=linears.column,
        core_attention=PackedAttention,
        linear_proj=linears.row,
        q_layernorm=qk_norm,
        k_layernorm=qk_norm,
    )
    attention = ModuleSpec(SelfAttention, params={"attn_mask_type": AttnMaskType.causal}, submodules=parts)
    return ModuleSpec(
        TransformerLayer, submodules=TransformerLayerSubmodules(input_layernorm=linears.norm, self_attention=attention)
    )


def finish(layer: Any, block: Attention) -> None:
    layer.self_attn_bda = ResidualAdd(layer.config, block)
    layer.self_attention.core_attention.block = block
