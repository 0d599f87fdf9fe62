"""A block of latent attention in Megatron. Megatron's own rotates by `cu_seqlens`, which cannot share a prompt."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from megatron.core.transformer import ModuleSpec

from megarl.families.attention import LatentAttention
from megarl.models.packed_attention import PackedAttention, Segments
from megarl.models.parts import Linears, ModelConfig, Norm, ResidualAdd, WholeLinear, column, mixer_spec, row

SYMBOL = "*"
SLOT = "attention_layer"


def options(block: LatentAttention) -> dict[str, Any]:
    return {"num_attention_heads": block.heads, "kv_channels": block.head_size}


def spec(block: LatentAttention, linears: Linears) -> ModuleSpec:
    return mixer_spec(Mixer, block)


def finish(layer: Any, block: LatentAttention) -> None:
    layer.self_attn_bda = ResidualAdd(layer.config, block)


class Mixer(torch.nn.Module):
    """Multi-head latent attention. Each rank projects its own tokens down, so only narrow vectors are gathered."""

    def __init__(self, config: ModelConfig, block: LatentAttention, **_: Any) -> None:
        super().__init__()
        self.block = block
        self.attend = PackedAttention()
        self.attend.block = block
        self.narrow = [block.query_rank or 0, block.latent, block.rope.size]
        self.fold = WholeLinear(config, block.hidden, sum(self.narrow))
        self.query_norm = Norm(config, block.query_rank, block.latent_eps) if block.query_rank else None
        self.latent_norm = Norm(config, block.latent, block.latent_eps)
        self.queries = column(config, block.query_rank or block.hidden, block.heads * block.head_size)
        self.unfold = column(config, block.latent, block.heads * (block.plain_size + block.value_size))
        self.output = row(config, block.heads * block.value_size, block.hidden)

    def forward(self, hidden: torch.Tensor, packed_seq_params: Segments, **_: Any) -> Any:
        """Returns the block's output for `hidden`, which is [this rank's tokens, 1, width]."""
        block = self.block
        narrow_query, latent, shared_key = self.fold(hidden)[0].split(self.narrow, -1)
        query = self.queries(self.query_norm(narrow_query) if self.query_norm else hidden)[0]
        plain_query, rotated_query = query.view(len(query), -1, block.head_size).split_with_sizes(
            [block.plain_size, block.rope.size], -1
        )
        unfolded = self.unfold(self.latent_norm(latent))[0].view(len(query), -1, block.plain_size + block.value_size)
        plain_key, value = unfolded.split_with_sizes([block.plain_size, block.value_size], -1)
        shared_key = gather_from_sequence_parallel_region(_in_halves(shared_key))
        query = torch.cat([_in_halves(rotated_query), plain_query], -1)
        key = torch.cat([shared_key.expand(-1, plain_key.shape[1], -1), plain_key], -1)
        size = max(block.head_size, block.value_size)
        query, key, value = (
            F.pad(x, (0, size - x.shape[-1])) if x.shape[-1] < size else x for x in (query, key, value)
        )
        mixed = self.attend(query, key, value, None, packed_seq_params)[..., : block.value_size]
        return self.output(mixed.reshape(len(mixed), 1, -1))


def _in_halves(x: torch.Tensor) -> torch.Tensor:
    """Reorders interleaved rope pairs into two halves.

    These models rotate neighbours together. Queries and keys are reordered alike, which leaves their product unchanged.
    """
    return x.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2)
