"""Generate and score responses to the held-out prompts."""

from collections.abc import Callable
from dataclasses import dataclass

from megarl.config.rewards import RewardSettings
from megarl.config.run import RunSettings
from megarl.data.prompts import Prompts
from megarl.reporting.eval_metrics import eval_metrics
from megarl.reporting.reporter import Reporter
from megarl.reward_types import RewardContext
from megarl.rewards.scorer import Scorer
from megarl.rl.teacher import Teacher
from megarl.rollout.generator import Generator
from megarl.runtime.phase_timers import Phases
from megarl.trajectories import RolloutRequest, SampleKey


@dataclass(frozen=True)
class Evaluator:
    prompts: Prompts
    generator: Generator
    scorer: Scorer
    teacher: Teacher | None
    reward_context: Callable[[], RewardContext]
    reporter: Reporter
    phases: Phases
    run: RunSettings
    rewards: RewardSettings

    def evaluate(self) -> dict[str, float]:
        """Collective. It has the same seeds each time, so that a change in the score comes from the weights."""
        context = self.reward_context()
        greedy = self.run.eval_samples == 1
        requests = [
            RolloutRequest.for_row(prompt, SampleKey(0, group, prompt.row, number, held_out=True), self.generator.seed)
            for group, prompt in enumerate(self.prompts)
            for number in range(self.run.eval_samples)
        ]
        with self.phases.timed("eval"), self.phases.untimed():
            headers = self.generator.generate_headers(requests, lambda one: self.scorer.begin(one, context), greedy)
            samples = self.scorer.finish(headers, context)
            divergences = self.teacher.divergences(samples, 1.0 if greedy else None) if self.teacher else None
        self.reporter.log_held_out(context.step, samples)
        self.reporter.log_errors(context.step, samples)
        metrics = eval_metrics(samples, self.run.eval_samples, self.run.pass_reward, divergences)
        too_many = metrics["eval/reward/failures"] / len(samples) > self.rewards.max_reward_failures
        return metrics | {"eval/too_many_failures": int(too_many)}
