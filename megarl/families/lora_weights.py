"""LoRA's weights, and which of them belong to a base tensor.

An adapted tensor has its own B. It has its own A too, except that an expert's gate and up projections share one:
Transformers holds those two as one matrix, which PEFT adapts as a whole.
"""

from collections.abc import Container
from dataclasses import replace

from megarl.families.architecture import Lora
from megarl.families.weight_spec import Weight

GATE_UP = "gate_up_proj"


def adapter_key(key: str, half: str) -> str:
    return f"{key.removesuffix('.weight')}.lora_{half}.weight"


def shared_down_key(key: str) -> str:
    """Returns the name of the A that an expert's gate or up projection shares with the other."""
    return adapter_key(f"{key.rsplit('.', 2)[0]}.{GATE_UP}", "A")


def adapter_pair(key: str, among: Container[str]) -> tuple[str, str] | None:
    """Returns the names of a tensor's A and B, if both are `among` these."""
    up = adapter_key(key, "B")
    if up not in among:
        return None
    return next(((down, up) for down in (adapter_key(key, "A"), shared_down_key(key)) if down in among), None)


def adapter_weights(lora: Lora, base: Weight) -> list[Weight]:
    """Returns a weight's A and B, or nothing if it is not adapted.

    The half that shares the base's cut dimension is cut like it; the other half is whole on every rank.
    """
    targets = [key for key, _ in base.parts if key.split(".")[-2] in lora.targets]
    if not targets or not base.cols:
        return []
    shares_down = base.expert is not None and len(targets) > 1
    down_keys = [shared_down_key(targets[0])] if shares_down else [adapter_key(key, "A") for key in targets]
    down = tuple((key, lora.rank) for key in down_keys)
    up = tuple((adapter_key(key, "B") if key in targets else "", rows) for key, rows in base.parts)
    module = base.name.removesuffix(".weight")
    by_cols = base.cut == "cols"
    return [
        Weight(f"{module}.lora.down", "", down, base.cols, "cols" if by_cols else "whole", base.layer, base.expert),
        replace(
            base,
            name=f"{module}.lora.up",
            engine_name="",
            parts=up,
            cols=lora.rank,
            cut="whole" if by_cols else base.cut,
        ),
    ]
