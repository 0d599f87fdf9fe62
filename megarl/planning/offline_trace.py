"""The batches of supervised training, DPO and reward models that need the most memory, and real updates on them."""

import gc
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from megarl.config.process_grid import ProcessGrid
from megarl.config.root_config import ResolvedConfig
from megarl.datum import Datum
from megarl.planning.estimate import Models
from megarl.planning.offline_sizes import longest_example, pass_prompt_tokens, pass_tokens, sides
from megarl.roles import POLICY, REFERENCE, Role
from megarl.runtime import device
from megarl.runtime.offload import OffloadManager
from megarl.runtime.phase_timers import Phases
from megarl.runtime.ranks import RankGroup

if TYPE_CHECKING:  # these import Megatron's layers, which need the device first
    from megarl.offline.batch import ExampleBatch
    from megarl.training.trainer import Trainer


class Filling(NamedTuple):
    """Examples of one shape that fill a micro-batch."""

    examples: int
    prompt_tokens: int
    continuation_tokens: int


def fullest_micro_batches(config: ResolvedConfig) -> list[Filling]:
    """Returns one that is all targets, for the head, and one of the longest prompts, whose keys attention copies."""
    tokens = pass_tokens(config)
    prompts = pass_prompt_tokens(config, tokens)

    def filling(examples: int, prompt: int) -> Filling:
        # A continuation's last token is predicted, and never fed in.
        return Filling(examples, prompt, (tokens // examples - prompt) // sides(config) + 1)

    with_long_prompts = math.ceil(prompts / config.max_tokens)
    return [
        filling(math.ceil(tokens / longest_example(config)), 1),
        filling(with_long_prompts, max(1, prompts // with_long_prompts - sides(config))),
    ]


def run_fullest_batches(
    config: ResolvedConfig, grid: ProcessGrid, models: Models, phases: Phases, ranks: RankGroup
) -> None:
    """Computes the reference's log-probs if it is a model of its own, lets it go, and trains the policy."""
    from megarl.offline.update import OfflineUpdater
    from megarl.training.trainer_factory import build_trainers

    def build(role: Role) -> "Trainer":
        return build_trainers(
            {role: models[role]},
            grid,
            OffloadManager(config.weight_offload, phases),
            ranks,
            lambda role, model: None,
            memory=config.replace(micro_batch_tokens=pass_tokens(config)),
            optimizer=config,
            max_tokens=config.max_tokens,
            temperature=config.temperature,
            balance_coef=config.moe_balance_coef,
            routing_replay=False,
            with_bridge=False,
        )[role]

    def score(reference: "Trainer") -> None:
        for filling in fullest_micro_batches(config):
            reference.forward_packed(_full_batch(config, reference, filling).micro_batches)

    def reference_logprobs(numbers: Sequence[int]) -> np.ndarray:
        return np.zeros((len(numbers), 2))

    if REFERENCE in models:
        score(build(REFERENCE))
        gc.collect()  # Megatron's modules refer to each other
        device.release_cache()
    policy = build(POLICY)
    updater = OfflineUpdater(policy, config.method, str(config.loss), config)
    for filling in fullest_micro_batches(config):
        batch = _full_batch(config, policy, filling)
        updater.update(batch, config.lr, reference_logprobs if config.method == "dpo" else None)


def _full_batch(config: ResolvedConfig, trainer: "Trainer", filling: Filling) -> "ExampleBatch":
    """Returns as many full micro-batches as a pipeline ever has in flight. Every rank gives all of their examples."""
    from megarl.offline.batch import ExampleBatch, ExampleHeader

    grid = trainer.model.grid
    count = sides(config)
    tokens = filling.prompt_tokens + filling.continuation_tokens
    targets = 1 if trainer.model.arch.value_head else filling.continuation_tokens
    mask = np.arange(tokens) >= tokens - targets
    headers = []
    data = {}
    groups = {}
    for number in range(filling.examples * grid.dp * grid.pp * min(2, grid.virtual_stages)):
        headers.append(ExampleHeader(number, 0.0, (tokens,) * count, (targets,) * count, filling.prompt_tokens))
        for index in range(number * count, (number + 1) * count):
            data[index] = Datum(np.full(tokens, number, np.int32), mask, prompt_length=filling.prompt_tokens)
            groups[index] = number // filling.examples  # a group stays in one micro-batch
    return ExampleBatch(headers, trainer.pack(data, groups, replicated=True, whole_groups=True, targets_only=True))
