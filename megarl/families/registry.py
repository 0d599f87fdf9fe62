"""The supported families."""

from pathlib import Path
from typing import Any

from megarl.errors import UsageError
from megarl.families.architecture import Architecture
from megarl.families.deepseek_v3 import DeepseekV3
from megarl.families.family import Family
from megarl.families.gemma3 import Gemma3
from megarl.families.gemma4 import Gemma4
from megarl.families.glm4_moe import Glm4Moe
from megarl.families.glm4_moe_lite import Glm4MoeLite
from megarl.families.gpt_oss import GptOss
from megarl.families.granite import Granite
from megarl.families.idefics3 import Idefics3
from megarl.families.llama import Llama
from megarl.families.minimax_m2 import MiniMaxM2
from megarl.families.mistral import Mistral
from megarl.families.mixtral import Mixtral
from megarl.families.nemotron_h import NemotronH
from megarl.families.olmo3 import Olmo3
from megarl.families.qwen2 import Qwen2
from megarl.families.qwen3 import Qwen3
from megarl.families.qwen3_5 import Qwen35, Qwen35Moe
from megarl.families.qwen3_moe import Qwen3Moe
from megarl.families.qwen3_next import Qwen3Next
from megarl.families.qwen3_vl_moe import Qwen3VlMoe
from megarl.families.qwen_vl import Qwen3Vl, Qwen25Vl

_DENSE = (Llama, Mistral, Qwen2, Qwen3, Granite, Gemma3, Gemma4, Olmo3, Qwen35, Idefics3, Qwen25Vl, Qwen3Vl)
_WITH_EXPERTS = (
    Qwen3Moe,
    Mixtral,
    Glm4Moe,
    Glm4MoeLite,
    DeepseekV3,
    MiniMaxM2,
    Qwen3Next,
    Qwen35Moe,
    Qwen3VlMoe,
    GptOss,
    NemotronH,
)
FAMILIES: dict[str, type[Family]] = {
    name: family for family in (*_DENSE, *_WITH_EXPERTS) for name in (family.model_type, *family.other_types)
}
# Given a tekken.json, as Mistral's own folders hold, Transformers would take another library and give other ids.
TOKENIZER_OPTIONS = {"mistral_format": False}
# For the doctor's tiny model, without experts and with them.
SAMPLE_DENSE = Qwen2.model_type
SAMPLE_WITH_EXPERTS = Qwen3Moe.model_type


def read_config(folder: Path) -> Any:
    """Transformers' config object. A type that only its makers' own code knows is read as its family's."""
    from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

    stored, _ = PreTrainedConfig.get_config_dict(folder)
    if (name := stored.get("model_type")) in FAMILIES and name not in CONFIG_MAPPING:
        known = FAMILIES[name].model_type
        return CONFIG_MAPPING[known].from_dict(stored | {"model_type": known})
    return AutoConfig.from_pretrained(folder, trust_remote_code=False)


def describe(config: Any, name: str) -> Architecture:
    """Returns the architecture of Transformers' config object. `name` is what the user called the model."""
    if config.model_type not in FAMILIES:
        raise UsageError(f"{name} is a {config.model_type} model. Supported: {', '.join(FAMILIES)}.")
    family = FAMILIES[config.model_type](config)
    if refusals := family.refusals():
        raise UsageError(*(f"{name}: {refusal}" for refusal in refusals))
    return family.architecture()
