"""A weight is described once: which Hugging Face tensors it is made of, and how tensor parallelism cuts it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

from megarl.families.architecture import Architecture

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
SCORE, SCORE_BIAS = "score.weight", "score.bias"

Cut = Literal["whole", "rows", "cols", "vocab", "qkv"]


@dataclass(frozen=True)
class Weight:
    name: str  # Megatron's, with the layer and expert counted over the whole model
    engine_name: str  # vLLM's, or "" if it has none
    parts: tuple[tuple[str, int], ...]  # Hugging Face tensors and their rows; an unnamed part is unused
    cols: int  # 0 for a vector
    cut: Cut
    layer: int  # it lives on this layer's stage
    expert: int | None = None
    trained: bool = True

    @property
    def is_tied_copy(self) -> bool:
        return self.name == "output_layer.weight" and self.parts[0][0] == EMBEDDING

    @property
    def is_adapter(self) -> bool:
        return ".lora." in self.name


@cache
def catalog(arch: Architecture) -> tuple[Weight, ...]:
    last, hidden = arch.layers - 1, arch.hidden
    body = [Weight("embedding.word_embeddings.weight", EMBEDDING, ((EMBEDDING, arch.vocab),), hidden, "vocab", 0)]
    body += [weight for layer in range(arch.layers) for weight in _layer(arch, layer)]
    body += [
        Weight("decoder.final_norm.weight", "model.norm.weight", (("model.norm.weight", hidden),), 0, "whole", last)
    ]
    if not arch.value_head:
        parts = ((EMBEDDING if arch.tied else HEAD, arch.vocab),)
        body.append(Weight("output_layer.weight", "" if arch.tied else HEAD, parts, hidden, "vocab", last))
    if arch.lora:
        adapters = [adapter for weight in body for adapter in _adapters(arch, weight)]
        body = [replace(weight, trained=False) for weight in body] + adapters
    if arch.value_head:
        body.append(Weight("output_layer.weight", "", ((SCORE, 1),), hidden, "whole", last))
        body.append(Weight("output_layer.bias", "", ((SCORE_BIAS, 1),), 0, "whole", last))
    return tuple(body)


def _layer(arch: Architecture, layer: int) -> Iterator[Weight]:
    """One Transformers layer is two of Megatron's: attention, then the MLP or the experts."""
    hf, attend, feed = f"model.layers.{layer}.", f"decoder.layers.{2 * layer}.", f"decoder.layers.{2 * layer + 1}."
    hidden, queries, keys = arch.hidden, arch.heads * arch.head_size, arch.kv_heads * arch.head_size

    def weight(name: str, parts: dict[str, int], cols: int, cut: Cut, fused: str = "", kind: str = "weight") -> Weight:
        named = tuple((f"{hf}{part}.{kind}", rows) for part, rows in parts.items())
        return Weight(f"{name}.{kind}", f"{hf}{fused}.{kind}" if fused else named[0][0], named, cols, cut, layer)

    qkv = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
    yield weight(attend + "input_layernorm", {"input_layernorm": hidden}, 0, "whole")
    yield weight(attend + "self_attention.linear_qkv", qkv, hidden, "qkv", "self_attn.qkv_proj")
    if arch.family.qkv_bias:
        yield weight(attend + "self_attention.linear_qkv", qkv, 0, "qkv", "self_attn.qkv_proj", "bias")
    for x in "qk" if arch.family.qk_norm else "":
        yield weight(f"{attend}self_attention.{x}_layernorm", {f"self_attn.{x}_norm": arch.head_size}, 0, "whole")
    yield weight(attend + "self_attention.linear_proj", {"self_attn.o_proj": hidden}, queries, "cols")
    yield weight(feed + "pre_mlp_layernorm", {"post_attention_layernorm": hidden}, 0, "whole")

    names = arch.family.experts
    if names is None:
        gate_up = {"mlp.gate_proj": arch.mlp, "mlp.up_proj": arch.mlp}
        yield weight(feed + "mlp.linear_fc1", gate_up, hidden, "rows", "mlp.gate_up_proj")
        yield weight(feed + "mlp.linear_fc2", {"mlp.down_proj": hidden}, arch.mlp, "cols")
        return
    yield weight(feed + "mlp.router", {f"{names.module}.gate": arch.experts}, hidden, "whole")
    stacked = f"{hf}{names.module}.experts.routed_experts."
    for expert in range(arch.experts):
        gate, up, down = (f"{names.module}.experts.{expert}.{projection}" for projection in names.projections)
        mlp = f"{feed}mlp.experts.local_experts.{expert}."
        first = weight(mlp + "linear_fc1", {gate: arch.mlp, up: arch.mlp}, hidden, "rows")
        second = weight(mlp + "linear_fc2", {down: hidden}, arch.mlp, "cols")
        yield replace(first, engine_name=stacked + "w13_weight", expert=expert)
        yield replace(second, engine_name=stacked + "w2_weight", expert=expert)


def adapter_key(key: str, half: str) -> str:
    return f"{key.removesuffix('.weight')}.lora_{half}.weight"


def _adapters(arch: Architecture, base: Weight) -> list[Weight]:
    """The half that shares the base's cut dimension is cut like it; the other half is whole on every rank."""
    assert arch.lora
    rank, module = arch.lora.rank, base.name.removesuffix(".weight")
    targets = [key for key, _ in base.parts if key.split(".")[-2] in arch.lora.targets]
    if not targets or not base.cols:
        return []
    down = tuple((adapter_key(key, "A"), rank) for key in targets)
    up = tuple((adapter_key(key, "B") if key in targets else "", rows) for key, rows in base.parts)
    by_cols = base.cut == "cols"
    return [
        Weight(f"{module}.lora.down", "", down, base.cols, "cols" if by_cols else "whole", base.layer),
        Weight(f"{module}.lora.up", "", up, rank, "whole" if by_cols else base.cut, base.layer),
    ]


def shapes(weights: tuple[Weight, ...] | list[Weight]) -> dict[str, tuple[int, ...]]:
    """The Hugging Face tensors that these weights are made of."""
    return {key: (rows, w.cols) if w.cols else (rows,) for w in weights for key, rows in w.parts if key}
