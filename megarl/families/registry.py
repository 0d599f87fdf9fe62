"""The supported families. Each says only how it differs from Llama; sizes come from the model's config."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Experts:
    module: str  # the block's attribute in checkpoints and in vLLM
    projections: tuple[str, str, str]  # gate, up, down
    count_field: str
    width_field: str


@dataclass(frozen=True)
class Family:
    name: str  # the prefix of Transformers' classes
    qkv_bias: bool = False
    qk_norm: bool = False
    experts: Experts | None = None


# By `model_type` in config.json.
FAMILIES = {
    "llama": Family("Llama"),
    "mistral": Family("Mistral"),
    "qwen2": Family("Qwen2", qkv_bias=True),
    "qwen3": Family("Qwen3", qk_norm=True),
    "qwen3_moe": Family(
        "Qwen3Moe",
        qk_norm=True,
        experts=Experts("mlp", ("gate_proj", "up_proj", "down_proj"), "num_experts", "moe_intermediate_size"),
    ),
    "mixtral": Family(
        "Mixtral", experts=Experts("block_sparse_moe", ("w1", "w3", "w2"), "num_local_experts", "intermediate_size")
    ),
}
