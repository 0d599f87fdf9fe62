"""From a Hugging Face config to blocks. A field that changes the forward pass is mapped or refused."""

import json
from dataclasses import replace
from typing import Any, ClassVar

from megarl.families.architecture import Architecture
from megarl.families.attention import Attention
from megarl.families.blocks import Block
from megarl.families.feed_forwards import Mlp
from megarl.families.rope import ROPE_TYPES, Rope
from megarl.families.tensor_names import TensorNames
from megarl.families.vision import Vision


class Family:
    """Llama's architecture. Each family's file overrides what differs."""

    model_type: ClassVar[str]  # in config.json
    class_prefix: ClassVar[str]  # of Transformers' and vLLM's classes
    other_types: ClassVar[tuple[str, ...]] = ()  # such as that of a checkpoint that also has a vision tower
    text_type: ClassVar[str] = ""
    activation: ClassVar = ("hidden_act", "silu")
    norm_eps: ClassVar = "rms_norm_eps"  # the field
    layer_types: ClassVar[tuple[str, ...]] = ()  # those that one model may mix
    rope_types: ClassVar[tuple[str, ...]] = ROPE_TYPES
    partial_rope: ClassVar = False
    reads_head_size: ClassVar = True  # or Transformers takes it to be the hidden size over the heads
    engine_ties: ClassVar = True  # whether vLLM's class follows tie_word_embeddings
    vision: ClassVar[type[Vision] | None] = None

    def __init__(self, config: Any) -> None:
        """`config` is Transformers' object, which has already brought older spellings up to date."""
        self.whole = config
        self.config = config.get_text_config()

    @property
    def has_tower(self) -> bool:
        return self.whole is not self.config

    def get(self, name: str) -> Any:
        return getattr(self.config, name, None)

    def architecture(self) -> Architecture:
        config = self.config
        return Architecture(
            class_prefix=self.class_prefix,
            blocks=tuple(block for layer in range(config.num_hidden_layers) for block in self.layer(layer)),
            hidden=config.hidden_size,
            vocab=config.vocab_size,
            context=self.context(),
            norm_eps=getattr(config, self.norm_eps),
            tied=self.whole.tie_word_embeddings,
            engine_ties=self.engine_ties,
            text_type=self.text_type,
            names=self.names(),
            vision=self.vision(self.whole, self.image_rope()) if self.vision and self.has_tower else None,
        )

    def names(self) -> TensorNames:
        return TensorNames()

    def rope_type(self, layer: int) -> str | None:
        """The key of a layer's rope, where the config has several."""
        return None

    def image_rope(self) -> dict[str, Any]:
        """The rope's fields for images, as Transformers takes them. Where a config omits them, vLLM would use none."""
        return {}

    def rope_axes(self, count: int) -> tuple[int, ...]:
        """For each of so many frequencies, whether it turns with an image's time (0), row (1) or column (2)."""
        return ()

    def ropes(self) -> list[dict[str, Any]]:
        kinds = dict.fromkeys(map(self.rope_type, range(self.config.num_hidden_layers)))
        return [self.config.rope_parameters[kind] if kind else self.config.rope_parameters for kind in kinds]

    def layer(self, layer: int) -> tuple[Block, ...]:
        return self.mixer(layer), self.feed_forward(layer)

    def mixer(self, layer: int) -> Block:
        return self.attention(layer)

    def attention(self, layer: int) -> Attention:
        config = self.config
        kinds = self.get("layer_types")
        head_size = self.get("head_dim") or config.hidden_size // config.num_attention_heads
        rope = Rope.of(config, head_size, self.rope_type(layer))
        return Attention(
            layer=layer,
            hidden=config.hidden_size,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_size=head_size,
            rope=replace(rope, axes=self.rope_axes(rope.size // 2)),
            window=None if kinds and kinds[layer] == "full_attention" else self.get("sliding_window"),
        )

    def feed_forward(self, layer: int) -> Block:
        return Mlp(layer=layer, hidden=self.config.hidden_size, width=self.config.intermediate_size)

    def context(self) -> int:
        stretched = (rope for rope in self.ropes() if rope["rope_type"] == "yarn" and rope.get("factor"))
        reaches = [int(rope["original_max_position_embeddings"] * rope["factor"]) for rope in stretched]
        return max([self.config.max_position_embeddings, *reaches])

    def tiny_fields(self, fields: dict[str, Any]) -> dict[str, Any]:
        """For the doctor: what must change with these fields of a shrunk config, for it to be of the same kind."""
        return {}

    def refusals(self) -> list[str]:
        field, activation = self.activation
        kinds = set(self.get("layer_types") or ())
        found = []
        if getattr(self.whole, "quantization_config", None) and not is_dequantised(self.whole):
            found.append(
                "this checkpoint is quantised. Use the model's bfloat16 release, or one in block-scaled FP8 or MXFP4."
            )
        if self.get(field) != activation:
            found.append(f"{field} is {self.get(field)}; only {activation} is supported.")
        if self.get("attention_bias") and not self.attention(0).qkv_bias:
            found.append("attention_bias: true is not supported.")
        if self.get("mlp_bias"):
            found.append("mlp_bias: true is not supported.")
        for rope in self.ropes():
            if rope["rope_type"] not in self.rope_types:
                supported = ", ".join(self.rope_types)
                found.append(f"rope type {rope['rope_type']} is not supported. Supported: {supported}.")
            if rope.get("partial_rotary_factor", 1) != 1 and not self.partial_rope:
                found.append("a partial_rotary_factor other than 1 is not supported.")
        if self.layer_types and (unknown := sorted(kinds - set(self.layer_types))):
            found.append(f"layer_types has {unknown[0]}. Supported: {', '.join(self.layer_types)}.")
        elif not self.layer_types and len(kinds) > 1:
            found.append("a sliding window on only some layers is not supported. Set use_sliding_window to false.")
        if self.get("is_causal") is False:
            found.append("is_causal: false is not supported.")
        if self.get("num_experts_per_tok") == 1:
            found.append("num_experts_per_tok must be at least 2.")
        return found

    def only(self, **values: Any) -> list[str]:
        """Refusals for fields that may be absent, or have one value."""
        wrong = {name: value for name, value in values.items() if self.get(name) not in (None, value)}
        return [
            f"{name}: {json.dumps(self.get(name))} is not supported, only {json.dumps(value)}."
            for name, value in wrong.items()
        ]


def is_dequantised(config: Any) -> bool:
    """Whether the checkpoint is quantised in a form that is read into bfloat16."""
    return bool(fp8_block(config)) or is_mxfp4(config)


def is_mxfp4(config: Any) -> bool:
    return (getattr(config, "quantization_config", None) or {}).get("quant_method") == "mxfp4"


def fp8_block(config: Any) -> tuple[int, int] | None:
    """The rows and columns that share a scale, for a checkpoint in block-scaled FP8."""
    stored = getattr(config, "quantization_config", None) or {}
    size = stored.get("weight_block_size") if stored.get("quant_method") == "fp8" else None
    return (size[0], size[1]) if size else None
