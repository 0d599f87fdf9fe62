"""gpt-oss: attention with sinks and a window on every other layer, clamped experts, and biases on both."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

from megarl.families.architecture import Architecture
from megarl.families.attention import Attention
from megarl.families.family import Family
from megarl.families.feed_forwards import CLAMP_LIMIT, CLAMPED_GAIN, Experts
from megarl.families.tensor_names import TensorNames

_YARN_DEFAULTS = {"beta_fast": 32.0, "beta_slow": 1.0}  # Transformers', which vLLM's class wants written out


@contextmanager
def _without_world_size_check() -> Iterator[None]:
    """vLLM's class asserts that the world's size divides the experts' width. Here the world is the whole job."""
    from vllm.model_executor.models import gpt_oss

    real = gpt_oss.dist
    vars(gpt_oss)["dist"] = SimpleNamespace(is_initialized=lambda: False)
    try:
        yield
    finally:
        vars(gpt_oss)["dist"] = real


class GptOss(Family):
    model_type = "gpt_oss"
    class_prefix = "GptOss"
    layer_types = ("sliding_attention", "full_attention")
    engine_ties = False

    def architecture(self) -> Architecture:
        rope = self.config.rope_parameters
        fields = () if _YARN_DEFAULTS.keys() <= rope.keys() else (("rope_parameters", _YARN_DEFAULTS | rope),)
        return replace(super().architecture(), engine_config=fields, building_engine=_without_world_size_check)

    def names(self) -> TensorNames:
        return TensorNames(engine_parts=((".self_attn.", ".attn."), (".embed_tokens.", ".embedding.")))

    def attention(self, layer: int) -> Attention:
        plain = super().attention(layer)
        return replace(plain, qkv_bias=True, output_bias=True, sinks=True, engine_repeats_kv_heads=False)

    def feed_forward(self, layer: int) -> Experts:
        config = self.config
        return Experts(
            layer=layer,
            hidden=config.hidden_size,
            width=config.intermediate_size,
            count=config.num_local_experts,
            per_token=config.num_experts_per_tok,
            router_module="router",
            projections=("gate_up_proj", "down_proj"),
            activation="clamped",
            has_biases=True,
            transposed=True,
        )

    def refusals(self) -> list[str]:
        """Adds what Transformers follows and vLLM's class has built in, so that the two would differ."""
        found = super().refusals() + self.only(
            attention_bias=True, rms_norm_eps=1e-5, swiglu_limit=CLAMP_LIMIT, swiglu_alpha=CLAMPED_GAIN
        )
        rope = self.config.rope_parameters
        if rope["rope_type"] != "yarn" or not rope.get("factor"):
            found.append(f"rope type {rope['rope_type']} is not supported for this family, only yarn with a factor.")
        found += [
            f"the rope's {name}: {json.dumps(rope[name])} is not supported for this family. Leave it out."
            for name in ("attention_factor", "mscale", "mscale_all_dim")
            if rope.get(name) is not None
        ]
        if any(kind != self.layer_types[layer % 2] for layer, kind in enumerate(self.config.layer_types)):
            found.append("layer_types must be sliding_attention and full_attention by turns, in that order.")
        return found
