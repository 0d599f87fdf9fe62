"""From a Hugging Face config to blocks. A field that changes the forward pass is mapped or refused."""

from typing import Any, ClassVar

from megarl.families.architecture import Architecture
from megarl.families.blocks import Attention, Block, Mlp
from megarl.families.rope import ROPE_TYPES, Rope


class Family:
    """Llama's plan of a model. Each family's file overrides what differs."""

    model_type: ClassVar[str]  # in config.json
    class_prefix: ClassVar[str]  # of Transformers' and vLLM's classes

    def __init__(self, config: Any) -> None:
        """`config` is Transformers' object, which has already brought older spellings up to date."""
        self.config = config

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
            norm_eps=config.rms_norm_eps,
            tied=config.tie_word_embeddings,
        )

    def layer(self, layer: int) -> tuple[Block, ...]:
        return self.attention(layer), self.feed_forward(layer)

    def attention(self, layer: int) -> Attention:
        config, kinds = self.config, self.get("layer_types")
        head_size = self.get("head_dim") or config.hidden_size // config.num_attention_heads
        return Attention(
            layer=layer,
            hidden=config.hidden_size,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_size=head_size,
            rope=Rope.of(config, head_size),
            window=None if kinds and kinds[layer] == "full_attention" else self.get("sliding_window"),
        )

    def feed_forward(self, layer: int) -> Block:
        return Mlp(layer=layer, hidden=self.config.hidden_size, width=self.config.intermediate_size)

    def context(self) -> int:
        rope, longest = self.config.rope_parameters, self.config.max_position_embeddings
        if rope["rope_type"] == "yarn" and rope.get("factor"):
            return max(longest, int(rope["original_max_position_embeddings"] * rope["factor"]))
        return longest

    def refusals(self) -> list[str]:
        config, rope, found = self.config, self.config.rope_parameters, []
        if self.get("quantization_config"):
            found.append("this checkpoint is quantised. Use the model's bfloat16 release.")
        if config.hidden_act != "silu":
            found.append(f"hidden_act is {config.hidden_act}; only silu is supported.")
        if self.get("attention_bias") and not self.attention(0).qkv_bias:
            found.append("attention_bias: true is not supported.")
        if self.get("mlp_bias"):
            found.append("mlp_bias: true is not supported.")
        if rope["rope_type"] not in ROPE_TYPES:
            found.append(f"rope type {rope['rope_type']} is not supported. Supported: {', '.join(ROPE_TYPES)}.")
        if rope.get("partial_rotary_factor", 1) != 1:
            found.append("a partial_rotary_factor other than 1 is not supported.")
        if len(set(self.get("layer_types") or ())) > 1:
            found.append("a sliding window on only some layers is not supported. Set use_sliding_window to false.")
        if self.get("is_causal") is False:
            found.append("is_causal: false is not supported.")
        if self.get("num_experts_per_tok") == 1:
            found.append("num_experts_per_tok must be at least 2.")
        return found
