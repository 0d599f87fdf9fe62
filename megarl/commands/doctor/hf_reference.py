"""The doctor's oracle: plain Transformers models on the host, in float32, with GRPO's and PPO's losses written out."""

import copy
import statistics
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from megarl.families.architecture import Architecture
from megarl.families.lora_weights import adapter_pair
from megarl.families.model_weights import model_weights, shapes
from megarl.families.weight_spec import SCORE, SCORE_BIAS
from megarl.weights import stacked_experts
from megarl.weights.peft_format import ExpertStack, expert_stacks

Tensors = dict[str, torch.Tensor]  # by Hugging Face name, with one for each expert


class Continuation(NamedTuple):
    prompt: list[int]
    images: list[Any]
    ids: list[int]


class Response(NamedTuple):
    group: int
    prompt: list[int]
    images: list[Any]
    ids: list[int]
    reward: float
    engine_logprobs: torch.Tensor
    is_fresh: torch.Tensor  # for each token, whether this step's weights sampled it
    routes: torch.Tensor | None = None  # [tokens, layers, experts a token], if the policy is to replay older weights'


class _ReplayingRoutes(TorchFunctionMode):
    """Inside it, each layer's router takes the given experts in place of its best ones, where they are known."""

    def __init__(self, routes: torch.Tensor, experts: int) -> None:
        super().__init__()
        self.layers = iter(routes.long().unbind(1))
        self.scores_shape = (len(routes), experts)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function is not torch.topk or args[0].shape != self.scores_shape:
            return result
        given = next(self.layers)
        chosen = torch.where(given >= 0, given, result.indices)
        return args[0].gather(1, chosen), chosen


class HfModel:
    """The model in `folder`, with the adapters and the value head that `arch` has. Those begin as zeros."""

    def __init__(self, folder: Path, arch: Architecture, temperature: float = 1.0) -> None:
        import transformers

        has_tower = hasattr(transformers.AutoConfig.from_pretrained(folder), "vision_config")
        kind = transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
        self.model: Any = kind.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
        self.processor: Any = transformers.AutoProcessor.from_pretrained(folder) if arch.vision else None
        self.arch = arch
        self.temperature = temperature
        self.shapes = shapes(model_weights(arch))
        added = (key for key in self.shapes if ".lora_" in key or key in (SCORE, SCORE_BIAS))
        self.added = {key: torch.zeros(self.shapes[key], requires_grad=True) for key in added}
        routed = expert_stacks(arch)
        for key in self.shapes:
            if (pair := adapter_pair(key, self.added)) and key.rsplit(".", 3)[0] not in routed:
                self._module(key.removesuffix(".weight")).register_forward_hook(partial(self._add_adapter, pair))
        for path, stacks in routed.items():
            if adapted := [stack for stack in stacks if stack.down_key(0) in self.added]:
                experts = self._module(path)
                experts.forward = partial(self._adapted_experts, copy.copy(experts), adapted)

    def _module(self, path: str) -> Any:
        return self.model.get_submodule(self.arch.names.in_module(path))

    def _add_adapter(
        self, pair: tuple[str, str], _: Any, inputs: tuple[torch.Tensor], output: torch.Tensor
    ) -> torch.Tensor:
        assert self.arch.lora
        down, up = (self.added[key] for key in pair)
        return output + self.arch.lora.scale * inputs[0] @ down.T @ up.T

    def _adapted_experts(self, plain: Any, stacks: list[ExpertStack], *args: Any, **kwargs: Any) -> torch.Tensor:
        """Runs Transformers' experts on their weights plus the adapters' products."""
        assert self.arch.lora
        weights = {}
        for stack in stacks:
            experts = range(self.arch.experts)
            ups = torch.stack([torch.cat([self.added[key] for key in stack.up_keys(expert)]) for expert in experts])
            downs = torch.stack([self.added[stack.down_key(expert)] for expert in experts])
            change = self.arch.lora.scale * ups @ downs
            weights[stack.parameter] = getattr(plain, stack.parameter) + (change.mT if plain.is_transposed else change)
        return torch.func.functional_call(plain, weights, args, kwargs)

    def merged(self, weights: Tensors) -> Tensors:
        """Returns `weights` with the adapters added to their bases."""
        found = {key: weight for key, weight in weights.items() if ".lora_" not in key}
        for key in found:
            if pair := adapter_pair(key, self.added):
                assert self.arch.lora
                down, up = (weights[half].double() for half in pair)
                found[key] = found[key] + self.arch.lora.scale * up @ down
        return found

    def tensors(self, part: str = "data") -> Tensors:
        """Returns views of the weights, or of their `grad`."""
        found = {key: getattr(tensor, part) for key, tensor in self.added.items()}
        for name, tensor in (*self.model.named_parameters(), *self.model.named_buffers()):
            key = self.arch.names.stored(name)
            values = getattr(tensor, part)
            if not stacked_experts.is_stack(self.arch, key, tensor.dim()):
                found[key] = values
                continue
            transposed = self.arch.expert_blocks[0].transposed
            for own, (shape, place) in stacked_experts.unstacked(self.arch, key, tensor.shape, transposed).items():
                outputs_first = values[place.expert].movedim(-1 if transposed else 0, 0)
                found[own] = outputs_first.narrow(0, place.first_row, shape[0])
        return {key: found[key] for key in self.shapes}

    def load(self, weights: Tensors) -> None:
        """Sets the weights and clears the gradients."""
        for name, own in self.tensors().items():
            own.copy_(weights[name].view_as(own))
        for parameter in (*self.model.parameters(), *self.added.values()):
            parameter.grad = torch.zeros_like(parameter)

    def _inputs(self, response: Response | Continuation) -> dict[str, Any]:
        ids = torch.tensor([response.prompt + response.ids[:-1]])
        self.model.base_model.rope_deltas = None  # or a row without images would take the last row's
        if not response.images:
            return {"input_ids": ids}
        pixels = self.processor.image_processor([response.images], return_tensors="pt")
        assert self.arch.vision
        return self.arch.vision.model_inputs(ids, pixels)

    def logprobs(self, response: Response | Continuation, routes: torch.Tensor | None = None) -> torch.Tensor:
        with nullcontext() if routes is None else _ReplayingRoutes(routes, self.arch.experts):
            logits = self.model(**self._inputs(response)).logits[0, len(response.prompt) - 1 :]
        return (logits / self.temperature).log_softmax(-1)[range(len(logits)), response.ids]

    def values(self, response: Response | Continuation) -> torch.Tensor:
        hidden = self.model.base_model(**self._inputs(response)).last_hidden_state[0, len(response.prompt) - 1 :]
        return F.linear(hidden, self.added[SCORE], self.added.get(SCORE_BIAS))[:, 0]


