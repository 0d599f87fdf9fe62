"""A block of attention with a norm on its values, in Megatron. Megatron's own always projects both keys and values."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.tensor_parallel.mappings import all_gather_last_dim_from_tensor_parallel_region
from megatron.core.transformer import ModuleSpec

from megarl.families.value_norm_attention import ValueNormAttention
from megarl.models.packed_attention import PackedAttention, Segments
from megarl.models.parts import Linears, ModelConfig, Norm, ResidualAdd, column, mixer_spec, row

SYMBOL = "*"
SLOT = "attention_layer"


def options(block: ValueNormAttention) -> dict[str, Any]:
    return {"num_attention_heads": block.heads, "kv_channels": block.head_size}


def spec(block: ValueNormAttention, linears: Linears) -> ModuleSpec:
    return mixer_spec(Mixer, block)


def finish(layer: Any, block: ValueNormAttention) -> None:
    layer.self_attn_bda = ResidualAdd(layer.config, block)


class Mixer(torch.nn.Module):
    """A rank's first projection gives its queries, and then an even share of the keys and of the values."""

    def __init__(self, config: ModelConfig, block: ValueNormAttention, **_: Any) -> None:
        super().__init__()
        self.block = block
        self.ranks = config.tensor_model_parallel_size
        self.eps = config.layernorm_epsilon
        self.linear_qkv = column(config, block.hidden, block.projected_heads * block.head_size)
        self.q_layernorm = Norm(config, block.head_size, self.eps)
        if block.kv_projections:
            self.k_layernorm = Norm(config, block.head_size, self.eps)
        self.core_attention = PackedAttention()
        self.core_attention.block = block
        self.linear_proj = row(config, block.heads * block.head_size, block.hidden)

    def forward(self, hidden: torch.Tensor, packed_seq_params: Segments, **_: Any) -> Any:
        """Returns the block's output for `hidden`, which is [this rank's tokens, 1, width]."""
        block = self.block
        carried = packed_seq_params.carried
        projected = self.linear_qkv(hidden)[0].squeeze(1)
        queries = block.heads * block.head_size // self.ranks
        query, others = projected.split([queries, projected.shape[1] - queries], 1)
        query = self.q_layernorm(query.unflatten(1, (-1, block.head_size)))
        if block.kv_projections:
            heads = self._whole_heads(others)
            key = self.k_layernorm(heads[0])
            value = F.rms_norm(heads[-1], [block.head_size], eps=self.eps)
        else:
            query, pairs = carried.read(query, block.kv_name)
            key, value = pairs.reshape(len(query), 2, -1, block.head_size).unbind(1)
        if block.is_read:
            query = carried.write(query, {block.kv_name: torch.stack([key, value], 1).view(len(hidden), 1, -1)})
        mixed = self.core_attention(query, key, value, None, packed_seq_params)
        return self.linear_proj(mixed.reshape(len(mixed), 1, -1))

    def _whole_heads(self, rows: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Returns [tokens, heads, head size] for each KV projection. Ranks that share a head each have a part."""
        block = self.block
        projections = len(block.kv_projections)
        if (sharing := self.ranks // block.kv_heads) > 1:
            parts = all_gather_last_dim_from_tensor_parallel_region(rows)
            head = parallel_state.get_tensor_model_parallel_rank() // sharing
            rows = parts.view(len(rows), block.kv_heads, sharing, projections, -1)[:, head].transpose(1, 2)
        return rows.reshape(len(rows), projections, -1, block.head_size).unbind(1)
