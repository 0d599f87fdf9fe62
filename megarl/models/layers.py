"""An architecture as Megatron-Core's HybridModel: each layer is an attention block and an MLP or MoE block."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.ssm.mlp_layer import MLPLayer
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import ModuleSpec, TransformerConfig, TransformerLayer, TransformerLayerSubmodules
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.transformer_layer import MoETransformerLayer

from megarl.config.grid import Grid
from megarl.families.architecture import Architecture
from megarl.models.attention import PackedAttention
from megarl.runtime import device, extensions
from megarl.runtime.cpu import fusions
from megarl.weights.layouts import trainer_vocab


class Norm(torch.nn.RMSNorm):
    """Megatron's own torch norm refuses sequence parallelism, though the flag is all that it takes."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__(hidden_size, eps, device=device.current(), dtype=config.params_dtype)
        sum_over_tp(self.weight)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x) if device.is_gpu() else fusions.RmsNorm.apply(x, self.weight, self.eps)


class ValueHead(torch.nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.weight = sum_over_tp(new_parameter(config.params_dtype, 1, config.hidden_size))
        self.bias = sum_over_tp(new_parameter(config.params_dtype, 1))

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return F.linear(hidden.float(), self.weight.float(), self.bias.float())


def new_parameter(dtype: torch.dtype, *shape: int) -> torch.nn.Parameter:
    return torch.nn.Parameter(torch.zeros(shape, dtype=dtype, device=device.current()))


def sum_over_tp(parameter: Any) -> Any:
    """Mark a weight that is whole on every TP rank but sees only that rank's tokens there."""
    parameter.sequence_parallel = True
    return parameter


def _residual_add(training: bool, fused: bool) -> Any:
    """Megatron's bias-dropout-add without bias or dropout, neither of which these families have."""
    return lambda output, residual, dropout: residual + output[0]


def transformer_config(
    arch: Architecture, grid: Grid, dtype: torch.dtype, recompute: bool, balance_coef: float, trainable: bool
) -> TransformerConfig:
    interleaved = grid.virtual_stages > 1
    can_accumulate = not device.is_gpu() or extensions.active(extensions.APEX)
    extra: dict[str, Any] = {}
    if recompute:
        extra |= {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 2}
    if arch.experts:
        extra |= {
            "num_moe_experts": arch.experts,
            "moe_ffn_hidden_size": arch.mlp,
            "moe_router_topk": arch.experts_per_token,
            "moe_router_pre_softmax": not arch.renormalize_router,
            "moe_router_dtype": "fp32",
            "moe_router_load_balancing_type": "aux_loss" if balance_coef else "none",
            "moe_aux_loss_coeff": balance_coef,
            "moe_token_dispatcher_type": "alltoall",
            "moe_grouped_gemm": extensions.active(extensions.TRANSFORMER_ENGINE),
            "expert_model_parallel_size": grid.ep,
        }
    return TransformerConfig(
        num_layers=2 * arch.layers,
        hidden_size=arch.hidden,
        ffn_hidden_size=arch.mlp,
        num_attention_heads=arch.heads,
        num_query_groups=arch.kv_heads,
        kv_channels=arch.head_size,
        normalization="RMSNorm",
        layernorm_epsilon=arch.norm_eps,
        qk_layernorm=arch.family.qk_norm,
        add_qkv_bias=arch.family.qkv_bias,
        add_bias_linear=False,
        gated_linear_unit=True,
        activation_func=F.silu,
        bias_activation_fusion=True,
        gradient_accumulation_fusion=trainable and not arch.lora and can_accumulate,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        tensor_model_parallel_size=grid.tp,
        sequence_parallel=grid.tp > 1,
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


def _stack(arch: Architecture) -> ModuleSpec:
    column, row, outer_norm = ColumnParallelLinear, RowParallelLinear, Norm
    fused = extensions.active(extensions.TRANSFORMER_ENGINE)
    if fused and not arch.lora:  # an adapter needs the norm's output, which the fused layer keeps to itself
        from megatron.core.extensions import transformer_engine as te

        column, row, outer_norm = te.TELayerNormColumnParallelLinear, te.TERowParallelLinear, IdentityOp
    qk_norm = Norm if arch.family.qk_norm else None
    parts = SelfAttentionSubmodules(
        linear_qkv=column, core_attention=PackedAttention, linear_proj=row, q_layernorm=qk_norm, k_layernorm=qk_norm
    )
    attention = ModuleSpec(SelfAttention, params={"attn_mask_type": AttnMaskType.causal}, submodules=parts)
    attend = TransformerLayerSubmodules(
        input_layernorm=outer_norm, self_attention=attention, self_attn_bda=_residual_add
    )
    if arch.experts:
        mlp, outer_norm = get_moe_module_spec(fused, arch.experts, moe_grouped_gemm=fused), Norm
    else:
        mlp = partial(MLP.as_mlp_submodule, submodules=MLPSubmodules(linear_fc1=column, linear_fc2=row))
    feed = TransformerLayerSubmodules(pre_mlp_layernorm=outer_norm, mlp=mlp, mlp_bda=_residual_add)
    blocks = HybridStackSubmodules(
        attention_layer=ModuleSpec(TransformerLayer, submodules=attend),
        mlp_layer=ModuleSpec(MLPLayer, submodules=feed),
        moe_layer=ModuleSpec(MoETransformerLayer, submodules=feed),
        final_norm=Norm,
    )
    return ModuleSpec(HybridStack, submodules=blocks)


def build_chunks(arch: Architecture, grid: Grid, stage: int, config: TransformerConfig) -> list[HybridModel]:
    """This stage's parts of the model, with weights that are not yet set."""
    sizes, chunks = grid.chunk_layers(arch.layers), []
    for virtual in range(grid.virtual_stages):
        position = virtual * grid.pp + stage
        chunk = HybridModel(
            config,
            hybrid_stack_spec=_stack(arch),
            hybrid_layer_pattern="|".join(("*E" if arch.experts else "*-") * size for size in sizes),
            vocab_size=trainer_vocab(arch, grid.tp),
            max_sequence_length=arch.context,
            position_embedding_type="none",  # its own rope ignores positions and lacks llama3 scaling
            pre_process=position == 0,
            post_process=position == len(sizes) - 1,
            share_embeddings_and_output_weights=arch.tied,
            pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
            vp_stage=virtual if grid.virtual_stages > 1 else None,
        )
        if arch.value_head and chunk.post_process:
            chunk.output_layer = ValueHead(config)
        if arch.tied and chunk.pre_process:  # the head returns no gradient that DDP would have to add (logprobs.py)
            chunk.embedding.word_embeddings.weight.zero_out_wgrad = False
        for module in chunk.modules():
            if router := getattr(module, "router", None):  # built on the host
                router.weight = sum_over_tp(new_parameter(config.params_dtype, *router.weight.shape))
        chunks.append(chunk)
    return chunks
