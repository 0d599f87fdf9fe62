"""A PEFT adapter that a model folder holds, folded into the base weights as they are read."""

import json
import math
import re
from pathlib import Path
from typing import Any

import torch

from megarl.errors import UsageError, first_line
from megarl.families.architecture import Architecture
from megarl.families.lora_weights import adapter_pair
from megarl.families.weight_spec import SCORE
from megarl.weights.hf_files import HfFiles
from megarl.weights.layouts import Box
from megarl.weights.peft_format import FromPeftFiles
from megarl.weights.sources import Source, merge, read_adapter

CONFIG = "adapter_config.json"
STEM = "adapter_model"
_MERGE_IT = "Merge it with PEFT's merge_and_unload(), save that model, and give its folder."
# With any of these set, the adapter is more than a low-rank product added to the stored weights.
_NOT_MERGEABLE = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "fan_in_fan_out", "layer_replication"),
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


class Adapted:
    def __init__(self, base: Source, folder: Path, name: str, arch: Architecture) -> None:
        self.base = base
        self.names = arch.names
        self.config = read_config(folder, name)
        self.files = HfFiles(folder, arch, STEM)
        self.adapter = FromPeftFiles(self.files, arch, self.config)
        self.tensors = dict(base.tensors)
        placed = set()
        for key, (shape, _) in base.tensors.items():
            if arch.tied and key in (arch.names.head, arch.names.embedding):
                continue  # PEFT would change one of the two and not the other
            if key in self.adapter.tensors and self.adapter.tensors[key].shape == shape:
                placed.add(key)
            if pair := adapter_pair(key, self.adapter.tensors):
                down, up = (self.adapter.tensors[half].shape for half in pair)
                if (up, down[1:]) == ((shape[0], down[0]), shape[1:]):
                    placed.update(pair)
        if left := sorted(self.adapter.tensors.keys() - placed):
            ours = " If it is the adapter/ of megarl rm, give that run's folder instead." if SCORE in left else ""
            raise UsageError(
                f"{name} holds an adapter whose {left[0]} cannot be merged into its base. {_MERGE_IT}{ours}"
            )

    def read(self, box: Box) -> torch.Tensor:
        source = self.adapter if box.key in self.adapter.tensors else self.base
        values = source.read(box).to(self.tensors[box.key].dtype)
        if not (pair := adapter_pair(box.key, self.adapter.tensors)):
            return values
        up, down = read_adapter(self.adapter, *pair, box)
        return merge(values, up, down, self._scale(box.key, pair[0], len(down)))

    def _scale(self, key: str, down_key: str, rank: int) -> float:
        """PEFT looks for a pattern that ends the path of the module, or of the parameter if that was the target."""
        paths = [self.adapter.parameters.get(down_key) or key.removesuffix(".weight")]
        paths.append(self.names.in_module(paths[0]))
        if key.endswith(tuple(f".{target}" for target in self.config.get("target_parameters") or ())):
            paths.append(self.names.in_module(key))
        patterns = self.config.get("alpha_pattern") or {}
        own = (patterns[p] for p in patterns if any(re.match(rf"(.*\.)?({p})$", path) for path in paths))
        alpha = next(own, self.config.get("lora_alpha", 8))
        return alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)
