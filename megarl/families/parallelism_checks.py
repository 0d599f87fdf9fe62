"""Which layouts a model can be cut into."""

from functools import cache

from megarl.config.models import LayoutSettings
from megarl.families.architecture import Architecture

MAX_TP = 256


@cache
def tp_sizes(arch: Architecture, engine: bool = False) -> list[int]:
    sizes = [tp for tp in range(1, MAX_TP + 1) if all(block.splits_over(tp, engine) for block in arch.blocks)]
    return [tp for tp in sizes if arch.engine_vocab % tp == 0] if engine else sizes


def rollout_dp_sizes(arch: Architecture, rollout_tp: int) -> list[int]:
    """Returns 1, and the numbers of attention replicas that leave every rank of an engine equally many experts."""
    return [1, *(dp for dp in range(2, arch.experts + 1) if arch.experts % (rollout_tp * dp) == 0)]


@cache
def cp_sizes(arch: Architecture, tp: int) -> list[int]:
    return [cp for cp in range(1, MAX_TP + 1) if all(block.splits_tokens_over(tp, cp) for block in arch.blocks)]


def layout_problems(
    arch: Architecture, layout: LayoutSettings, name: str, policy: bool = True, generates: bool = True
) -> list[str]:
    shape = f"{name}'s " + " and ".join(dict.fromkeys(block.shape for block in arch.blocks if block.shape))
    chunks = layout.pp * layout.virtual_stages
    problems = []
    if layout.tp not in tp_sizes(arch):
        problems.append(f"--tp {layout.tp} does not divide {shape}. Sizes that do: {_listed(tp_sizes(arch))}.")
    elif layout.cp not in (sizes := cp_sizes(arch, layout.tp)):
        problems.append(
            f"--cp {layout.cp} does not divide the heads that --tp {layout.tp} leaves a rank, of {shape}. "
            f"Sizes that do: {_listed(sizes)}."
        )
    if policy and generates and layout.rollout_tp not in (sizes := tp_sizes(arch, engine=True)) and not problems:
        problems.append(
            f"--rollout-tp {layout.rollout_tp} does not divide {shape}, with its vocabulary padded to "
            f"{arch.engine_vocab}. Sizes that do: {_listed(sizes)}."
        )
    if policy and generates:
        problems += _rollout_dp_problems(arch, layout, name)
    if chunks > arch.layers:
        problems.append(f"{name} has {arch.layers} layers, too few for {chunks} pipeline chunks. Lower --pp.")
    given = layout.stage_layers
    first = given[0] if given and sum(given) == arch.layers else -(-arch.layers // chunks)
    if arch.vision and (later := arch.vision.later_layers) > first and chunks > 1:
        problems.append(
            f"{name} adds image features after its first {later} layers, so the first chunk needs that many. "
            "Lower --pp, or give --stage-layers."
        )
    if policy and given and (len(given) != chunks or sum(given) != arch.layers):
        problems.append(f"--stage-layers needs {chunks} numbers that add up to {name}'s {arch.layers} layers.")
    if arch.experts % layout.ep:
        divisors = [ep for ep in range(1, arch.experts + 1) if arch.experts % ep == 0]
        problems.append(f"--ep {layout.ep} does not divide {arch.experts} experts. Sizes that do: {_listed(divisors)}.")
    if layout.ep > 1 and policy and not arch.experts:
        problems.append(f"--ep {layout.ep} needs an MoE model, and {name} has no experts. Leave it out.")
    return problems


def _rollout_dp_problems(arch: Architecture, layout: LayoutSettings, name: str) -> list[str]:
    tp = layout.rollout_tp or layout.tp
    dp = layout.rollout_dp
    sizes = rollout_dp_sizes(arch, tp)
    if dp in sizes:
        return []
    if not arch.experts:
        return [
            f"--rollout-dp {dp} needs an MoE model, and {name} has no experts. Leave it out: every --rollout-tp ranks "
            "already run an engine of their own."
        ]
    return [
        f"--rollout-tp {tp} x --rollout-dp {dp} = {tp * dp} ranks do not divide {name}'s {arch.experts} experts. "
        f"With that --rollout-tp, --rollout-dp can be: {_listed(sizes)}."
    ]


def _listed(sizes: list[int]) -> str:
    return ", ".join(map(str, sizes))
