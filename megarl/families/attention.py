"""The blocks that mix tokens: attention, latent attention and DeltaNet's linear attention."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from megarl.families.blocks import Block
from megarl.families.rope import Rope
from megarl.families.weight_spec import Cut, Weight
from megarl.families.wide_heads import FLASH_HEAD_SIZE


@dataclass(frozen=True, kw_only=True)
class Attention(Block):
    heads: int
    kv_heads: int
    head_size: int
    rope: Rope
    window: int | None = None
    scale: float | None = None  # on the scores; by default one over the root of the head size
    qkv_bias: bool = False
    output_bias: bool = False
    sinks: bool = False  # each head has one more logit in its softmax, which belongs to no value
    engine_repeats_kv_heads: bool = True  # or vLLM's class needs a KV head for each rank
    qk_norm: bool = False  # on each head
    # A norm on all heads' queries together, and one on their keys: whether vLLM cuts its weight or keeps it whole.
    all_heads_norm: Literal["", "cut", "whole"] = ""
    input_norm: str = "input_layernorm"  # or "" for none
    gated: bool = False  # q_proj also gives a gate on each head's output

    @property
    def lora_targets(self) -> tuple[str, ...]:
        return "q_proj", "k_proj", "v_proj", "o_proj"

    @property
    def engine_attributes(self) -> dict[str, dict[str, Any]]:
        """Turns off the fused all-reduce of a norm that is cut. Sleep would discard its table of addresses."""
        return {norm: {"workspace": None} for norm in ("q_norm", "k_norm") if self.all_heads_norm == "cut"}

    @property
    def projected_heads(self) -> int:
        return self.heads * (2 if self.gated else 1) + 2 * self.kv_heads

    def weights(self) -> Iterator[Weight]:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        parts = {
            "self_attn.q_proj": queries * (2 if self.gated else 1),
            "self_attn.k_proj": keys,
            "self_attn.v_proj": keys,
        }

        def qkv(kind: str, cols: int) -> Weight:
            weight = self._weight("self_attention.linear_qkv", parts, cols, "qkv", "self_attn.qkv_proj", kind)
            return replace(weight, kv_heads=self.kv_heads, gated=self.gated)

        if self.input_norm:
            yield self._weight("input_layernorm", {self.input_norm: self.hidden}, 0, "whole")
        yield qkv("weight", self.hidden).taking_fp8()
        if self.qkv_bias:
            yield qkv("bias", 0)
        if self.qk_norm or self.all_heads_norm:
            yield self._qk_norm("q", self.heads)
            yield self._qk_norm("k", self.kv_heads)
        yield self._weight(
            "self_attention.linear_proj", {"self_attn.o_proj": self.hidden}, queries, "cols"
        ).taking_fp8()
        if self.output_bias:
            yield self._weight("self_attn_bda", {"self_attn.o_proj": self.hidden}, 0, "whole", kind="bias")
        if self.sinks:
            yield self._weight("self_attention.core_attention", {"self_attn": self.heads}, 0, "rows", kind="sinks")
        yield from self._output_norm("self_attn_bda")

    def _qk_norm(self, letter: str, heads: int) -> Weight:
        size = self.head_size * (heads if self.all_heads_norm else 1)
        weight = self._weight(f"self_attention.{letter}_layernorm", {f"self_attn.{letter}_norm": size}, 0, "whole")
        return replace(weight, engine_heads=heads if self.all_heads_norm == "cut" else 0)

    @property
    def shape(self) -> str:
        return f"{self.heads} heads, {self.kv_heads} KV heads"

    def splits_over(self, tp: int, engine: bool) -> bool:
        """Beyond the number of KV heads, Megatron cuts the QKV rows evenly and vLLM repeats heads."""
        if self.heads % tp or (self.kv_heads % tp and tp % self.kv_heads):
            return False
        if engine and not self.engine_repeats_kv_heads:
            return self.kv_heads % tp == 0
        return engine or self.projected_heads * self.head_size % tp == 0

    def splits_tokens_over(self, tp: int, cp: int) -> bool:
        return self.heads % (tp * cp) == 0

    @property
    def multiplies(self) -> int:
        return self.hidden * (self.projected_heads + self.heads) * self.head_size

    @property
    def pair_multiplies(self) -> int:
        return 2 * self.heads * self.head_size

    @property
    def tiled_heads(self) -> int:
        return self.heads if self.head_size > FLASH_HEAD_SIZE else 0

    def activations(self, tp: int) -> float:
        return (7 if self.gated else 4) * self.heads * self.head_size / tp + 2 * self.cache(tp)

    def exchanged(self, tp: int, cp: int) -> float:
        return 2 * self.heads * self.head_size / tp + cp * self.cache(tp, cp)

    def cache(self, tp: int, cp: int = 1) -> int:
        return 2 * math.lcm(max(1, self.kv_heads // tp), cp) // cp * self.head_size


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Block):
    """Keys and values are projected up from one narrow vector a token. All heads share one rotated key."""

    gpu_engine_takes_float32 = False  # `supported_dtypes` of each backend in vllm/v1/attention/backends/mla/

    heads: int
    query_rank: int | None  # queries may pass through a narrow vector too
    latent: int
    plain_size: int  # the part of a query or key that is not rotated
    value_size: int
    rope: Rope
    scale: float
    latent_eps: float
    window: None = None

    @property
    def head_size(self) -> int:
        return self.rope.size + self.plain_size

    @property
    def lora_targets(self) -> tuple[str, ...]:
        queries = ("q_a_proj", "q_b_proj") if self.query_rank else ("q_proj",)
        return *queries, "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"

    @property
    def engine_attributes(self) -> dict[str, dict[str, Any]]:
        return {norm: {"variance_epsilon": self.latent_eps} for norm in ("q_a_layernorm", "kv_a_layernorm")}

    def weights(self) -> Iterator[Weight]:
        def own(name: str, stored: str, rows: int, cols: int, cut: Cut) -> Weight:
            return self._weight(f"self_attention.{name}", {f"self_attn.{stored}": rows}, cols, cut)

        queries = self.heads * self.head_size
        narrow = self.latent + self.rope.size
        yield self._weight("input_layernorm", {"input_layernorm": self.hidden}, 0, "whole")
        if self.query_rank:
            parts = {"self_attn.q_a_proj": self.query_rank, "self_attn.kv_a_proj_with_mqa": narrow}
            fold = self._weight("self_attention.fold", parts, self.hidden, "whole", "self_attn.fused_qkv_a_proj")
            yield fold.taking_fp8()
            yield own("query_norm", "q_a_layernorm", self.query_rank, 0, "whole")
            yield own("queries", "q_b_proj", queries, self.query_rank, "rows").taking_fp8()
        else:
            yield own("fold", "kv_a_proj_with_mqa", narrow, self.hidden, "whole").taking_fp8()
            yield own("queries", "q_proj", queries, self.hidden, "rows").taking_fp8()
        yield own("latent_norm", "kv_a_layernorm", self.latent, 0, "whole")
        # Not in FP8: to decode, vLLM multiplies by copies of it in the run's type.
        yield own("unfold", "kv_b_proj", self.heads * (self.plain_size + self.value_size), self.latent, "rows")
        yield own("output", "o_proj", self.hidden, self.heads * self.value_size, "cols").taking_fp8()

    @property
    def shape(self) -> str:
        return f"{self.heads} heads"

    def splits_over(self, tp: int, engine: bool) -> bool:
        return self.heads % tp == 0

    def splits_tokens_over(self, tp: int, cp: int) -> bool:
        return self.heads % (tp * cp) == 0

    @cached_property
    def multiplies(self) -> int:
        return sum(weight.cols * rows for weight in self.weights() for _, rows in weight.parts)

    @property
    def pair_multiplies(self) -> int:
        return 2 * self.heads * self.head_size

    def activations(self, tp: int) -> float:
        return (3 * self.heads * self.head_size + 3 * (self.latent + (self.query_rank or 0))) / tp + self.cache(tp)

    def exchanged(self, tp: int, cp: int) -> float:
        return 2 * self.cache(tp)

    def cache(self, tp: int, cp: int = 1) -> int:
        """Flash attention takes one size for keys and values, so the narrower is padded."""
        return 2 * self.heads // (tp * cp) * max(self.head_size, self.value_size)

    def engine_cache(self, tp: int) -> int:
        return self.latent + self.rope.size

    def engine_activations(self, tp: int) -> float:
        return 2 * self.cache(tp)


@dataclass(frozen=True, kw_only=True)
class DeltaNet(Block):
    """Gated DeltaNet: a short convolution, then a matrix for each head that every token decays and corrects."""

    gpu_engine_takes_float32 = False  # an assertion in vllm/third_party/flash_linear_attention/ops/chunk.py

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int  # of the convolution
    interleaved: bool = False  # its inputs are two projections, whose rows go key head by key head

    @property
    def lora_targets(self) -> tuple[str, ...]:
        if self.interleaved:
            return "in_proj_qkvz", "in_proj_ba", "out_proj"
        return "in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj"

    @property
    def keys(self) -> int:
        return self.key_heads * self.key_size

    @property
    def values(self) -> int:
        return self.value_heads * self.value_size

    @property
    def channels(self) -> int:
        return 2 * self.keys + self.values

    def weights(self) -> Iterator[Weight]:
        own = "self_attention."
        sections = (self.keys, self.keys, self.values)
        wide = {"linear_attn.in_proj_qkv": self.channels, "linear_attn.in_proj_z": self.values}
        rates = {"linear_attn.in_proj_b": self.value_heads, "linear_attn.in_proj_a": self.value_heads}
        if self.interleaved:
            wide = {"linear_attn.in_proj_qkvz": sum(wide.values())}
            rates = {"linear_attn.in_proj_ba": sum(rates.values())}
        inputs = self._weight(own + "inputs", wide, self.hidden, "rows", "linear_attn.in_proj_qkvz")
        taps = self._weight(own + "taps", {"linear_attn.conv1d": self.channels}, self.taps, "rows")
        yield self._weight("input_layernorm", {"input_layernorm": self.hidden}, 0, "whole")
        yield replace(inputs, sections=() if self.interleaved else sections)  # no FP8: the state would carry its errors
        yield self._weight(own + "rates", rates, self.hidden, "rows", "linear_attn.in_proj_ba")
        yield replace(taps, name=own + "taps", sections=sections, middle=(1,))
        by_head = {"linear_attn": self.value_heads}
        yield self._weight("self_attention", by_head, 0, "rows", kind="A_log").keeping_float32()
        yield self._weight("self_attention", by_head, 0, "rows", kind="dt_bias")
        yield self._weight(own + "norm", {"linear_attn.norm": self.value_size}, 0, "whole").keeping_float32()
        yield self._weight(own + "output", {"linear_attn.out_proj": self.hidden}, self.values, "cols").taking_fp8()

    @property
    def shape(self) -> str:
        return f"{self.key_heads} DeltaNet key heads"

    def splits_over(self, tp: int, engine: bool) -> bool:
        return self.key_heads % tp == 0

    def splits_tokens_over(self, tp: int, cp: int) -> bool:
        return self.key_heads % (tp * cp) == 0

    @property
    def multiplies(self) -> int:
        projections = self.hidden * (self.channels + 2 * self.values + 2 * self.value_heads)
        return projections + 4 * self.values * self.key_size

    def activations(self, tp: int) -> float:
        return (4 * self.channels + 4 * self.values) / tp

    def exchanged(self, tp: int, cp: int) -> float:
        return (self.channels + self.values) / tp

    def engine_activations(self, tp: int) -> float:
        return (2 * self.channels + 3 * self.values) / tp

    def state_bytes(self, tp: int, item_size: int) -> int:
        """The matrices, in float32, and the convolution's last inputs."""
        return (4 * self.values * self.key_size + item_size * self.channels * (self.taps - 1)) // tp
