"""How long a step of supervised training, DPO or a reward model takes, and the lengths that it rests on."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

from megarl.config.root_config import Config
from megarl.planning.estimate import Estimate
from megarl.planning.gpu_specs import Speeds
from megarl.planning.offline_sizes import sides
from megarl.planning.timing import Timing
from megarl.planning.workload import Workload, log_normal_lengths
from megarl.roles import POLICY, REFERENCE

if TYPE_CHECKING:  # it imports Megatron's layers, which need the device first
    from megarl.offline.batch import ExampleHeader


class OfflineTiming(Timing):
    """A workload's prompts are the examples, and its samples their continuations."""

    def __post_init__(self) -> None:
        super().__post_init__()
        # An example is not split between data-parallel ranks, so all wait for one that has an example more.
        busiest = math.ceil(self.work.prompts / self.grid.dp)
        self.work = replace(self.work, trained_share=busiest * self.grid.dp / self.work.prompts)

    def phases(self) -> dict[str, float]:
        seconds = self._pass(POLICY, training=True) + self._update(POLICY)
        return {"policy": seconds, "step": seconds}

    def reference_seconds(self) -> float:
        """Returns the seconds of one batch's reference log-probs, which DPO computes before it trains."""
        if self.config.method != "dpo":
            return 0.0
        return self._pass(REFERENCE if REFERENCE in self.estimate.models else POLICY, training=False)

    def _batch_tokens(self, most: int) -> float:
        return max(min(most, self.config.micro_batch_tokens), self.work.tokens / self.work.prompts)


def timing_of(estimate: Estimate, speeds: Speeds, work: Workload) -> Timing:
    """Returns the time model of the estimate's method."""
    return (OfflineTiming if estimate.config.is_offline else Timing)(estimate, speeds, work)


def expected_workload(config: Config, prompt_tokens: float = 0, new_tokens: float = 0) -> Workload:
    """Returns log-normal lengths. Each mean defaults to a quarter of --max-tokens, or to what the other leaves."""
    limit = config.max_tokens
    prompt_tokens = prompt_tokens or min(limit / 4, limit - new_tokens)
    room = max(1.0, limit - prompt_tokens)
    lengths = log_normal_lengths(new_tokens or min(limit / 4, room), room)
    return Workload(config.batch_size, prompt_tokens, lengths, sides(config) * config.batch_size)


def seen_workload(headers: list["ExampleHeader"], are_pairs: bool) -> Workload:
    """Returns a batch's lengths. All of a conversation that is no target counts as prompt, since the head skips it."""
    if are_pairs:
        prompts = [header.prompt_tokens for header in headers]
        lengths = [tokens - header.prompt_tokens for header in headers for tokens in header.tokens]
    else:
        lengths = [targets for header in headers for targets in header.targets]
        totals = [tokens for header in headers for tokens in header.tokens]
        prompts = [tokens - targets for tokens, targets in zip(totals, lengths, strict=True)]
    return Workload.seen(prompts, lengths, trained_tokens=math.inf)
