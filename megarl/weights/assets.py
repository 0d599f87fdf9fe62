"""The small files that go with a model's weights."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from megarl.families.architecture import Architecture
from megarl.families.family import is_dequantised
from megarl.weights import peft_format, stacked_experts
from megarl.weights.hf_filenames import ASSETS, CONFIGS, PROCESSOR
from megarl.weights.model_files import ModelFiles

REWARD_FORMAT = "megarl_reward_format"  # in a config: the text that megarl trained this reward model on


def copy_assets(files: ModelFiles, destination: Path) -> None:
    for pattern in ASSETS:
        source = files.folder if pattern in (*CONFIGS, *PROCESSOR) else files.tokenizer_folder
        for file in filter(Path.is_file, source.glob(pattern)):
            (destination / file.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, destination / file.relative_to(source))
    if files.tokenizer_folder != files.folder and files.processor_template:  # an adapter's files hold another
        set_chat_template(destination, files.processor_template)
    with _editing(destination / "config.json") as config:
        if is_dequantised(files.config):
            del config["quantization_config"]
        if config.get("model_type") == files.config.model_type:  # Transformers knows it, and its code is not copied
            config.pop("auto_map", None)


def write_assets(
    files: ModelFiles,
    arch: Architecture,
    dtype: str,
    template: str | None,
    end_tokens: list[int],
    destination: Path,
    max_pixels: int = 0,
) -> None:
    """Writes the source's small files, brought in line with the trained weights and with what ended a response."""
    copy_assets(files, destination)
    config = json.loads((destination / "config.json").read_bytes())
    for part in (config, config.get("text_config", {})):
        part |= {name: dtype for name in ("dtype", "torch_dtype") if name == "dtype" or name in part}
    config.get("text_config", config).update(arch.engine_config)
    if arch.value_head:
        labels = {"id2label": {"0": "value"}, "label2id": {"value": 0}, "classifier_dropout": 0.0}
        config |= {"architectures": [f"{arch.class_prefix}ForTokenClassification"], **labels}
        for name in ("num_labels", "value_head_prefix", REWARD_FORMAT):
            config.pop(name, None)
    else:
        _declare_end_tokens(destination / "generation_config.json", config, end_tokens)
    (destination / "config.json").write_text(json.dumps(config, indent=2))
    if template:
        set_chat_template(destination, template)
    set_max_pixels(files, destination, max_pixels)


def record_stacking(files: ModelFiles, folder: Path) -> None:
    """Notes in a checkpoint's folder how the model's experts were stacked, which the checkpoint's tensors are not."""
    if files.stacking:
        (folder / stacked_experts.RECORD).write_text(json.dumps(files.stacking))


def declare_reward_model(folder: Path, files: ModelFiles, fields: dict[str, Any]) -> None:
    """Makes a value model's config that of a sequence classifier with one label, and adds the `fields`."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES as CLASSES

    name = CLASSES.get(files.config.model_type, f"{files.architecture.class_prefix}ForSequenceClassification")
    with _editing(folder / "config.json") as config:
        config |= {"architectures": [name], "id2label": {"0": "reward"}, "label2id": {"reward": 0}} | fields
        config.get("text_config", {}).update(pad_token_id=fields["pad_token_id"])


def set_chat_template(folder: Path, template: str) -> None:
    """Makes `template` the folder's only one. A processor, or a chat with tools, would prefer some of the others."""
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    (folder / "chat_template.json").unlink(missing_ok=True)
    shutil.rmtree(folder / "additional_chat_templates", ignore_errors=True)
    for name in ("tokenizer_config.json", *PROCESSOR):
        with _editing(folder / name) as config:
            config.pop("chat_template", None)


def set_max_pixels(files: ModelFiles, folder: Path, max_pixels: int) -> None:
    """Makes the folder's processor scale images as --max-pixels does."""
    if not max_pixels or not (vision := files.architecture.vision) or not files.has_processor:
        return
    options = vision.processing(files.processor.image_processor, max_pixels)
    with _editing(folder / "preprocessor_config.json") as own, _editing(folder / "processor_config.json") as whole:
        for config in filter(None, (own, whole.get("image_processor"))):
            config.update(options)
            for older, edge in (("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge")):
                if older in config:  # these older names outrank `size`
                    config[older] = options["size"][edge]


@contextmanager
def _editing(path: Path) -> Iterator[dict[str, Any]]:
    """A JSON file's object, or an empty one if there is no such file. It is written back only if it was changed."""
    stored = path.read_bytes() if path.exists() else b"{}"
    config = json.loads(stored)
    yield config
    if config != json.loads(stored):
        path.write_text(json.dumps(config, indent=2))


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
        "task_type": "SEQ_CLS" if arch.scores_sequences else "TOKEN_CLS" if arch.value_head else "CAUSAL_LM",
        "base_model_name_or_path": files.lasting_name,
        "revision": files.snapshot.commit if files.snapshot else None,
        "r": arch.lora.rank,
        "lora_alpha": arch.lora.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        **peft_format.targets(arch),
    } | ({"modules_to_save": list(arch.vision.modules)} if arch.vision and arch.vision.trained else {})
