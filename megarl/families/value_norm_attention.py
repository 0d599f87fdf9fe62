"""Attention with a norm on each head's values too. Its keys may be its values, or both may be an earlier layer's."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from megarl.families.attention import Attention
from megarl.families.blocks import Carried
from megarl.families.weight_spec import Weight


@dataclass(frozen=True, kw_only=True)
class ValueNormAttention(Attention):
    keys_are_values: bool = False  # before their norms and rope
    reads_layer: int | None = None  # whose keys and values it takes, having none of its own
    is_read: bool = False  # by later layers

    @property
    def kv_projections(self) -> tuple[str, ...]:
        if self.reads_layer is not None:
            return ()
        return ("k_proj",) if self.keys_are_values else ("k_proj", "v_proj")

    @property
    def kv_name(self) -> str:
        """The name under which its keys and values are carried."""
        return f"keys and values {self.layer if self.reads_layer is None else self.reads_layer}"

    @property
    def lora_targets(self) -> tuple[str, ...]:
        return "q_proj", *self.kv_projections, "o_proj"

    @property
    def projected_heads(self) -> int:
        return self.heads + len(self.kv_projections) * self.kv_heads

    @property
    def owns_cache(self) -> bool:
        return self.reads_layer is None

    def weights(self) -> Iterator[Weight]:
        queries = self.heads * self.head_size
        parts = {"self_attn.q_proj": queries}
        parts |= {f"self_attn.{name}": self.kv_heads * self.head_size for name in self.kv_projections}
        fused = "self_attn.qkv_proj" if self.kv_projections else ""
        inputs = self._weight("self_attention.linear_qkv", parts, self.hidden, "rows", fused).taking_fp8()
        yield self._weight("input_layernorm", {self.input_norm: self.hidden}, 0, "whole")
        yield replace(inputs, kv_heads=self.kv_heads, keys_are_values=self.keys_are_values) if fused else inputs
        yield self._qk_norm("q", self.heads)
        if self.kv_projections:
            yield self._qk_norm("k", self.kv_heads)
        output = self._weight("self_attention.linear_proj", {"self_attn.o_proj": self.hidden}, queries, "cols")
        yield output.taking_fp8()
        yield from self._output_norm("self_attn_bda")

    def splits_over(self, tp: int, engine: bool) -> bool:
        return super().splits_over(tp, engine) and (engine or self.kv_heads * self.head_size % tp == 0)

    def carried(self, tp: int) -> Carried | None:
        """A rank's heads of all tokens, taken as rows for its share of the tokens."""
        return None if self.reads_layer is None else Carried(self.kv_name, self.reads_layer, tp * self.cache(tp))
