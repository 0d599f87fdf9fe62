"""Gemma 4, for text: wide global heads, a norm on values, shared keys, per-layer embeddings, experts beside an MLP."""

from dataclasses import replace
from typing import Any

from megarl.families.architecture import Architecture
from megarl.families.blocks import Block
from megarl.families.experts_beside_mlp import ExpertsBesideMlp
from megarl.families.family import Family
from megarl.families.feed_forwards import Mlp
from megarl.families.layer_inputs import LayerEmbeddings, LayerInput
from megarl.families.rope import Rope
from megarl.families.tensor_names import TensorNames
from megarl.families.value_norm_attention import ValueNormAttention

SIZES_BY_LAYER = {"head_dim", "num_key_value_heads"}  # all that Transformers reads of `per_layer_config`


class Gemma4(Family):
    model_type = "gemma4_text"
    class_prefix = "Gemma4"
    other_types = ("gemma4",)
    activation = ("hidden_activation", "gelu_pytorch_tanh")
    layer_types = ("sliding_attention", "full_attention")
    rope_types = ("default", "proportional")
    partial_rope = True

    @property
    def own_kv_layers(self) -> int:
        """How many of the first layers make keys and values."""
        return self.config.num_hidden_layers - self.config.num_kv_shared_layers

    def architecture(self) -> Architecture:
        config = self.config
        has_unused_count = config.num_experts is not None and not config.enable_moe_block  # vLLM would build them
        return replace(
            super().architecture(),
            embedding_scale=config.hidden_size**0.5,
            rounds_embedding_scale=True,
            logit_cap=config.final_logit_softcapping or 0.0,
            engine_config=(("num_experts", None),) * has_unused_count,
        )

    def names(self) -> TensorNames:
        """Layers that share keys and values still have weights for them in the published files."""
        body = "model.language_model." if self.has_tower else "model."
        sharing = "|".join(map(str, range(self.own_kv_layers, self.config.num_hidden_layers)))
        untrained = r"model\.(vision_tower|audio_tower|embed_vision|embed_audio)\."
        untrained += rf"|model\.(language_model\.)?layers\.({sharing})\.self_attn\.[kv]_(proj|norm)\."
        return TensorNames(body, saved_as=(("model.language_model.", body),), untrained=untrained, keeps_stacks=True)

    def rope_type(self, layer: int) -> str:
        return self.config.layer_types[layer]

    def layer(self, layer: int) -> tuple[Block, ...]:
        config = self.config
        blocks = list(super().layer(layer))
        if width := config.hidden_size_per_layer_input:
            sizes = {"layer": layer, "hidden": config.hidden_size, "width": width}
            blocks.append(LayerInput(**sizes, output_norm="post_per_layer_input_norm"))
            if layer == 0:
                blocks.insert(0, LayerEmbeddings(**sizes, vocab=config.vocab_size, layers=config.num_hidden_layers))
        return *blocks[:-1], replace(blocks[-1], sum_scale="layer_scalar")

    def attention(self, layer: int) -> ValueNormAttention:
        config = self.config.per_layer_config[layer]
        kinds = config.layer_types
        is_global = kinds[layer] == "full_attention"
        source = max(other for other in range(self.own_kv_layers) if kinds[other] == kinds[layer])
        return ValueNormAttention(
            layer=layer,
            hidden=config.hidden_size,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_size=config.head_dim,
            rope=Rope.of(config, config.head_dim, kinds[layer]),
            window=None if is_global else config.sliding_window,
            scale=1.0,
            qk_norm=True,
            output_norm="post_attention_layernorm",
            keys_are_values=is_global and config.attention_k_eq_v,
            reads_layer=source if source < layer else None,
            is_read=source == layer and kinds[layer] in kinds[self.own_kv_layers :],
        )

    def feed_forward(self, layer: int) -> Block:
        config = self.config
        width = config.intermediate_size * (2 if config.use_double_wide_mlp and layer >= self.own_kv_layers else 1)
        common: dict[str, Any] = {"layer": layer, "hidden": config.hidden_size, "activation": "gelu_tanh"}
        common["output_norm"] = "post_feedforward_layernorm"
        if not config.enable_moe_block:
            return Mlp(**common, width=width, input_norm="pre_feedforward_layernorm")
        sizes = {"count": config.num_experts, "per_token": config.top_k_experts, "shared_width": width}
        return ExpertsBesideMlp(**common, **sizes, width=config.moe_intermediate_size)

    def tiny_fields(self, fields: dict[str, Any]) -> dict[str, Any]:
        """The last layer must be global. Global heads keep their width, and share one KV head."""
        shared = min(2, self.config.num_kv_shared_layers)
        layers = max(fields["num_hidden_layers"], shared + 2)
        kinds = [self.layer_types[(layers - layer) % 2] for layer in range(layers)]
        sizes = {"head_dim": self.config.per_layer_config[-1].head_dim, "num_key_value_heads": 1}
        return {
            "num_hidden_layers": layers,
            "layer_types": kinds,
            "per_layer_config": {layer: sizes for layer in range(layers) if kinds[layer] == "full_attention"},
            "num_kv_shared_layers": shared,
            "vocab_size_per_layer_input": fields["vocab_size"],
        }

    def refusals(self) -> list[str]:
        """Adds the fields that only one of vLLM and Transformers follows."""
        config = self.config
        kinds = config.layer_types
        if others := sorted((config.per_layer_attributes or set()) - SIZES_BY_LAYER):
            return [f"per_layer_config sets {others[0]}. Supported: {', '.join(sorted(SIZES_BY_LAYER))}."]
        if not 0 < self.own_kv_layers <= len(kinds) or set(kinds[: self.own_kv_layers]) != set(kinds):
            return ["num_kv_shared_layers must leave a layer of each of layer_types with keys and values of its own."]
        found = super().refusals() + self.only(attn_logit_softcapping=None, use_bidirectional_attention="vision")
        for rope in self.ropes():
            unread = "factor" if rope["rope_type"] == "proportional" else "partial_rotary_factor"
            if rope.get(unread, 1) != 1:
                found.append(f"{rope['rope_type']} rope with a {unread} other than 1 is not supported.")
        if config.hidden_size_per_layer_input:
            found += self.only(vocab_size_per_layer_input=config.vocab_size)
        if config.enable_moe_block and not (config.num_experts and config.moe_intermediate_size):
            found.append("enable_moe_block needs num_experts and moe_intermediate_size.")
        if config.enable_moe_block and (config.top_k_experts or 0) < 2:
            found.append("top_k_experts must be at least 2.")
        return found
