"""Every weight of a model: its blocks', those around them, and LoRA's."""

import math
from dataclasses import replace
from functools import cache

import torch

from megarl.families.architecture import Architecture
from megarl.families.lora_weights import adapter_weights
from megarl.families.weight_spec import EMBEDDING, HEAD, SCORE, SCORE_BIAS, TOWER, Weight


@cache
def model_weights(arch: Architecture) -> tuple[Weight, ...]:
    last = arch.layers - 1
    hidden = arch.hidden
    body = [Weight("embedding.word_embeddings.weight", EMBEDDING, ((EMBEDDING, arch.vocab),), hidden, "vocab", 0)]
    for number, block in enumerate(arch.blocks):  # Megatron calls each block a layer
        body += [replace(weight, name=f"decoder.layers.{number}.{weight.name}") for weight in block.weights()]
    body += [
        Weight("decoder.final_norm.weight", "model.norm.weight", (("model.norm.weight", hidden),), 0, "whole", last)
    ]
    if not arch.value_head:
        parts = ((EMBEDDING if arch.tied else HEAD, arch.vocab),)
        in_engine = "" if arch.tied and arch.engine_ties else HEAD
        body.append(Weight("output_layer.weight", in_engine, parts, hidden, "vocab", last, is_tied_copy=arch.tied))
    if arch.names.body != "model." or arch.names.stored_parts:
        body = [replace(w, parts=tuple((arch.names.placed(key), rows) for key, rows in w.parts)) for w in body]
    if arch.names.engine_parts:
        body = [replace(weight, engine_name=arch.names.in_engine(weight.engine_name)) for weight in body]
    if arch.lora:
        adapters = [adapter for weight in body for adapter in adapter_weights(arch.lora, weight)]
        body = [replace(weight, trained=False) for weight in body] + adapters
    if arch.value_head:
        body.append(Weight("output_layer.weight", "", ((SCORE, 1),), hidden, "whole", last))
    if arch.value_head and not arch.scores_sequences:
        body.append(Weight("output_layer.bias", "", ((SCORE_BIAS, 1),), 0, "whole", last))
    return (*body, *_tower(arch))


def _tower(arch: Architecture) -> list[Weight]:
    """Whole on every rank of the first stage."""
    if not arch.vision:
        return []
    with torch.device("meta"):
        parameters = dict(arch.vision.build(torch.float32).named_parameters())
    weights = []
    for name, parameter in parameters.items():
        *leading, cols = parameter.shape if parameter.dim() > 1 else (parameter.numel(), 0)
        parts = ((arch.names.stored(f"model.{name}"), math.prod(leading)),)
        weight = Weight(TOWER + name, TOWER + name, parts, cols, "whole", 0, middle=tuple(leading[1:]))
        weights.append(replace(weight, trained=arch.vision.trained))
    return weights


def shapes(weights: tuple[Weight, ...] | list[Weight]) -> dict[str, tuple[int, ...]]:
    """Returns the shape of each Hugging Face tensor that these weights are made of."""
    return {key: w.shape(rows) for w in weights for key, rows in w.parts if key}


@cache
def constants(arch: Architecture) -> dict[str, Weight]:
    """Returns the weights that are never trained, by their stored names."""
    return {weight.parts[0][0]: weight for weight in model_weights(arch) if weight.is_constant}


@cache
def engine_float32_names(arch: Architecture) -> frozenset[str]:
    """Returns vLLM's names of the weights that the engine holds in float32, so that it never rounds the trainer's."""
    return frozenset(w.engine_name for w in model_weights(arch) if w.keeps_float32 and not w.engine_rounds)


@cache
def engine_negative_exp_names(arch: Architecture) -> frozenset[str]:
    """Returns vLLM's names of the parameters that are -exp of a weight."""
    return frozenset(weight.engine_name for weight in model_weights(arch) if weight.engine_holds_negative_exp)


def is_passthrough(arch: Architecture, key: str) -> bool:
    """Whether a tensor reaches checkpoints and exports as it was read, in its own type."""
    return key in constants(arch) or (arch.names.is_untrained(key) and key not in _trained_keys(arch))


@cache
def _trained_keys(arch: Architecture) -> set[str]:
    return set(shapes([weight for weight in model_weights(arch) if weight.trained]))


def parameter_count(arch: Architecture, trained_only: bool = False) -> int:
    return sum(map(math.prod, shapes([w for w in model_weights(arch) if w.trained or not trained_only]).values()))


def training_flops(arch: Architecture) -> float:
    """Returns one token's FLOPs in matrix multiplies, forward and backward, without attention or recompute."""
    flops = 0.0
    routed_share = {block.layer: block.per_token / block.count for block in arch.expert_blocks}
    for weight in model_weights(arch):
        is_lookup = weight.cut == "vocab" and weight.name != "output_layer.weight"
        if is_lookup or weight.in_tower:
            continue
        used = 1.0 if weight.expert is None else routed_share[weight.layer]
        flops += used * (6 if weight.trained else 4) * weight.cols * sum(rows for _, rows in weight.parts)
    return flops
