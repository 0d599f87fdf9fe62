"""A block is one mixer or one feed-forward of one layer, with the norm before it and the residual around it.

It knows its weights, operations, activations and cache. Sizes are in elements, for one token on one rank.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

from megarl.families.rope import Rope
from megarl.families.weight import Cut, Weight


@dataclass(frozen=True, kw_only=True)
class Block(ABC):
    lora_targets: ClassVar[tuple[str, ...]] = ()

    layer: int
    hidden: int
    output_scale: float = 1.0  # on what the block adds to the residual

    @abstractmethod
    def weights(self) -> Iterator[Weight]:
        """Megatron's names here are relative to the block."""

    @property
    @abstractmethod
    def shape(self) -> str:
        """The sizes that tensor parallelism cuts, in words."""

    @abstractmethod
    def splits_over(self, tp: int, engine: bool) -> bool:
        """Whether Megatron, or vLLM for `engine`, can cut it into so many parts."""

    def splits_tokens_over(self, tp: int, cp: int) -> bool:
        """Whether context parallelism can cut its tokens into so many runs."""
        return True

    @property
    @abstractmethod
    def multiplies(self) -> int:
        """In one token's projections, over all ranks."""

    @property
    def pair_multiplies(self) -> int:
        """For one query and one key, over all ranks."""
        return 0

    @abstractmethod
    def activations(self, tp: int) -> float:
        """Kept for backward, beside the residual and the norm."""

    def engine_activations(self, tp: int) -> float:
        return 0.0

    def exchanged(self, tp: int, cp: int) -> float:
        """What a token brings to context parallelism's all-to-alls in one forward pass."""
        return 0.0

    def cache(self, tp: int, cp: int = 1) -> int:
        """What later tokens read of this one: in the engine's cache, and in each copy of a shared prompt."""
        return 0

    def _weight(
        self, name: str, parts: dict[str, int], cols: int, cut: Cut, fused: str = "", kind: str = "weight"
    ) -> Weight:
        """`fused` is vLLM's name where it joins the parts."""
        prefix = f"model.layers.{self.layer}."
        named = tuple((f"{prefix}{part}.{kind}", rows) for part, rows in parts.items())
        engine_name = f"{prefix}{fused}.{kind}" if fused else named[0][0]
        return Weight(f"{name}.{kind}", engine_name, named, cols, cut, self.layer)


@dataclass(frozen=True, kw_only=True)
class Attention(Block):
    lora_targets = ("q_proj", "k_proj", "v_proj", "o_proj")

    heads: int
    kv_heads: int
    head_size: int
    rope: Rope
    window: int | None = None
    scale: float | None = None  # on the scores; by default one over the root of the head size
    qkv_bias: bool = False
    qk_norm: bool = False

    def weights(self) -> Iterator[Weight]:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        parts = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}

        def qkv(kind: str, cols: int) -> Weight:
            weight = self._weight("self_attention.linear_qkv", parts, cols, "qkv", "self_attn.qkv_proj", kind)
            return replace(weight, kv_heads=self.kv_heads)

        yield self._weight("input_layernorm", {"input_layernorm": self.hidden}, 0, "whole")
        yield qkv("weight", self.hidden)
        if self.qkv_bias:
            yield qkv("bias", 0)
        if self.qk_norm:
            yield self._weight("self_attention.q_layernorm", {"self_attn.q_norm": self.head_size}, 0, "whole")
            yield self._weight("self_attention.k_layernorm", {"self_attn.k_norm": self.head_size}, 0, "whole")
        yield self._weight("self_attention.linear_proj", {"self_attn.o_proj": self.hidden}, queries, "cols")

    @property
    def shape(self) -> str:
        return f"{self.heads} heads, {self.kv_heads} KV heads"

    def splits_over(self, tp: int, engine: bool) -> bool:
        """Beyond the number of KV heads, Megatron cuts the QKV rows evenly and vLLM repeats heads."""
        if self.heads % tp or (self.kv_heads % tp and tp % self.kv_heads):
            return False
        return engine or (self.heads + 2 * self.kv_heads) * self.head_size % tp == 0

    def splits_tokens_over(self, tp: int, cp: int) -> bool:
        return self.heads % (tp * cp) == 0

    @property
    def multiplies(self) -> int:
        return 2 * self.hidden * (self.heads + self.kv_heads) * self.head_size

    @property
    def pair_multiplies(self) -> int:
        return 2 * self.heads * self.head_size

    def activations(self, tp: int) -> float:
        return 4 * self.heads * self.head_size / tp + 2 * self.cache(tp)

    def exchanged(self, tp: int, cp: int) -> float:
        return 2 * self.heads * self.head_size / tp + cp * self.cache(tp, cp)

    def cache(self, tp: int, cp: int = 1) -> int:
        return 2 * math.lcm(max(1, self.kv_heads // tp), cp) // cp * self.head_size


@dataclass(frozen=True, kw_only=True)
class FeedForward(Block):
    width: int

    @property
    def shape(self) -> str:
        return f"MLP width {self.width}"

    def splits_over(self, tp: int, engine: bool) -> bool:
        return self.width % tp == 0

    def _norm(self) -> Weight:
        return self._weight("pre_mlp_layernorm", {"post_attention_layernorm": self.hidden}, 0, "whole")


@dataclass(frozen=True, kw_only=True)
class Mlp(FeedForward):
    lora_targets = ("gate_proj", "up_proj", "down_proj")

    def weights(self) -> Iterator[Weight]:
        gate_up = {"mlp.gate_proj": self.width, "mlp.up_proj": self.width}
        yield self._norm()
        yield self._weight("mlp.linear_fc1", gate_up, self.hidden, "rows", "mlp.gate_up_proj")
        yield self._weight("mlp.linear_fc2", {"mlp.down_proj": self.hidden}, self.width, "cols")

    @property
    def multiplies(self) -> int:
        return 3 * self.hidden * self.width

    def activations(self, tp: int) -> float:
        return 3 * self.width / tp

    def engine_activations(self, tp: int) -> float:
        return 3 * self.width / tp + self.hidden


@dataclass(frozen=True, kw_only=True)
class Experts(FeedForward):
    """`width` is one expert's. Sizes assume that the experts are evenly loaded."""

    count: int
    per_token: int
    renormalize: bool = True  # the chosen experts' probabilities
    module: str = "mlp"  # the block's attribute in checkpoints and in vLLM
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")

    def weights(self) -> Iterator[Weight]:
        yield self._norm()
        yield self._weight("mlp.router", {f"{self.module}.gate": self.count}, self.hidden, "whole")
        stacked = f"model.layers.{self.layer}.{self.module}.experts.routed_experts."
        for expert in range(self.count):
            gate, up, down = (f"{self.module}.experts.{expert}.{name}" for name in self.projections)
            mlp = f"mlp.experts.local_experts.{expert}."
            first = self._weight(mlp + "linear_fc1", {gate: self.width, up: self.width}, self.hidden, "rows")
            second = self._weight(mlp + "linear_fc2", {down: self.hidden}, self.width, "cols")
            yield replace(first, engine_name=stacked + "w13_weight", expert=expert)
            yield replace(second, engine_name=stacked + "w2_weight", expert=expert)

    @property
    def multiplies(self) -> int:
        return 3 * self.hidden * self.width * self.per_token

    def activations(self, tp: int) -> float:
        return self.per_token * (3 * self.width / tp + 4 * self.hidden) + 4 * self.count

    def engine_activations(self, tp: int) -> float:
        return self.per_token * (3 * self.width / tp + self.hidden)
