"""Small random models that hide nothing: grouped heads, an odd vocabulary, a head size of their own, random norms."""

import json
import string

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors

from tests.support import gemma4

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}"
    "{% if not loop.last or add_generation_prompt %}"
    "|{% endif %}{% endfor %}{% if add_generation_prompt %}{{ opener | default('a') }}:{% endif %}"
)
LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "rope_theta": 1000.0}
BIASED = {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 16, "first_k_dense_replace": 1}
BIASED |= {"n_shared_experts": 2, "routed_scaling_factor": 1.7, "rms_norm_eps": 1e-3}
LATENT = {"q_lora_rank": 20, "kv_lora_rank": 12, "qk_rope_head_dim": 8, "qk_nope_head_dim": 10, "v_head_dim": 14}
DELTA = {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "linear_key_head_dim": 6, "linear_value_head_dim": 10}
DELTA["layer_types"] = ["linear_attention", "full_attention", "linear_attention", "linear_attention"]
DELTA["rope_parameters"] = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5}
VARIANTS = {
    **gemma4.VARIANTS,
    "gemma3": (
        "Gemma3",
        {
            "layer_types": ["sliding_attention", "sliding_attention", "full_attention", "sliding_attention"],
            "sliding_window": 5,
            "query_pre_attn_scalar": 7,
            "rope_parameters": {
                "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
                "full_attention": {"rope_type": "linear", "factor": 4.0, "rope_theta": 900.0},
            },
        },
    ),
    "glm4_moe": ("Glm4Moe", BIASED | {"attention_bias": True, "use_qk_norm": True}),
    "deepseek_v3": (
        "DeepseekV3",
        BIASED
        | LATENT
        | {"n_group": 4, "topk_group": 2, "num_key_value_heads": 8, "head_dim": 8}
        | {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.2}},
    ),
    "qwen3_5": ("Qwen3_5", DELTA | {"tie_word_embeddings": True}),
    "qwen3_5_moe": (
        "Qwen3_5Moe",
        DELTA
        | {
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 16,
            "shared_expert_intermediate_size": 24,
        },
    ),
    "llama": (
        "Llama",
        {
            "tie_word_embeddings": True,
            "rope_parameters": LLAMA3 | {"original_max_position_embeddings": 16, "rope_theta": 500.0},
        },
    ),
    "mistral": ("Mistral", {"sliding_window": 7, "rms_norm_eps": 1e-2}),
    "qwen2": ("Qwen2", {"rope_parameters": YARN}),
    "qwen3": (
        "Qwen3",
        {"tie_word_embeddings": True, "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 100.0}},
    ),
    "qwen3_moe": (
        "Qwen3Moe",
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": False},
    ),
    "granite": (
        "Granite",
        {"embedding_multiplier": 3.0, "attention_multiplier": 0.4, "residual_multiplier": 0.6, "logits_scaling": 2.0},
    ),
    "mixtral": ("Mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    # These have the keys of their published configs, some of which Transformers reads only as older spellings.
    "glm4_moe_lite": (
        "Glm4MoeLite",
        BIASED
        | LATENT
        | {"v_head_dim": 18, "num_key_value_heads": 8, "head_dim": 8, "rope_theta": 100.0, "rope_scaling": None}
        | {"partial_rotary_factor": 1.0, "topk_method": "noaux_tc", "num_nextn_predict_layers": 1},
    ),
    "qwen3_next": (
        "Qwen3Next",
        {name: value for name, value in DELTA.items() if name.startswith("linear")}
        | {"full_attention_interval": 3, "partial_rotary_factor": 0.5, "rope_theta": 100.0, "rope_scaling": None}
        | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "norm_topk_prob": False}
        | {"shared_expert_intermediate_size": 24, "use_sliding_window": False},
    ),
    "minimax_m2": (
        "MiniMaxM2",
        {"num_local_experts": 8, "num_experts_per_tok": 3, "intermediate_size": 16, "shared_intermediate_size": 0}
        | {"rotary_dim": 8, "rope_theta": 100, "use_qk_norm": True, "qk_norm_type": "per_layer"}
        | {"scoring_func": "sigmoid", "use_routing_bias": True, "attn_type_list": [1] * 4, "sliding_window": None}
        | {"use_mtp": True, "num_mtp_modules": 3, "mtp_transformer_layers": 1, "tie_word_embeddings": True},
    ),
    "olmo3": (
        "Olmo3",
        {"layer_types": ["sliding_attention", "sliding_attention", "full_attention", "sliding_attention"]}
        | {"sliding_window": 5, "rope_theta": 500000, "rope_scaling": YARN | {"attention_factor": 1.2}},
    ),
    "nemotron_h": (
        "NemotronH",
        {"hybrid_override_pattern": "MEM*-EM", "num_hidden_layers": 7, "layer_norm_epsilon": 1e-3, "chunk_size": 16}
        | {"mamba_num_heads": 8, "mamba_head_dim": 10, "n_groups": 4, "ssm_state_size": 6, "conv_kernel": 4}
        | {"time_step_min": 0.2, "time_step_max": 2.0, "time_step_limit": [0.0, 1e30]}  # so that the states matter
        | {"n_routed_experts": 8, "num_experts_per_tok": 3, "routed_scaling_factor": 1.7, "n_shared_experts": 1}
        | {"moe_intermediate_size": 16, "moe_shared_expert_intermediate_size": 24, "mlp_hidden_act": "relu2"}
        | {"norm_eps": 1e-5, "rope_theta": 10000, "partial_rotary_factor": 1.0, "sliding_window": None},  # unused
    ),
    "gpt_oss": (
        "GptOss",
        {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 5, "swiglu_limit": 7.0}
        | {"num_local_experts": 4, "num_experts_per_tok": 2, "experts_per_token": 2, "initial_context_length": 32}
        | {
            "hidden_size": 64,
            "rope_theta": 1000,
            "attention_bias": True,
        }  # whose down_proj is square, as it is published
        | {"rope_scaling": YARN | {"beta_fast": 4.0, "beta_slow": 1.0, "truncate": False}},
    ),
}
DENSE = ("llama", "mistral", "qwen2", "qwen3")
NEWER = ("gemma3", "glm4_moe", "deepseek_v3", "qwen3_5", "qwen3_5_moe")
NEWEST = ("glm4_moe_lite", "qwen3_next", "minimax_m2", "olmo3", "gpt_oss", "nemotron_h", *gemma4.VARIANTS)
SLOW_NEWEST = [pytest.param(family, marks=pytest.mark.slow) for family in NEWEST]


