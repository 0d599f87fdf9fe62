"""Generate and score responses to the held-out prompts."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from megarl.config.rewards import RewardSettings
from megarl.data.prompts import Prompts
from megarl.reporting.eval_metrics import eval_metrics
from megarl.reporting.reporter import Reporter
from megarl.reward_types import RewardContext
from megarl.rewards.scorer import Scorer
from megarl.rl.teacher import Teacher
from megarl.rollout.generator import Generator
from megarl.runtime.phase_timers import Phases
from megarl.trajectories import RolloutRequest, SampleKey, by_task


@dataclass(frozen=True)
class Evaluator:
    prompts: Mapping[str, Prompts]  # by task
    generator: Generator
    scorer: Scorer
    teacher: Teacher | None
    reward_context: Callable[[], RewardContext]
    reporter: Reporter
    phases: Phases
    samples_per_prompt: int
    rewards: Mapping[str, RewardSettings]  # by task

    def evaluate(self) -> dict[str, float]:
        """Collective. It has the same seeds each time, so that a change in the score comes from the weights."""
        context = self.reward_context()
        greedy = self.samples_per_prompt == 1
        seed = self.generator.seed
        prompts = ((task, prompt) for task, own in self.prompts.items() for prompt in own)
        requests = [
            RolloutRequest.for_row(prompt, SampleKey(0, group, prompt.row, number, held_out=True), seed, task)
            for group, (task, prompt) in enumerate(prompts)
            for number in range(self.samples_per_prompt)
        ]
        with self.phases.timed("eval"), self.phases.untimed():
            headers = self.generator.generate_headers(requests, lambda one: self.scorer.begin(one, context), greedy)
            samples = self.scorer.finish(headers, context)
            divergences = self.teacher.divergences(samples, 1.0 if greedy else None) if self.teacher else None
        self.reporter.log_held_out(context.step, samples)
        self.reporter.log_errors(context.step, samples)
        pass_rewards = {task: settings.pass_reward for task, settings in self.rewards.items()}
        metrics = eval_metrics(samples, self.samples_per_prompt, pass_rewards, divergences)
        too_many = any(
            sum(sample.failed for sample in own) / len(own) > self.rewards[task].max_reward_failures
            for task, own in by_task(samples).items()
        )
        return metrics | {"eval/too_many_failures": int(too_many)}
