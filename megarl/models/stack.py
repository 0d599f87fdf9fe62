"""An architecture as Megatron-Core's HybridModel, which has one of its layers for each block."""

import math
from itertools import accumulate, pairwise
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import ModuleSpec, build_module

from megarl.config.process_grid import ProcessGrid
from megarl.families.architecture import Architecture
from megarl.families.attention import Attention, DeltaNet, LatentAttention
from megarl.families.blocks import Block
from megarl.families.experts_beside_mlp import ExpertsBesideMlp
from megarl.families.feed_forwards import Experts, Mlp
from megarl.families.layer_inputs import LayerEmbeddings, LayerInput
from megarl.families.mamba import Mamba2
from megarl.families.value_norm_attention import ValueNormAttention
from megarl.models import (
    attention,
    carried,
    delta_net,
    experts,
    experts_beside_mlp,
    latent_attention,
    layer_embeddings,
    layer_input,
    mamba,
    mlp,
    value_norm_attention,
    vision_embedding,
)
from megarl.models.parts import Linears, ModelConfig, Norm, ValueHead
from megarl.runtime import fp32_matmul
from megarl.weights.layouts import trainer_vocab

# Each module has a SYMBOL in HybridModel's pattern and a SLOT in its spec. Its `options` and `spec` describe a
# block to Megatron, and `finish` gives the built layer what they cannot.
KINDS: dict[type[Block], ModuleType] = {
    Attention: attention,
    ValueNormAttention: value_norm_attention,
    LatentAttention: latent_attention,
    DeltaNet: delta_net,
    Mamba2: mamba,
    Mlp: mlp,
    Experts: experts,
    ExpertsBesideMlp: experts_beside_mlp,
    LayerEmbeddings: layer_embeddings,
    LayerInput: layer_input,
}


