"""Attention over vLLM's paged cache, in torch."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionMetadataBuilder
from vllm.v1.kv_cache_interface import KVCacheLayout

FP8 = torch.float8_e4m3fn


@dataclass
class RequestBatch:
    """Requests with equally many new tokens, which attend in one call."""

    tokens: torch.Tensor  # [requests, new] rows of the step's queries
    blocks: torch.Tensor  # [requests, blocks]
    distance: torch.Tensor  # [requests, 1, new, keys] from each query back to each key
    masks: dict[int | None, torch.Tensor] = field(default_factory=dict)

    def mask(self, window: int | None) -> torch.Tensor:
        if window not in self.masks:
            self.masks[window] = (self.distance >= 0) & (self.distance < (window or 1 << 30))
        return self.masks[window]


@dataclass
class Step:
    request_batches: list[RequestBatch]
    num_actual_tokens: int


class Builder(AttentionMetadataBuilder):
    def __init__(self, spec: Any, layer_names: list[str], config: Any, device: torch.device) -> None:
        super().__init__(spec, layer_names, config, device)
        self.block_tokens = spec.block_size

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Step:
        batch = common_attn_metadata
        starts = batch.query_start_loc[: batch.num_reqs + 1].long()
        counts = starts.diff()
        request_batches = []
        for count in counts.unique().tolist():
            requests = (counts == count).nonzero()[:, 0]
            lengths = batch.seq_lens[requests].long()
            offsets = torch.arange(count)
            blocks = -(-int(lengths.max()) // self.block_tokens)
            positions = (lengths - count)[:, None] + offsets
            distance = positions[:, None, :, None] - torch.arange(blocks * self.block_tokens)
            for row, request in enumerate(requests.tolist()) if batch.mm_req_doc_ranges else ():
                for first, last in batch.mm_req_doc_ranges.get(request, ()):  # an image's tokens see its later ones
                    inside = (first <= positions[row]) & (positions[row] <= last)
                    distance[row, 0, inside, : last + 1] = distance[row, 0, inside, : last + 1].clamp(min=0)
            # Entries past a request's end may name a recurrent state's page, whose bits can be NaN even when masked.
            own = torch.arange(blocks).minimum((lengths[:, None] - 1) // self.block_tokens)
            table = batch.block_table_tensor[requests[:, None], own].long()
            request_batches.append(RequestBatch(starts[requests, None] + offsets, table, distance))
        return Step(request_batches, int(starts[-1]))


def stored(values: torch.Tensor, cache: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """Returns the values as the cache keeps them. An FP8 cache is bytes to vLLM."""
    if cache.is_floating_point() and cache.dtype != FP8:
        return values
    largest = torch.finfo(FP8).max
    return (values.float() / scale).clamp_(-largest, largest).to(FP8).view(cache.dtype)


def restored(values: torch.Tensor, dtype: torch.dtype, scale: torch.Tensor) -> torch.Tensor:
    """Returns in `dtype` what was read from the cache, or queries that vLLM has rounded."""
    return values if values.dtype == dtype else values.view(FP8).to(dtype).mul_(scale)


class Impl(AttentionImpl):
    supports_quant_query_input = True  # with an FP8 cache vLLM then rounds the queries too, as for flash attention

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: Any = None,
        sliding_window: int | None = None,
        *args: Any,
        sinks: torch.Tensor | None = None,
        **kwargs: Any,
    ) -> None:
        self.num_heads = num_heads
        self.num_kv_heads = num_kv_heads
        self.head_size = head_size
        self.scale = scale
        self.window = sliding_window
        self.sinks = sinks

    def do_kv_cache_update(
        self, layer: Any, key: torch.Tensor, value: torch.Tensor, cache: torch.Tensor, slots: torch.Tensor
    ) -> None:
        block = cache.shape[2]  # cache: [blocks, kv heads, block tokens, key and value]
        entries = torch.cat([stored(key, cache, layer._k_scale), stored(value, cache, layer._v_scale)], -1)
        cache[slots // block, :, slots % block] = entries[: len(slots)]

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        cache: torch.Tensor,
        step: Step | None,
        output: torch.Tensor,
        **kwargs: Any,
    ) -> torch.Tensor:
        heads = self.num_kv_heads
        size = self.head_size
        query = restored(query, output.dtype, layer._q_scale)
        for request_batch in step.request_batches if step else ():
            requests, new = request_batch.tokens.shape
            pages = request_batch.blocks[:, None, :] * heads + torch.arange(heads)[:, None]
            gathered = cache.flatten(0, 1).index_select(0, pages.flatten())
            keys, values = gathered.view(requests, heads, -1, 2 * size).chunk(2, -1)
            keys = restored(keys, output.dtype, layer._k_scale)
            values = restored(values, output.dtype, layer._v_scale)
            queries = query[request_batch.tokens]
            mask = request_batch.mask(self.window)
            if self.sinks is not None:  # one more key, a zero with a zero value, whose bias is the sink
                keys, values = (F.pad(x, (0, 0, 0, 1)) for x in (keys, values))
                biases = torch.where(mask, 0.0, -torch.inf).to(output.dtype).expand(-1, self.num_heads, -1, -1)
                mask = torch.cat([biases, self.sinks[:, None, None].expand(requests, -1, new, 1)], -1)
                mask = mask.view(requests, heads, -1, mask.shape[-1]) if new == 1 else mask
            if new == 1:  # heads that share keys become rows of one product, so the keys are read once
                queries = queries.view(requests, heads, -1, size)
                out = F.scaled_dot_product_attention(queries, keys, values, mask, scale=self.scale)
            else:
                queries = queries.transpose(1, 2)
                out = F.scaled_dot_product_attention(queries, keys, values, mask, scale=self.scale, enable_gqa=True)
                out = out.transpose(1, 2)
            output[request_batch.tokens] = out.reshape(requests, new, *output.shape[1:])
        return output


class Backend(AttentionBackend):
    forward_includes_kv_cache_update = False
    supported_dtypes: ClassVar = [torch.float32, torch.bfloat16]
    supported_kv_cache_dtypes: ClassVar = ["auto", "fp8"]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[Any, ...]:
        return (KVCacheLayout.LBHNC,)
