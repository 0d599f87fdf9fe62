"""A model's shape, read from its config. A field that changes the forward pass is mapped here or refused."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from megarl.config.models import LayoutSettings, ModelSettings
from megarl.errors import UsageError, suggest
from megarl.families.registry import FAMILIES, Family

ROPE_TYPES = ("default", "linear", "llama3", "yarn")
ATTENTION_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj")
MLP_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    targets: tuple[str, ...]

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


@dataclass(frozen=True)
class Architecture:
    family: Family
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    mlp: int  # of one expert, in an MoE model
    vocab: int
    context: int
    norm_eps: float
    tied: bool
    window: int | None
    experts: int
    experts_per_token: int
    renormalize_router: bool
    hf_config: Any = field(compare=False, repr=False)
    value_head: bool = False
    lora: Lora | None = None

    def with_value_head(self) -> "Architecture":
        return replace(self, value_head=True, tied=False)

    def with_lora(self, settings: ModelSettings) -> "Architecture":
        if not settings.lora_rank:
            return self
        known = ATTENTION_PROJECTIONS + (() if self.experts else MLP_PROJECTIONS)
        wanted = [name for text in settings.lora_targets for name in text.split(",") if name != "all-linear"]
        if unknown := [name for name in wanted if name not in known]:
            raise UsageError(
                f"--lora-targets {unknown[0]} cannot be adapted in this model.{suggest(unknown[0], known)} "
                f"Choose from {', '.join(known)}."
            )
        targets = tuple(name for name in known if name in wanted or not wanted)
        return replace(self, lora=Lora(settings.lora_rank, settings.lora_alpha, targets))


def describe(config: Any, name: str) -> Architecture:
    """`config` is Transformers' config object, which has already brought older spellings up to date."""
    family = FAMILIES.get(config.model_type)
    if family is None:
        raise UsageError(f"{name} is a {config.model_type} model. Supported: {', '.join(FAMILIES)}.")
    if unsupported := _unsupported(config, family):
        raise UsageError(*(f"{name}: {problem}" for problem in unsupported))
    rope, experts = config.rope_parameters, family.experts
    context = config.max_position_embeddings
    if rope["rope_type"] == "yarn" and rope.get("factor"):
        context = max(context, int(rope["original_max_position_embeddings"] * rope["factor"]))
    layer_types = getattr(config, "layer_types", None)
    return Architecture(
        family=family,
        layers=config.num_hidden_layers,
        hidden=config.hidden_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        mlp=getattr(config, experts.width_field if experts else "intermediate_size"),
        vocab=config.vocab_size,
        context=context,
        norm_eps=config.rms_norm_eps,
        tied=config.tie_word_embeddings,
        window=None if layer_types and "full_attention" in layer_types else getattr(config, "sliding_window", None),
        experts=getattr(config, experts.count_field) if experts else 0,
        experts_per_token=config.num_experts_per_tok if experts else 0,
        renormalize_router=getattr(config, "norm_topk_prob", True),
        hf_config=config,
    )


def _unsupported(config: Any, family: Family) -> list[str]:
    def get(name: str) -> Any:
        return getattr(config, name, None)

    rope = config.rope_parameters
    rules = [
        (get("quantization_config"), "this checkpoint is quantised. Use the model's bfloat16 release."),
        (config.hidden_act != "silu", f"hidden_act is {config.hidden_act}; only silu is supported."),
        (get("attention_bias") and not family.qkv_bias, "attention_bias: true is not supported."),
        (get("mlp_bias"), "mlp_bias: true is not supported."),
        (
            rope["rope_type"] not in ROPE_TYPES,
            f"rope type {rope['rope_type']} is not supported. Supported: {', '.join(ROPE_TYPES)}.",
        ),
        (rope.get("partial_rotary_factor", 1) != 1, "a partial_rotary_factor other than 1 is not supported."),
        (
            len(set(get("layer_types") or ())) > 1,
            "a sliding window on only some layers is not supported. Set use_sliding_window to false.",
        ),
        (config.model_type == "llama" and get("sliding_window"), "a Llama config cannot have a sliding_window."),
        (get("is_causal") is False, "is_causal: false is not supported."),
        (
            get("mlp_only_layers") or get("decoder_sparse_step") not in (None, 1),
            "dense layers among expert layers (mlp_only_layers, decoder_sparse_step) are not supported.",
        ),
        (family.experts and config.num_experts_per_tok < 2, "num_experts_per_tok must be at least 2."),
    ]
    return [message for broken, message in rules if broken]


def tp_sizes(arch: Architecture, engine: bool = False) -> list[int]:
    """Beyond the number of KV heads, Megatron cuts the QKV rows evenly and vLLM repeats heads."""
    qkv_rows = (arch.heads + 2 * arch.kv_heads) * arch.head_size
    must_divide = math.gcd(arch.heads, arch.mlp, engine_vocab(arch) if engine else qkv_rows)
    return [
        tp
        for tp in range(1, must_divide + 1)
        if must_divide % tp == 0 and 0 in (arch.kv_heads % tp, tp % arch.kv_heads)
    ]


def engine_vocab(arch: Architecture) -> int:
    return -(-arch.vocab // 64) * 64


def layout_problems(arch: Architecture, layout: LayoutSettings, name: str, policy: bool = True) -> list[str]:
    shape = f"{name}'s {arch.heads} heads, {arch.kv_heads} KV heads and MLP width {arch.mlp}"
    chunks = layout.pp * layout.virtual_stages
    problems = []
    if layout.tp not in tp_sizes(arch):
        problems.append(f"--tp {layout.tp} does not divide {shape}. Sizes that do: {_listed(tp_sizes(arch))}.")
    if policy and layout.rollout_tp not in (sizes := tp_sizes(arch, engine=True)) and not problems:
        problems.append(
            f"--rollout-tp {layout.rollout_tp} does not divide {shape}, with its vocabulary padded to "
            f"{engine_vocab(arch)}. Sizes that do: {_listed(sizes)}."
        )
    if chunks > arch.layers:
        problems.append(f"{name} has {arch.layers} layers, too few for {chunks} pipeline chunks. Lower --pp.")
    given = layout.stage_layers
    if policy and given and (len(given) != chunks or sum(given) != arch.layers):
        problems.append(f"--stage-layers needs {chunks} numbers that add up to {name}'s {arch.layers} layers.")
    if arch.experts % layout.ep:
        divisors = [ep for ep in range(1, arch.experts + 1) if arch.experts % ep == 0]
        problems.append(f"--ep {layout.ep} does not divide {arch.experts} experts. Sizes that do: {_listed(divisors)}.")
    if layout.ep > 1 and policy and not arch.experts:
        problems.append(f"--ep {layout.ep} needs an MoE model, and {name} has no experts. Leave it out.")
    return problems


def _listed(sizes: list[int]) -> str:
    return ", ".join(map(str, sizes))
