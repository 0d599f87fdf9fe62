"""Rotary position embeddings, as a config describes them."""

import json
from dataclasses import dataclass, field
from typing import Any

import torch

ROPE_TYPES = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True)
class Rope:
    head_size: int
    parameters: str  # as JSON, so that blocks with equal ropes share their tables
    hf_config: Any = field(compare=False, repr=False)

    @classmethod
    def of(cls, config: Any, head_size: int) -> "Rope":
        return cls(head_size, json.dumps(config.rope_parameters, sort_keys=True), config)

    def frequencies(self) -> tuple[torch.Tensor, float]:
        """[head size / 2] angles for each position, and the factor on cos and sin."""
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        rope = json.loads(self.parameters)
        if rope["rope_type"] == "default":
            return 1.0 / rope["rope_theta"] ** (torch.arange(0, self.head_size, 2).float() / self.head_size), 1.0
        return ROPE_INIT_FUNCTIONS[rope["rope_type"]](self.hf_config)
