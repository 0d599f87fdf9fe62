"""A finished step's time, memory and traffic, beside what the plan predicted for them."""

from dataclasses import dataclass, replace

from megarl.families.model_weights import training_flops
from megarl.offline.batch import ExampleBatch
from megarl.planning.estimate import GIB, Estimate, item_size
from megarl.planning.gpu_specs import Speeds, of_this_job
from megarl.planning.offline_timing import OfflineTiming, seen_workload
from megarl.planning.shard_sizes import elements
from megarl.planning.timing import Timing
from megarl.planning.workload import Workload
from megarl.roles import POLICY
from megarl.runtime import device
from megarl.runtime.phase_timers import Phases
from megarl.runtime.ranks import RankGroup
from megarl.trajectories import ScoredTrajectory, groups_of


@dataclass(frozen=True)
class StepCosts:
    estimate: Estimate
    speeds: Speeds
    sync_bytes: int  # that this rank receives
    phases: Phases
    ranks: RankGroup

    def __call__(self, samples: list[ScoredTrajectory], metrics: dict[str, float]) -> dict[str, float]:
        """Collective. Returns the metrics."""
        estimate = self.estimate
        tokens = metrics["tokens/prompt"] + metrics["tokens/response"]
        trained = metrics["tokens/trained"] * estimate.config.passes_per_step
        costs = _memory_and_speed(estimate, self.phases, self.ranks, tokens, trained)
        costs["sync/bytes_received"] = int(self.ranks.all_reduce_max(self.sync_bytes)[0])
        prompts = [len(group[0].sequences[0].prompt_ids) for group in groups_of(samples)]
        lengths = [sum(sequence.length for sequence in sample.sequences) for sample in samples]
        work = Workload.seen(prompts, lengths, metrics["tokens/trained"])
        rows = (group[0].request.prompt for group in groups_of(samples))
        if extra := sum(len(row.teacher.ids) - len(row.ids) for row in rows if row.teacher):
            work = replace(work, teacher_prompt_ratio=1 + extra / sum(prompts))
        predicted = Timing(estimate, self.speeds, work).phases()
        return costs | {f"time/predicted/{name}": seconds for name, seconds in predicted.items()}


@dataclass(frozen=True)
class OfflineStepCosts:
    estimate: Estimate
    speeds: Speeds
    phases: Phases
    ranks: RankGroup

    def __call__(self, batch: ExampleBatch, metrics: dict[str, float]) -> dict[str, float]:
        """Collective. Returns the metrics."""
        estimate = self.estimate
        costs = _memory_and_speed(estimate, self.phases, self.ranks, metrics["tokens/total"], metrics["tokens/trained"])
        work = seen_workload(batch.headers, estimate.config.trains_pairs)
        predicted = OfflineTiming(estimate, self.speeds, work).phases()
        return costs | {f"time/predicted/{name}": seconds for name, seconds in predicted.items()}


def offline_step_costs(estimate: Estimate, phases: Phases, ranks: RankGroup) -> OfflineStepCosts:
    """Collective. Call it just before the first step, whose time then leaves out DPO's reference log-probs."""
    phases.seconds.clear()
    weight_bytes = item_size(estimate.config) * elements(estimate.models[POLICY], estimate.grid, 0).weights
    return OfflineStepCosts(estimate, of_this_job(ranks, weight_bytes), phases, ranks)


def _memory_and_speed(
    estimate: Estimate, phases: Phases, ranks: RankGroup, tokens: float, trained_tokens: float
) -> dict[str, float]:
    """Collective. Returns the phases' measured figures, their predicted memory, and the step's speed."""
    costs = phases.collect(ranks)
    for phase in estimate.phases:
        costs[f"memory/predicted/{phase}_gib"] = estimate.expected(phase) / GIB
    costs["speed/tokens_per_device_second"] = tokens / costs["time/step"] / ranks.size
    if peak := device.peak_flops():
        flops = training_flops(estimate.models[POLICY]) * trained_tokens
        costs["speed/mfu"] = flops / (costs["time/policy"] * peak * ranks.size)
    return costs
