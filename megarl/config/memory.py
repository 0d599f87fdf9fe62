"""Settings that change speed and memory."""

from typing import Literal

from megarl.config.fields import Amount, Count, Positive, Section, Switch, Whole, setting


class MemorySettings(Section):
    """Memory and speed"""

    micro_batch_tokens: Whole = setting(
        0,
        "Tokens packed into one pass. It changes no loss term but that of --moe-balance-coef. Default: planned.",
        resume="free",
    )
    recompute: Switch = setting("auto", "Recompute activations in backward instead of keeping them.", resume="free")
    recompute_layers: Whole = setting(
        0, "Recompute only so many layers of each stage. Default: planned, or all with --recompute on.", resume="free"
    )
    tp_overlap: bool = setting(
        True,
        "Run tensor-parallel collectives beside the matrix products. Without it, Transformer Engine's layers are used "
        "if it is installed.",
        resume="free",
    )
    optimizer_offload: Switch = setting(
        "auto", "Keep master weights and moments in host memory, and step there.", resume="free"
    )
    weight_offload: Literal["auto", "off", "frozen", "all"] = setting(
        "auto",
        "Which models wait in host memory between their turns: none, reference and reward models, or all.",
        resume="free",
    )
    kv_cache_gib: Amount = setting(
        0.0, "The engine's KV cache on each device. Default: what the plan leaves free.", resume="free"
    )
    engine_sequences: Whole = setting(
        0, "The most sequences that an engine runs at once. Default: planned from its cache.", resume="free"
    )
    bucket_mib: Positive = setting(
        64.0, "The most that a rank sends or receives at once in a weight sync.", resume="free"
    )
    memory_check: bool = setting(True, "Refuse a job that is not expected to fit.", resume="free")


class ResolvedMemorySettings(MemorySettings):
    """The memory settings once the planner has chosen, with nothing left as `auto`."""

    dtype: Literal["bfloat16", "float32"]
    micro_batch_tokens: Count
    recompute: Literal["on", "off"]
    optimizer_offload: Literal["on", "off"]
    weight_offload: Literal["off", "frozen", "all"]

    def recomputed(self, layers: int) -> int:
        """Returns how many of a chunk's layers are recomputed."""
        return min(layers, self.recompute_layers or layers) if self.recompute == "on" else 0