def has_experts(family):
    return bool({"num_experts_per_tok", "top_k_experts"} & VARIANTS[family][1].keys())


def tokenizer(template=TEMPLATE):
    """One token for each character. The models' vocabulary is larger."""
    symbols = ["<pad>", "<s>", "</s>", "<end>", *string.printable[:97]]
    core = Tokenizer(models.WordLevel({symbol: number for number, symbol in enumerate(symbols)}, unk_token="<pad>"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Split(Regex("[\\s\\S]"), "isolated"), decoders.Fuse()
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "extra_special_tokens": ["<end>"]}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **special)


def config(family, **changes):
    name, options = VARIANTS[family]
    shape = {"vocab_size": 131, "hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 4, "head_dim": 16}
    shape |= {"num_attention_heads": 8, "num_key_value_heads": 2, "max_position_embeddings": 128, "pad_token_id": None}
    shape |= {"initializer_range": 0.1, "bos_token_id": 1, "eos_token_id": 2}
    return getattr(transformers, f"{name}ForCausalLM").config_class(**json.loads(json.dumps(shape | options | changes)))


def save(folder, family, head="CausalLM", seed=0, **changes):
    torch.manual_seed(seed)
    model = getattr(transformers, f"{VARIANTS[family][0]}For{head}")(config(family, **changes))
    return keep(model, folder)


def keep(model, folder):
    for name, weight in model.named_parameters():
        if "norm" in name or "bias" in name or name.endswith(".D"):
            weight.data += 0.3 * torch.randn_like(weight)
        if name.endswith(("gate_up_proj_bias", "sinks")):  # so that the clamps act, and the sinks take a share
            weight.data += (4 if "bias" in name else 1) * torch.randn_like(weight)
        if "A_log" in name:  # states that last
            weight.data -= 4
        if name.endswith((".router.scale", ".per_expert_scale")):
            weight.data *= (7 if name.endswith(".scale") else 1) * (1 + 0.3 * torch.randn_like(weight))
        if name.endswith("k_norm.weight") and model.config.model_type.startswith("gemma4"):  # it scales the scores
            weight.data *= len(weight) ** -0.5
    for name, bias in model.named_buffers():
        if name.endswith("layer_scalar"):
            bias.uniform_(0.5, 1.5)
        if "correction_bias" in name:  # as in real models, too large for bfloat16 to keep their differences
            bias += 9 + 0.1 * torch.randn_like(bias)
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    # A second end token, and sampling settings that must have no effect.
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 3], "do_sample": True, "top_k": 2}))
    return folder


def with_tower(folder, family):
    """The family's checkpoint with a vision tower, and for Qwen3.5 a head for several tokens, as they are released."""
    text, name = config(family), VARIANTS[family][0]
    vision = {"hidden_size": 16, "intermediate_size": 24, "patch_size": 2}
    if family == "gemma3":
        vision |= {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 4}
    else:
        vision |= {"depth": 1, "num_heads": 2, "out_hidden_size": 48, "num_position_embeddings": 16}
    kind = getattr(transformers, f"{name}ForConditionalGeneration")
    whole = kind.config_class(text_config=text, vision_config=vision, tie_word_embeddings=text.tie_word_embeddings)
    torch.manual_seed(0)
    keep(kind(whole), folder)
    if family != "gemma3":
        add_tensors(
            folder, {"mtp.fc.weight": torch.randn(5, 3).bfloat16(), "mtp.experts.down_proj": torch.randn(2, 3, 4)}
        )
    return folder


def add_tensors(folder, tensors):
    save_file(load_file(folder / "model.safetensors") | tensors, folder / "model.safetensors", {"format": "pt"})


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