def transformer_config(
    arch: Architecture,
    grid: ProcessGrid,
    dtype: torch.dtype,
    recomputed: int,
    balance_coef: float,
    trainable: bool,
    tp_overlap: bool,
) -> ModelConfig:
    """Returns Megatron's config. The first `recomputed` layers of each chunk are computed again in backward."""
    interleaved = grid.virtual_stages > 1
    fp32_matmul.offer_to_megatron()
    extra: dict[str, Any] = {"activation_func": F.silu, "gated_linear_unit": True, "bias_activation_fusion": True}
    for block in arch.blocks:
        extra |= KINDS[type(block)].options(block)
    a_layer = arch.blocks_per_layer
    if recomputed >= max(grid.chunk_layers(arch.layers)):  # this way keeps one input a layer, not one a block
        extra |= {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": a_layer}
    elif recomputed:
        extra |= {"recompute_granularity": "full", "recompute_method": "block"}
        extra["recompute_num_layers"] = recomputed * a_layer
    if arch.experts:
        extra |= {
            "moe_router_load_balancing_type": "aux_loss" if balance_coef else "none",
            "moe_aux_loss_coeff": balance_coef,
            "expert_model_parallel_size": grid.ep,
        }
    return ModelConfig(
        num_layers=len(arch.blocks),
        hidden_size=arch.hidden,
        normalization="RMSNorm",
        layernorm_epsilon=arch.norm_eps,
        add_bias_linear=False,
        layernorm_zero_centered_gamma=arch.offset_norms,
        gradient_accumulation_fusion=trainable and not arch.lora,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        tensor_model_parallel_size=grid.tp,
        sequence_parallel=grid.tp > 1,
        tp_overlap=tp_overlap and grid.tp > 1,
        context_parallel_size=grid.cp,
        pipeline_model_parallel_size=grid.pp,
        virtual_pipeline_model_parallel_size=grid.virtual_stages if interleaved else None,
        overlap_p2p_comm=interleaved,  # the interleaved schedule can deadlock without it
        batch_p2p_comm=False,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        perform_initialization=False,
        is_hybrid_model=True,
        **extra,
    )


class _OwnLayer:
    """Builds each layer from its own block. Megatron has one spec for a slot, and a copy of the config for a layer."""

    def __new__(cls, arch: Architecture, linears: Linears, config: ModelConfig, **arguments: Any) -> Any:
        block = arch.blocks[arguments["layer_number"] - 1]
        kind = KINDS[type(block)]
        for name, value in kind.options(block).items():
            setattr(config, name, value)
        return build_module(kind.spec(block, linears), config=config, **arguments)


def _stack(arch: Architecture, config: ModelConfig) -> ModuleSpec:
    layer = ModuleSpec(_OwnLayer, params={"arch": arch, "linears": Linears.choose(config, adapted=bool(arch.lora))})
    specs = {KINDS[type(block)].SLOT: layer for block in arch.blocks}
    return ModuleSpec(HybridStack, submodules=HybridStackSubmodules(**specs, final_norm=Norm))


def _process_groups(grid: ProcessGrid) -> ProcessGroupCollection:
    """Returns Megatron's groups, with one object for those of equal ranks, so that they share a communicator."""
    groups = ProcessGroupCollection.use_mpu_process_groups()
    if grid.tp == 1 or grid.cp == 1:
        groups.tp_cp = groups.tp if grid.cp == 1 else groups.cp
    return groups


def build_chunks(arch: Architecture, grid: ProcessGrid, stage: int, config: ModelConfig) -> list[HybridModel]:
    """Returns this stage's parts of the model, with weights that are not yet set."""
    bounds = list(pairwise(accumulate(grid.chunk_layers(arch.layers), initial=0)))
    contents = [arch.blocks_in(set(range(start, stop))) for start, stop in bounds]
    chunks = []
    pattern = "|".join("".join(KINDS[type(block)].SYMBOL for block in blocks) for blocks in contents)
    embedding_scale = arch.embedding_scale
    if arch.rounds_embedding_scale and config.bf16:
        embedding_scale = _in_bfloat16(embedding_scale)
    for virtual in range(grid.virtual_stages):
        position = virtual * grid.pp + stage
        chunk = HybridModel(
            config,
            hybrid_stack_spec=_stack(arch, config),
            hybrid_layer_pattern=pattern,
            vocab_size=trainer_vocab(arch, grid.tp),
            max_sequence_length=arch.context,
            position_embedding_type="none",  # its own rope ignores positions and lacks llama3 scaling
            pre_process=position == 0,
            post_process=position == len(contents) - 1,
            share_embeddings_and_output_weights=arch.tied,
            pg_collection=_process_groups(grid),
            vp_stage=virtual if grid.virtual_stages > 1 else None,
        )
        if arch.value_head and chunk.post_process:
            chunk.output_layer = ValueHead(config, has_bias=not arch.scores_sequences)
        if arch.tied and chunk.pre_process:  # the head returns no gradient that DDP would have to add (logprobs.py)
            chunk.embedding.word_embeddings.weight.zero_out_wgrad = False
        if arch.embedding_scale != 1 and chunk.pre_process:
            chunk.embedding.register_forward_hook(lambda _, __, output: output * embedding_scale)
        if arch.vision and chunk.pre_process:
            vision_embedding.attach(
                chunk, arch.vision, config.params_dtype, recomputes=bool(config.recompute_granularity)
            )
        carried.send_between_chunks(chunk.decoder, *(arch.carried_into(layer, grid.tp) for layer in bounds[position]))
        for layer, block in zip(chunk.decoder.layers, contents[position], strict=True):
            KINDS[type(block)].finish(layer, block)
        chunks.append(chunk)
    return chunks


def _in_bfloat16(value: float) -> float:
    """Rounds to bfloat16 without using a tensor, which in a trace has no value."""
    mantissa, exponent = math.frexp(value)
    return math.ldexp(round(mantissa * 256), exponent - 8)
