"""The files of a Hugging Face model folder, and which of them a given folder has."""

from pathlib import Path

from megarl.errors import UsageError
from megarl.weights.hf_files import weight_files

CONFIGS = ("config.json", "generation_config.json")
PROCESSOR = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
# Those, the tokenizer and its chat templates.
ASSETS = (
    *(*CONFIGS, "tokenizer*", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.*", "merges.txt", "*.model", "tekken.json", "chat_template.*", "additional_chat_templates/*"),
    *PROCESSOR,
)
WEIGHTS = ("model*.safetensors*", "pytorch_model*.bin*")  # in order of preference


def has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in ("tokenizer.json", "vocab.*", "*.model", "tekken.json"))


def has_weights(folder: Path, stem: str = "model") -> bool:
    try:
        return bool(weight_files(folder, stem))
    except UsageError:
        return False
