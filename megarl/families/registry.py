"""The supported families."""

from typing import Any

from megarl.errors import UsageError
from megarl.families.architecture import Architecture
from megarl.families.family import Family
from megarl.families.granite import Granite
from megarl.families.llama import Llama
from megarl.families.mistral import Mistral
from megarl.families.mixtral import Mixtral
from megarl.families.qwen2 import Qwen2
from megarl.families.qwen3 import Qwen3
from megarl.families.qwen3_moe import Qwen3Moe

FAMILIES: dict[str, type[Family]] = {
    family.model_type: family for family in (Llama, Mistral, Qwen2, Qwen3, Qwen3Moe, Mixtral, Granite)
}


def describe(config: Any, name: str) -> Architecture:
    """`config` is Transformers' config object, and `name` is what the user called the model."""
    if config.model_type not in FAMILIES:
        raise UsageError(f"{name} is a {config.model_type} model. Supported: {', '.join(FAMILIES)}.")
    family = FAMILIES[config.model_type](config)
    if refusals := family.refusals():
        raise UsageError(*(f"{name}: {refusal}" for refusal in refusals))
    return family.architecture()
