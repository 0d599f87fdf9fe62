"""The doctor's job: a tiny random model that suits the layout and hides nothing, with its data and reward."""

import json
import math
import string
from pathlib import Path
from typing import Any

from megarl.config.settings import Config

LAYOUT = ("tp", "pp", "ep", "rollout_tp", "virtual_stages")
VOCAB = 259
STEPS = 3


def write_subject(layout: Config, folder: Path) -> None:
    import torch
    import transformers
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

    from megarl.families.registry import SAMPLE_DENSE, SAMPLE_WITH_EXPERTS

    ranks = math.lcm(layout.tp, layout.rollout_tp)
    # Grouped heads, fewer of them than ranks where that can be, an odd vocabulary and uneven stages.
    shape: dict[str, Any] = {
        "num_attention_heads": 2 * ranks,
        "num_key_value_heads": 2 if ranks in (2, 4, 8) else ranks,
    }
    shape |= {"head_dim": 64, "hidden_size": 128, "intermediate_size": 64 * ranks, "vocab_size": VOCAB}
    shape |= {"num_hidden_layers": layout.pp * layout.virtual_stages + 1, "max_position_embeddings": 256}
    shape |= {"tie_word_embeddings": True, "initializer_range": 0.05, "eos_token_id": 0, "bos_token_id": None}
    torch.manual_seed(0)
    if layout.ep > 1:
        experts = {"num_experts": 2 * layout.ep, "num_experts_per_tok": 2, "moe_intermediate_size": 64 * ranks}
        config = transformers.AutoConfig.for_model(SAMPLE_WITH_EXPERTS, **shape, **experts)
    else:
        config = transformers.AutoConfig.for_model(SAMPLE_DENSE, **shape)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        if "norm" in name or "bias" in name:
            weight.data += 0.2 * torch.randn_like(weight)
        weight.data = weight.data.bfloat16().float()  # so that both dtypes start from the same weights
    model.save_pretrained(folder / "model")
    symbols = ["<end>", *string.ascii_letters, *string.digits]
    core = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Split(Regex("."), "isolated"), decoders.Fuse()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>").save_pretrained(folder / "model")
    # Longer than a block of vLLM's cache, and the same in every step, so that a stale cache would be used.
    prompts = [string.ascii_letters[start : start + length] for start, length in ((0, 37), (5, 18), (9, 1), (2, 49))]
    (folder / "data.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))


def job_settings(given: Config, folder: Path, dtype: str, steps: int, ranks: int) -> dict[str, Any]:
    settings = {name: getattr(given, name) for name in (*LAYOUT, "engine_options")}
    settings |= {"model": folder / "model", "data": folder / "data.jsonl", "out": folder / dtype, "dtype": dtype}
    settings |= {"reward": "megarl.commands.doctor.reward:varies", "steps": steps, "schedule_steps": STEPS}
    settings |= {"prompts_per_step": max(4, ranks // 2), "samples_per_prompt": 3, "temperature": 0.8}
    settings |= {"max_prompt_tokens": 64, "max_new_tokens": 13, "micro_batch_tokens": 96, "bucket_mib": 0.25}
    settings |= {"lr": 1e-3, "kl_coef": 0.1, "grad_clip": 0, "max_logprob_gap": 0, "recompute": "on"}
    settings |= {"timeout_minutes": 10, "save_timeout_minutes": 10}
    # The first start offloads everything, and the resumed one keeps the optimizer on the device.
    return settings | {"weight_offload": "all", "optimizer_offload": "on" if steps < STEPS else "off"}
