"""A PEFT adapter that a model folder holds, folded into the base weights as they are read."""

import json
import math
import re
from pathlib import Path
from typing import Any

import torch

from megarl.errors import UsageError, first_line
from megarl.families.architecture import Architecture
from megarl.families.model_weights import adapter_key
from megarl.families.weight_spec import SCORE
from megarl.weights.hf_files import HfFiles
from megarl.weights.layouts import Box
from megarl.weights.sources import Source, merge

CONFIG = "adapter_config.json"
PEFT_PREFIX = "base_model.model."
_MERGE_IT = "Merge it with PEFT's merge_and_unload(), save that model, and give its folder."
# With any of these set, the adapter is more than a low-rank product added to the stored weights.
_NOT_MERGEABLE = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "fan_in_fan_out", "layer_replication", "target_parameters"),
    *("trainable_token_indices", "alora_invocation_tokens", "arrow_config", "loftq_config", "megatron_config"),
)


def read_config(folder: Path, name: str) -> dict[str, Any]:
    try:
        config = dict(json.loads((folder / CONFIG).read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(f"{name}: cannot read its {CONFIG} ({first_line(error)}). Copy it again.") from None
    if (kind := config.get("peft_type")) != "LORA":
        raise UsageError(f"{name} holds a {kind} adapter, and only LoRA can be merged here. {_MERGE_IT}")
    options = [option for option in _NOT_MERGEABLE if config.get(option)]
    if config.get("init_lora_weights", True) not in (True, False, "gaussian", "eva", "orthogonal"):
        options.append(f"init_lora_weights {config['init_lora_weights']}")  # these also change the base
    if options:
        raise UsageError(f"{name} holds an adapter with {options[0]}, which cannot be merged here. {_MERGE_IT}")
    return config


def peft_name(arch: Architecture, key: str) -> str:
    return PEFT_PREFIX + arch.names.in_module(key)


class Adapted:
    def __init__(self, base: Source, folder: Path, name: str, arch: Architecture) -> None:
        self.base = base
        self.config = read_config(folder, name)
        self.files = HfFiles(folder, arch, "adapter_model")
        # PEFT's names, by those of the plain model.
        self.stored = {
            arch.names.stored(key.removeprefix(PEFT_PREFIX).replace(".base_layer.", ".")): key
            for key in self.files.tensors
        }
        self.tensors = dict(base.tensors)
        placed = set()
        for key, (shape, _) in base.tensors.items():
            pair = [adapter_key(key, "A"), adapter_key(key, "B")]
            if arch.tied and key in (arch.names.head, arch.names.embedding):
                continue  # PEFT would change one of the two and not the other
            if self._shape(key) == shape:
                placed.add(key)
            if (down := self._shape(pair[0])) and (self._shape(pair[1]), down[1:]) == ((shape[0], down[0]), shape[1:]):
                placed.update(pair)
        if left := sorted(self.stored.keys() - placed):
            ours = " If it is the adapter/ of megarl rm, give that run's folder instead." if SCORE in left else ""
            raise UsageError(
                f"{name} holds an adapter whose {left[0]} cannot be merged into its base. {_MERGE_IT}{ours}"
            )

    def _shape(self, key: str) -> tuple[int, ...]:
        return self.files.tensors[self.stored[key]].shape if key in self.stored else ()

    def _read(self, box: Box) -> torch.Tensor:
        return self.files.read(box._replace(key=self.stored[box.key]))

    def read(self, box: Box) -> torch.Tensor:
        values = self._read(box).to(self.tensors[box.key].dtype) if box.key in self.stored else self.base.read(box)
        down = adapter_key(box.key, "A")
        up = adapter_key(box.key, "B")
        if down == box.key or down not in self.stored:
            return values
        rank = self._shape(down)[0]
        left = self._read(Box(up, box.row, 0, box.rows, rank))
        right = self._read(Box(down, 0, box.col, rank, box.cols))
        return merge(values, left, right, self._scale(box.key.removesuffix(".weight"), rank))

    def _scale(self, module: str, rank: int) -> float:
        patterns = self.config.get("alpha_pattern") or {}
        own = (alpha for pattern, alpha in patterns.items() if re.match(rf"(.*\.)?({pattern})$", module))
        alpha = next(own, self.config.get("lora_alpha", 8))
        return alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)
