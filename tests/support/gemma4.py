"""The fields of tiny Gemma 4 models, with the keys of the published configs."""

SLIDING, FULL = "sliding_attention", "full_attention"
_COMMON = {"sliding_window": 5, "final_logit_softcapping": 2.0, "rms_norm_eps": 1e-3, "tie_word_embeddings": True}
_COMMON |= {"vocab_size_per_layer_input": 131, "expert_intermediate_size": None, "global_head_dim": 32}
_COMMON["rope_parameters"] = {
    SLIDING: {"rope_type": "default", "rope_theta": 50.0},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 900.0},
}
_LARGE = _COMMON | {"layer_types": [SLIDING, FULL] * 2, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
_LARGE |= {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"}
_EXPERTS = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 3, "moe_intermediate_size": 16}
_SMALL = {"layer_types": [SLIDING, SLIDING, *[FULL, SLIDING] * 2, FULL], "num_hidden_layers": 7}
_SMALL |= {"num_kv_shared_layers": 4, "use_double_wide_mlp": True, "hidden_size_per_layer_input": 12}
VARIANTS = {
    "gemma4": ("Gemma4", _LARGE | {"global_head_dim": 264}),  # like 31B, with heads that flash attention cannot take
    "gemma4_moe": ("Gemma4", _LARGE | _EXPERTS),  # like 26B-A4B
    "gemma4_small": ("Gemma4", _COMMON | _SMALL),  # like E2B
}
_TOWER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "use_clipped_linears": True}
TOWERS = {
    "vision_config": _TOWER
    | {"intermediate_size": 24, "num_key_value_heads": 2, "head_dim": 8, "patch_size": 2}
    | {"position_embedding_size": 16, "standardize": True},
    "audio_config": _TOWER | {"subsampling_conv_channels": [8, 4], "output_proj_dims": 24},
}
