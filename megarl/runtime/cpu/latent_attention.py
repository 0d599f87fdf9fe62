"""Latent attention over vLLM's paged cache, in torch.

Every token takes vLLM's decoding path, which is the one that uses the tensors it derives from its weights.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from vllm.v1.attention.backend import AttentionImplBase

from megarl.runtime.cpu import attention


@dataclass
class Step(attention.Step):
    num_decode_tokens: int
    num_decodes: int
    num_prefills: int = 0
    decode: bool = True


class Builder(attention.Builder):
    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Step:
        step = super().build(common_prefix_len, common_attn_metadata)
        return Step(step.request_batches, step.num_actual_tokens, step.num_actual_tokens, common_attn_metadata.num_reqs)


class Impl(AttentionImplBase):
    def __init__(self, scale: float, kv_lora_rank: int, **kwargs: Any) -> None:
        self.scale = scale
        self.latent = kv_lora_rank

    def do_kv_cache_update(
        self,
        latent: torch.Tensor,
        shared_key: torch.Tensor,
        cache: torch.Tensor,
        slots: torch.Tensor,
        _dtype: str,
        scale: torch.Tensor,
        *_: Any,
    ) -> None:
        block = cache.shape[1]  # cache: [blocks, block tokens, latent and shared key]
        entries = attention.stored(torch.cat([latent, shared_key[:, 0]], -1), cache, scale)
        cache[slots // block, slots % block] = entries[: len(slots)]

    def forward_mqa(self, parts: tuple[torch.Tensor, ...], cache: torch.Tensor, step: Step, layer: Any) -> Any:
        query = torch.cat(parts, -1)
        output = query.new_empty(*query.shape[:2], self.latent)
        for request_batch in step.request_batches:
            queries = query[request_batch.tokens].transpose(1, 2)
            keys = attention.restored(cache[request_batch.blocks], query.dtype, layer._k_scale).flatten(1, 2)[:, None]
            values = keys[..., : self.latent]
            mask = request_batch.mask(None)
            out = F.scaled_dot_product_attention(queries, keys, values, mask, scale=self.scale, enable_gqa=True)
            output[request_batch.tokens] = out.transpose(1, 2)
        return output, None


class Backend(attention.Backend):
    @classmethod
    def is_mla(cls) -> bool:
        return True

    @staticmethod
    def get_impl_cls() -> Any:
        return Impl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder
