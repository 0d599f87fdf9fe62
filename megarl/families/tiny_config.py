"""A tiny config of any family, for the doctor. It keeps the sizes that decide which GPU kernel runs."""

import math
from itertools import cycle, islice
from typing import Any

from megarl.config.models import LayoutSettings
from megarl.families.registry import FAMILIES

VOCAB = 259
HIDDEN = 128
WINDOW = 24
CONTEXT = 2048


def tiny_text_config(config: Any, layout: LayoutSettings) -> dict[str, Any]:
    """The fields of the language model in `config`, which is Transformers' object, shrunk to suit the layout.

    It hides nothing: grouped heads, fewer of them than ranks where that can be, an odd vocabulary and uneven stages.
    """
    family = FAMILIES[config.model_type]
    fields = config.get_text_config().to_dict()
    engine_tp = layout.rollout_tp or layout.tp
    ranks = math.lcm(layout.tp * layout.cp, engine_tp)
    heads = 2 * ranks
    experts = math.lcm(8, 2 * layout.ep, 1 if layout.rollout_dp == 1 else engine_tp * layout.rollout_dp)
    kinds = list(dict.fromkeys(family(config).get("layer_types") or ()))
    head_size = fields.get("head_dim") or fields["hidden_size"] // fields["num_attention_heads"]
    layers = max(layout.pp * layout.virtual_stages + 1, len(kinds))
    repeats_kv_heads = ranks in (2, 4, 8) and getattr(family(config).mixer(0), "engine_repeats_kv_heads", True)
    shrunk = {
        **{key: list(islice(cycle(kinds), layers)) for key in ("layer_types", "layers_block_type")},
        "mlp_layer_types": ["dense"] + ["sparse"] * (layers - 1),
        "sliding_window": WINDOW,
        "first_k_dense_replace": 1,
        "q_lora_rank": HIDDEN,
        "linear_num_key_heads": ranks,
        "linear_num_value_heads": 2 * ranks,
        "n_groups": ranks,
        "mamba_num_heads": 2 * ranks,
        "moe_latent_size": HIDDEN // 2,
        **dict.fromkeys(("num_experts_per_tok", "top_k_experts"), 2),
        "n_group": min(2, fields.get("n_group") or 1),
        "topk_group": 1,
        **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), experts),
        **dict.fromkeys(("intermediate_size", "shared_expert_intermediate_size"), 64 * ranks),
        "moe_shared_expert_intermediate_size": 64 * ranks,
        "moe_intermediate_size": ranks * (128 if ranks < 8 else 16),
    }
    fields |= {name: value for name, value in shrunk.items() if fields.get(name)}
    fields.pop("quantization_config", None)
    fields |= {
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads if "kv_lora_rank" in fields else 2 if repeats_kv_heads else ranks,
        "head_dim": head_size,
        "hidden_size": HIDDEN if family.reads_head_size else heads * head_size,
        "max_position_embeddings": max(CONTEXT, fields["max_position_embeddings"]),
        "vocab_size": VOCAB,
        "initializer_range": 0.05,
        "tie_word_embeddings": config.tie_word_embeddings,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id", "dtype")),
    }
    return fields | family(config).tiny_fields(fields)
