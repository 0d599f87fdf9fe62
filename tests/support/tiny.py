"""Small random models that hide nothing: grouped heads, an odd vocabulary, a head size of their own, random norms."""

import json
import string

import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}"
    "{% if not loop.last or add_generation_prompt %}"
    "|{% endif %}{% endfor %}{% if add_generation_prompt %}{{ opener | default('a') }}:{% endif %}"
)
LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "rope_theta": 1000.0}
VARIANTS = {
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
}
DENSE = ("llama", "mistral", "qwen2", "qwen3")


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
    return getattr(transformers, f"{name}Config")(**json.loads(json.dumps(shape | options | changes)))


def save(folder, family, head="CausalLM", seed=0, **changes):
    torch.manual_seed(seed)
    model = getattr(transformers, f"{VARIANTS[family][0]}For{head}")(config(family, **changes))
    for name, weight in model.named_parameters():
        if "norm" in name or "bias" in name:
            weight.data += 0.3 * torch.randn_like(weight)
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    # A second end token, and sampling settings that must have no effect.
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 3], "do_sample": True, "top_k": 2}))
    return folder


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
