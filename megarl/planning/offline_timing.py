"""How long a step of supervised training, DPO or a reward model takes, and the lengths that it rests on."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

from megarl.planning.estimate import Estimate
from megarl.planning.gpu_specs import Speeds
from megarl.planning.timing import Timing
from megarl.planning.workload import Workload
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
        found = self.trainer_phases()
        return found | {"step": found["policy"]}

    def trainer_phases(self) -> dict[str, float]:
        return {"policy": self._trainer(POLICY).training_pass(updates_followed=1)}

    def reference_seconds(self) -> float:
        """Returns the seconds of one batch's reference log-probs, which DPO computes before it trains."""
        if self.config.method != "dpo":
            return 0.0
        return self._starting_model(REFERENCE if REFERENCE in self.estimate.models else POLICY).forward_pass()

    def _batch_tokens(self, most: int) -> float:
        return max(min(most, self.config.micro_batch_tokens), self.work.tokens / self.work.prompts)


def timing_of(estimate: Estimate, speeds: Speeds, work: Workload) -> Timing:
    """Returns the time model of the estimate's method."""
    return (OfflineTiming if estimate.config.is_offline else Timing)(estimate, speeds, work)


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