def group_advantages(responses: list[Response]) -> list[torch.Tensor]:
    """Returns GRPO's advantages (Shao et al. 2024)."""
    found = []
    for response in responses:
        rewards = [other.reward for other in responses if other.group == response.group]
        found.append(torch.tensor((response.reward - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-6)))
    return found


def critic_backward(critic: HfModel, responses: list[Response], gae_lambda: float) -> list[torch.Tensor]:
    """Adds the gradient of PPO's value loss. Returns Schulman et al.'s GAE with no discount, whitened over the step."""
    tokens = sum(len(response.ids) for response in responses)
    advantages = []
    for response in responses:
        values = critic.values(response)
        errors = torch.cat([values[1:], torch.tensor([response.reward])]).detach() - values.detach()
        decay = gae_lambda ** torch.arange(len(errors))
        advantages.append(torch.stack([errors[at:] @ decay[: len(errors) - at] for at in range(len(errors))]))
        (0.5 * (values - (values.detach() + advantages[-1])).square().sum() / tokens).backward()
    variance, mean = torch.var_mean(torch.cat(advantages))
    return [(advantage - mean) / (variance + 1e-8).sqrt() for advantage in advantages]


def policy_backward(
    policy: HfModel,
    reference: HfModel,
    responses: list[Response],
    advantages: list[torch.Tensor],
    kl_coef: float,
    tis_cap: float,
) -> None:
    """Adds the gradient of a step's first update, in which the ratio is 1, averaged over tokens."""
    tokens = sum(len(response.ids) for response in responses)
    for response, advantage in zip(responses, advantages, strict=True):
        logprobs = policy.logprobs(response, response.routes)
        importance = (logprobs.detach() - response.engine_logprobs).exp().clamp(max=tis_cap)
        with torch.no_grad():
            reference_logprobs = reference.logprobs(response)
        distance = reference_logprobs - logprobs
        losses = kl_coef * (distance.exp() - distance - 1) - importance * advantage * logprobs
        (losses.sum() / tokens).backward()
