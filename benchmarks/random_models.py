"""Models with random weights and one token a letter, which need no network."""

import random
import string
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models

_SMALL = {"hidden_size": 512, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 64, "vocab_size": 8192}
_EXPERTS = {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 192, "norm_topk_prob": True}


def dense(layers: int) -> Any:
    return transformers.Qwen3Config(num_hidden_layers=layers, intermediate_size=1536, **_SMALL)


def with_experts(layers: int) -> Any:
    return transformers.Qwen3MoeConfig(num_hidden_layers=layers, **_SMALL, **_EXPERTS)


def write_model(folder: Path, config: Any) -> int:
    """Returns the number of its parameters."""
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    symbols = ["<end>", *string.ascii_letters]
    symbols += [f"<{number}>" for number in range(len(symbols), config.vocab_size)]
    core = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(symbols)}, []))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", pad_token="<end>")
    tokenizer.save_pretrained(folder)
    return model.num_parameters()


def texts(lengths: list[int]) -> list[str]:
    rng = random.Random(0)
    return ["".join(rng.choices(string.ascii_letters, k=length)) for length in lengths]
