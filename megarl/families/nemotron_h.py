"""Nemotron-H and Nemotron 3: each layer is one block, of Mamba2, attention without rope, an MLP or experts."""

from dataclasses import replace
from typing import Any

from megarl.families.attention import Attention
from megarl.families.blocks import Block
from megarl.families.deepseek_style_moe import expert_group_refusals
from megarl.families.family import Family
from megarl.families.feed_forwards import Experts, Mlp
from megarl.families.mamba import Mamba2
from megarl.families.rope import NO_ROPE
from megarl.families.tensor_names import Spelling, TensorNames

_OWN_PARTS = ((".self_attn.", ".mixer."), (".mlp.", ".mixer."), ("model.norm.", "model.norm_f."))
_AS_IN_TRANSFORMERS = TensorNames(
    stored_parts=(*_OWN_PARTS, (".embed_tokens.", ".embeddings.")),
    engine_parts=_OWN_PARTS,
    untrained=r"mtp\.",
    keeps_stacks=True,
)
_ENGINE_TAPS = range(2, 8)  # vllm/model_executor/layers/mamba/ops/causal_conv1d.py
_NO_STEP_LIMIT = 1e9  # configs in strict JSON have a large number for infinity


class NemotronH(Family):
    model_type = "nemotron_h"
    class_prefix = "NemotronH"
    activation = ("mlp_hidden_act", "relu2")
    norm_eps = "layer_norm_epsilon"
    layer_types = ("linear_attention", "full_attention", "mlp", "moe")

    def names(self) -> TensorNames:
        other = Spelling(r"model\.layers\.", replace(_AS_IN_TRANSFORMERS, saved_as=(("backbone.", "model."),)))
        return replace(_AS_IN_TRANSFORMERS, body="backbone.", modules=(("model.", "backbone."),), other_spelling=other)

    def ropes(self) -> list[dict[str, Any]]:
        return []

    def layer(self, layer: int) -> tuple[Block, ...]:
        kinds = dict(zip(self.layer_types, (self.mamba, self.attention, self.mlp, self.experts), strict=True))
        return (kinds[self.config.layer_types[layer]](layer),)

    def mamba(self, layer: int) -> Block:
        config = self.config
        return Mamba2(
            layer=layer,
            hidden=config.hidden_size,
            heads=config.mamba_num_heads,
            head_size=config.mamba_head_dim,
            groups=config.n_groups,
            state_size=config.ssm_state_size,
            taps=config.conv_kernel,
            conv_bias=config.use_conv_bias,
        )

    def attention(self, layer: int) -> Attention:
        config = self.config
        return Attention(
            layer=layer,
            hidden=config.hidden_size,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_size=config.head_dim,
            rope=NO_ROPE,
            input_norm="norm",
        )

    def mlp(self, layer: int) -> Block:
        config = self.config
        return Mlp(
            layer=layer,
            hidden=config.hidden_size,
            width=config.intermediate_size,
            input_norm="norm",
            activation="squared_relu",
        )

    def experts(self, layer: int) -> Block:
        config = self.config
        return Experts(
            layer=layer,
            hidden=config.hidden_size,
            width=config.moe_intermediate_size,
            input_norm="norm",
            activation="squared_relu",
            projections=("up_proj", "down_proj"),
            latent=config.moe_latent_size or 0,
            count=config.n_routed_experts,
            per_token=config.num_experts_per_tok,
            renormalize=config.norm_topk_prob,
            sigmoid=True,
            router_keeps_float32=True,
            groups=config.n_group,
            groups_per_token=config.topk_group,
            routed_scale=config.routed_scaling_factor,
            shared_width=config.moe_shared_expert_intermediate_size,
        )

    def refusals(self) -> list[str]:
        """Adds the fields on which Transformers, vLLM and the makers' own code do not all agree."""
        config = self.config
        found = super().refusals() + self.only(
            mamba_hidden_act="silu",
            use_bias=False,
            mamba_proj_bias=False,
            sliding_window=None,
            residual_in_fp32=False,
            tie_word_embeddings=False,
        )
        lowest, highest = config.time_step_limit
        if lowest > 0 or highest < _NO_STEP_LIMIT:
            found.append("time_step_limit must be from 0 to infinity, since vLLM does not limit the step.")
        if not {"linear_attention", "full_attention"} <= set(config.layer_types):
            found.append("hybrid_override_pattern, or layers_block_type, needs a Mamba2 layer and an attention layer.")
        if config.conv_kernel not in _ENGINE_TAPS:
            found.append(f"conv_kernel must be from {_ENGINE_TAPS[0]} to {_ENGINE_TAPS[-1]}, as vLLM's kernels are.")
        if config.mamba_num_heads % config.n_groups:
            found.append("n_groups must divide mamba_num_heads.")
        if "moe" in config.layer_types:
            found += self.only(n_shared_experts=1) + expert_group_refusals(config)
        return found
