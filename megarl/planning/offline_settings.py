"""Fill in the memory settings of supervised training, DPO and reward models."""

import math

from megarl.config.process_grid import ProcessGrid
from megarl.config.root_config import Config
from megarl.planning.estimate import Estimate, Hardware, Models
from megarl.planning.offline_estimate import OfflineEstimate
from megarl.planning.offline_sizes import longest_example
from megarl.planning.pass_settings import (
    dtype_of,
    fullness,
    has_room,
    least_recompute,
    pass_cost,
    to_try,
    token_budgets,
)
from megarl.planning.shard_sizes import trainer_grid


def choose(config: Config, models: Models, hardware: Hardware) -> Estimate:
    """Returns the plan with the fastest passes that fit, or the closest if none does.

    Every step is an update, so the optimizer moves to the host only if the card would otherwise be too full.
    """
    update_tokens = config.batch_size * longest_example(config) / 2
    tried = []
    fitting = []
    for optimizer in to_try(config, bool(hardware.gpu_bytes), "optimizer_offload", "off", "on"):
        passes = [
            least_recompute(config, _recomputing(config, models, hardware, tokens, optimizer))
            for tokens in _budgets(config, hardware)
        ]
        tried += passes
        if usable := [estimate for estimate in passes if not estimate.shortfalls]:
            best = min(usable, key=lambda e: (e.is_tight, not has_room(e), pass_cost(e, update_tokens)))
            if not best.is_tight:
                return best
            fitting.append(best)
    return min(fitting, key=lambda estimate: estimate.peak()) if fitting else min(tried, key=fullness)


def _recomputing(config: Config, models: Models, hardware: Hardware, tokens: int, optimizer: str) -> Estimate:
    resolved = config.resolved(
        dtype=dtype_of(config, bool(hardware.gpu_bytes)),
        micro_batch_tokens=tokens,
        recompute="on",
        optimizer_offload=optimizer,
        weight_offload="off",  # the only model is never idle
    )
    return OfflineEstimate(resolved, trainer_grid(ProcessGrid.of(config, hardware.ranks)), models, hardware)


def _budgets(config: Config, hardware: Hardware) -> list[int]:
    """Returns the values of --micro-batch-tokens to try, largest first. None is more than a batch can fill.

    A GPU must have room for the longest example in any case, so no budget there is below that.
    """
    if config.micro_batch_tokens:
        return [config.micro_batch_tokens]
    on_gpu = bool(hardware.gpu_bytes)
    grid = ProcessGrid.of(config, hardware.ranks)
    longest = longest_example(config)
    micro_batches = grid.dp * (2 * grid.pp if grid.pp > 1 else 1)  # the fewest that packing makes
    most = math.ceil(config.batch_size / micro_batches) * longest
    least = longest if on_gpu else 1
    return list(dict.fromkeys(max(least, min(tokens, most)) for tokens in token_budgets(config, on_gpu)))
