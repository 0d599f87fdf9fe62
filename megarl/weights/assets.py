"""The small files that go with a model's weights."""

import json
import shutil
from pathlib import Path
from typing import Any

from megarl.families.architecture import Architecture
from megarl.weights.model_files import ASSETS, ModelFiles

PEFT_PREFIX = "base_model.model."


def copy_assets(source: Path, destination: Path) -> None:
    for file in {file for pattern in ASSETS for file in source.glob(pattern) if file.is_file()}:
        (destination / file.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, destination / file.relative_to(source))


def write_assets(files: ModelFiles, arch: Architecture, dtype: str, template: str | None, destination: Path) -> None:
    """The source's own files, with the config brought in line with the trained weights."""
    copy_assets(files.folder, destination)
    config = json.loads((destination / "config.json").read_bytes())
    config |= {name: dtype for name in ("dtype", "torch_dtype") if name == "dtype" or name in config}
    if arch.value_head:
        labels = {"id2label": {"0": "value"}, "label2id": {"value": 0}, "classifier_dropout": 0.0}
        config |= {"architectures": [f"{arch.class_prefix}ForTokenClassification"], **labels}
        config.pop("num_labels", None)
    (destination / "config.json").write_text(json.dumps(config, indent=2))
    if template:
        (destination / "chat_template.jinja").write_text(template, encoding="utf-8")


def adapter_config(files: ModelFiles, arch: Architecture) -> dict[str, Any]:
    assert arch.lora
    path = Path(files.name).expanduser()
    return {
        "peft_type": "LORA",
        "task_type": "TOKEN_CLS" if arch.value_head else "CAUSAL_LM",
        "base_model_name_or_path": str(path.resolve()) if path.exists() else files.name,
        "r": arch.lora.rank,
        "lora_alpha": arch.lora.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": list(arch.lora.targets),
    }
