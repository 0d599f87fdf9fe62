"""The doctor's oracle: one plain Transformers model on the host, in float32, with GRPO's loss written out."""

import statistics
from pathlib import Path
from typing import Any, NamedTuple

import torch

Tensors = dict[str, torch.Tensor]  # by Hugging Face name, with one for each expert


class Drawn(NamedTuple):
    group: int
    prompt: list[int]
    response: list[int]
    reward: float
    engine_logprobs: torch.Tensor


class Plain:
    def __init__(self, folder: Path, temperature: float) -> None:
        from transformers import AutoModelForCausalLM

        self.temperature = temperature
        self.model: Any = AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, experts_implementation="eager"
        )

    def tensors(self, part: str = "data") -> Tensors:
        """Views of the weights, or of their `grad`."""
        found = {}
        for name, parameter in self.model.named_parameters():
            block, _, last = name.rpartition(".")
            stacked = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}.get(last)
            if not stacked:
                found[name] = getattr(parameter, part)
                continue
            for expert, matrices in enumerate(getattr(parameter, part)):
                for projection, rows in zip(stacked, matrices.chunk(len(stacked)), strict=True):
                    found[f"{block}.{expert}.{projection}.weight"] = rows
        return found

    def load(self, weights: Tensors) -> None:
        for name, own in self.tensors().items():
            own.copy_(weights[name].view_as(own))

    def logprobs(self, sample: Drawn) -> torch.Tensor:
        logits = self.model(input_ids=torch.tensor([sample.prompt + sample.response])).logits[0]
        everything = (logits[len(sample.prompt) - 1 : -1] / self.temperature).log_softmax(-1)
        return everything[range(len(everything)), sample.response]

    def gradient(self, samples: list[Drawn], reference: "Plain", kl_coef: float) -> Tensors:
        """Of Shao et al.'s loss at the weights that drew the samples, averaged over tokens."""
        for parameter in self.model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        tokens = sum(len(sample.response) for sample in samples)
        for sample in samples:
            rewards = [other.reward for other in samples if other.group == sample.group]
            advantage = (sample.reward - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-6)
            logprobs = self.logprobs(sample)
            distance = reference.logprobs(sample).detach() - logprobs
            ((kl_coef * (distance.exp() - distance - 1) - advantage * logprobs).sum() / tokens).backward()
        return self.tensors("grad")
