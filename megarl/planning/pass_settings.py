"""What every method's choice of memory settings has in common: the size of a pass, and how much it recomputes."""

from bisect import bisect_left
from functools import cache

from megarl.config.root_config import Config
from megarl.planning.estimate import Estimate, pass_tokens
from megarl.roles import POLICY

CARD_SHARE = 0.9  # activations are kept, not recomputed, while a phase then takes at most this much of a card
HOST_SHARE = 0.25  # without a card, while they take at most this much of a rank's share of the host
# What a micro-batch costs beyond its tokens, in tokens: chiefly reading and writing every float32 gradient once.
PASS_OVERHEAD = 400


def dtype_of(config: Config, on_gpu: bool) -> str:
    return config.dtype if config.dtype != "auto" else "bfloat16" if on_gpu else "float32"


def to_try(config: Config, on_gpu: bool, name: str, *ordered: str) -> tuple[str, ...]:
    """Returns the values of an offload setting to try, in order: the user's own, if there is one."""
    if (given := getattr(config, name)) != "auto":
        return (given,)
    return ordered if on_gpu else ordered[:1]  # without a GPU, offloading frees nothing


def token_budgets(config: Config, on_gpu: bool) -> list[int]:
    """Returns the sizes of a micro-batch that suit the device, largest first."""
    return [config.cp * tokens for tokens in ((8192, 4096, 2048) if on_gpu else (1536,))]


def has_room(estimate: Estimate) -> bool:
    hardware = estimate.hardware
    if not hardware.gpu_bytes:
        return estimate.activations(POLICY, 0) <= HOST_SHARE * hardware.host_bytes / hardware.gpus_per_node
    return all(estimate.peak(role.phase) <= CARD_SHARE * hardware.gpu_bytes for role in estimate.models if role.trains)


def least_recompute(given: Config, estimate: Estimate) -> Estimate:
    """Returns the plan with the fewest recomputed layers that leave room, unless the user has chosen."""
    layers = max(max(estimate.grid.chunk_layers(arch.layers)) for role, arch in estimate.models.items() if role.trains)

    @cache
    def with_recomputed(count: int) -> Estimate:
        return estimate.changed(recompute="on" if count else "off", recompute_layers=count % layers)

    if given.recompute == "off":
        return with_recomputed(0)
    if given.recompute == "on" or given.recompute_layers or not has_room(estimate):
        return estimate
    if has_room(with_recomputed(0)):
        return with_recomputed(0)
    return with_recomputed(bisect_left(range(layers), True, lo=1, key=lambda count: has_room(with_recomputed(count))))


def pass_cost(estimate: Estimate, update_tokens: float) -> float:
    """Returns the time of an update's training pass over so many tokens, over that of its arithmetic alone."""
    config = estimate.config
    grid = estimate.grid
    layers = max(grid.chunk_layers(estimate.models[POLICY].layers))
    tokens = pass_tokens(config)
    idle = (grid.pp - 1) / grid.virtual_stages / max(2 * grid.pp, update_tokens / grid.dp / tokens)
    return (1 + config.recomputed(layers) / layers / 3) * (1 + PASS_OVERHEAD * grid.cp / tokens) * (1 + idle)


def fullness(estimate: Estimate) -> float:
    """Returns the larger of the shares that a plan needs of the card and of the host."""
    hardware = estimate.hardware
    on_the_device = estimate.peak() / (hardware.gpu_bytes or hardware.host_bytes)
    return max(on_the_device, estimate.host_bytes / hardware.host_bytes)
