"""Which projections --lora-targets means in a model."""

from collections.abc import Sequence

from megarl.errors import UsageError, suggest
from megarl.families.blocks import Block
from megarl.families.feed_forwards import Experts


def named(given: Sequence[str]) -> list[str]:
    """Returns the names in the setting. With none, all that can be are adapted."""
    return [name for text in given for name in text.split(",") if name != "all-linear"]


def adaptable(blocks: Sequence[Block]) -> list[str]:
    return list(dict.fromkeys(name for block in blocks for name in block.lora_targets))


def resolved(given: Sequence[str], blocks: Sequence[Block]) -> tuple[str, ...]:
    """Returns the model's own names of the projections to adapt."""
    known = adaptable(blocks)
    experts = next((block for block in blocks if isinstance(block, Experts)), None)
    meanings = {name: (name,) for name in known} | (_usual_names(experts, known) if experts else {})
    if unknown := [name for name in named(given) if name not in meanings]:
        raise UsageError(
            f"--lora-targets {unknown[0]} cannot be adapted in this model.{suggest(unknown[0], known)} "
            f"Choose from {', '.join(known)}."
        )
    wanted = {own for name in named(given) for own in meanings[name]} or set(known)
    joined = experts.projections[:-1] if experts else ()
    if 0 < len(wanted.intersection(joined)) < len(joined):
        raise UsageError(
            f"--lora-targets must have both {' and '.join(joined)} or neither: in an expert they share one adapter."
        )
    return tuple(name for name in known if name in wanted)


def _usual_names(experts: Experts, known: list[str]) -> dict[str, tuple[str, ...]]:
    """Returns what the names that most models and PEFT use mean in a model whose experts have others."""
    *inputs, down = experts.projections
    usual = {"gate_proj": inputs[:1], "up_proj": inputs[-1:], "gate_up_proj": inputs, "down_proj": [down]}
    return {name: tuple(own) for name, own in usual.items() if name not in known}
