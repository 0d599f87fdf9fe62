"""The small files that go with a model's weights."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

from megarl.families.architecture import Architecture
from megarl.families.family import fp8_block
from megarl.weights.model_files import ASSETS, CONFIGS, PROCESSOR, ModelFiles


def copy_assets(files: ModelFiles, destination: Path) -> None:
    for pattern in ASSETS:
        source = files.folder if pattern in (*CONFIGS, *PROCESSOR) else files.tokenizer_folder
        for file in filter(Path.is_file, source.glob(pattern)):
            (destination / file.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, destination / file.relative_to(source))
    if fp8_block(files.config):  # its weights were read into bfloat16
        config = json.loads((destination / "config.json").read_bytes())
        del config["quantization_config"]
        (destination / "config.json").write_text(json.dumps(config, indent=2))


def write_assets(
    files: ModelFiles, arch: Architecture, dtype: str, template: str | None, end_tokens: list[int], destination: Path
) -> None:
    """The source's own files, brought in line with the trained weights and with what ended a response."""
    copy_assets(files, destination)
    config = json.loads((destination / "config.json").read_bytes())
    for part in (config, config.get("text_config", {})):
        part |= {name: dtype for name in ("dtype", "torch_dtype") if name == "dtype" or name in part}
    config |= dict(arch.engine_config)
    if arch.value_head:
        labels = {"id2label": {"0": "value"}, "label2id": {"value": 0}, "classifier_dropout": 0.0}
        config |= {"architectures": [f"{arch.class_prefix}ForTokenClassification"], **labels}
        for name in ("num_labels", "value_head_prefix"):
            config.pop(name, None)
    else:
        _declare_end_tokens(destination / "generation_config.json", config, end_tokens)
    (destination / "config.json").write_text(json.dumps(config, indent=2))
    if template:
        (destination / "chat_template.jinja").write_text(template, encoding="utf-8")


def _declare_end_tokens(path: Path, config: dict[str, Any], end_tokens: list[int]) -> None:
    generation = {name: config.get(name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    if path.exists():
        generation = json.loads(path.read_bytes())
    declared = generation.get("eos_token_id")
    declared = [token for token in (declared if isinstance(declared, list) else [declared]) if token is not None]
    if missing := [token for token in end_tokens if token not in declared]:
        path.write_text(json.dumps(generation | {"eos_token_id": declared + missing}, indent=2))


def adapter_config(files: ModelFiles, arch: Architecture) -> dict[str, Any]:
    assert arch.lora
    return {
        "peft_type": "LORA",
        "task_type": "TOKEN_CLS" if arch.value_head else "CAUSAL_LM",
        "base_model_name_or_path": files.lasting_name,
        "r": arch.lora.rank,
        "lora_alpha": arch.lora.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": _targets(arch),
    } | ({"modules_to_save": list(arch.vision.modules)} if arch.vision and arch.vision.trained else {})


def _targets(arch: Architecture) -> list[str] | str:
    """PEFT would also find the plain names in a vision tower, so such a model gets a pattern."""
    assert arch.lora
    if not arch.names.modules and arch.names.body == "model.":
        return list(arch.lora.targets)
    layers = re.escape(arch.names.in_module(arch.names.body + "layers."))
    return rf"{layers}\d+\..*\.({'|'.join(arch.lora.targets)})"
