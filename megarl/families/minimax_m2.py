"""MiniMax-M2 and its successors: norms over all heads, rope on part of each, and biased experts in every layer."""

from dataclasses import replace

from megarl.families.architecture import Architecture
from megarl.families.attention import Attention
from megarl.families.feed_forwards import Experts
from megarl.families.mixtral import Mixtral
from megarl.families.tensor_names import TensorNames, later_layers


class MiniMaxM2(Mixtral):
    model_type = "minimax_m2"
    class_prefix = "MiniMaxM2"
    partial_rope = True
    engine_ties = False

    def architecture(self) -> Architecture:
        fields = {"scoring_func": "sigmoid", "use_routing_bias": True, "rotary_dim": self.attention(0).rope.size}
        return replace(super().architecture(), engine_config=tuple(fields.items()))

    def names(self) -> TensorNames:
        untrained = later_layers(self.config.num_hidden_layers, self.get("num_mtp_modules"))
        return replace(super().names(), untrained=untrained)

    def attention(self, layer: int) -> Attention:
        return replace(super().attention(layer), all_heads_norm="cut", window=None)

    def feed_forward(self, layer: int) -> Experts:
        return replace(super().feed_forward(layer), sigmoid=True, bias_in_router=False, router_keeps_float32=True)

    def refusals(self) -> list[str]:
        """Adds the fields that vLLM or the makers' own code follows, and Transformers ignores."""
        found = super().refusals() + self.only(
            scoring_func="sigmoid",
            use_routing_bias=True,
            use_qk_norm=True,
            qk_norm_type="per_layer",
            shared_intermediate_size=0,
            sliding_window=None,
        )
        if set(self.get("attn_type_list") or ()) - {1}:
            found.append("attn_type_list may hold only 1, which is full attention.")
        return found
