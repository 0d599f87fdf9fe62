"""A finished step's time, memory and traffic, beside what the plan predicted for them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from megarl.families.model_weights import training_flops
from megarl.offline.batch import ExampleBatch
from megarl.planning.estimate import GIB, Estimate
from megarl.planning.gpu_specs import Speeds
from megarl.planning.timing import Timing
from megarl.planning.workload import Workload
from megarl.roles import POLICY
from megarl.runtime import device
from megarl.runtime.phase_timers import Phases
from megarl.runtime.ranks import RankGroup
from megarl.trajectories import ScoredTrajectory, groups_of


def offline_step_costs(
    estimate: Estimate, phases: Phases, ranks: RankGroup
) -> Callable[[ExampleBatch, dict[str, float]], dict[str, float]]:
    """Collective, as is the function that it returns, which gives a step's metrics."""
    return lambda batch, metrics: phases.collect(ranks)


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
        costs = self.phases.collect(self.ranks)
        for phase in estimate.stages[0]:
            costs[f"memory/predicted/{phase}_gib"] = estimate.expected(phase) / GIB
        costs["sync/bytes_received"] = int(self.ranks.all_reduce_max(self.sync_bytes)[0])
        tokens = metrics["tokens/prompt"] + metrics["tokens/response"]
        costs["speed/tokens_per_device_second"] = tokens / costs["time/step"] / self.ranks.size
        if peak := device.peak_flops():
            flops = (
                training_flops(estimate.models[POLICY]) * metrics["tokens/trained"] * estimate.config.passes_per_step
            )
            costs["speed/mfu"] = flops / (costs["time/policy"] * peak * self.ranks.size)
        prompts = [len(group[0].sequences[0].prompt_ids) for group in groups_of(samples)]
        work = Workload.seen(prompts, [sample.sequences[0].length for sample in samples], metrics["tokens/trained"])
        rows = (group[0].request.prompt for group in groups_of(samples))
        if extra := sum(len(row.teacher.ids) - len(row.ids) for row in rows if row.teacher):
            work = replace(work, teacher_prompt_ratio=1 + extra / sum(prompts))
        predicted = Timing(estimate, self.speeds, work).phases()
        return costs | {f"time/predicted/{name}": seconds for name, seconds in predicted.items()}
