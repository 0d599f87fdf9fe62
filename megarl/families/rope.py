"""Rotary position embeddings, as a config describes them."""

import json
from dataclasses import dataclass, field
from typing import Any

import torch

ROPE_TYPES = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True)
class Rope:
    size: int  # how much of each head is rotated, from its start
    parameters: str  # as JSON, so that blocks with equal ropes share their tables
    hf_config: Any = field(compare=False, repr=False)
    layer_type: str | None = field(default=None, compare=False)  # where the config has a rope for each
    axes: tuple[int, ...] = ()  # for each frequency, which of an image's three positions it turns with

    @classmethod
    def of(cls, config: Any, head_size: int, layer_type: str | None = None) -> "Rope":
        rope = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
        # Proportional rope spans the whole head, and gives the part that does not turn the frequency 0.
        size = int(head_size * (1 if rope["rope_type"] == "proportional" else rope.get("partial_rotary_factor", 1)))
        return cls(size, json.dumps(rope, sort_keys=True), config, layer_type)

    def frequencies(self) -> tuple[torch.Tensor, float]:
        """[size / 2] angles for each position, and the factor on cos and sin."""
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        rope = json.loads(self.parameters)
        if rope["rope_type"] == "default":
            return 1.0 / rope["rope_theta"] ** (torch.arange(0, self.size, 2).float() / self.size), 1.0
        return ROPE_INIT_FUNCTIONS[rope["rope_type"]](self.hf_config, layer_type=self.layer_type)


NO_ROPE = Rope(0, json.dumps({"rope_type": "default", "rope_theta": 1.0}), None)
