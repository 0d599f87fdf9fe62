"""The passes of a step. run/loop.py calls them in order, and every one is collective."""

import math
import statistics
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from megarl.algorithms import losses
from megarl.algorithms.schedules import adapt_kl_coef
from megarl.algorithms.users import UserFunction, token_losses
from megarl.config.algorithm import AlgorithmSettings
from megarl.config.rollout import RolloutSettings
from megarl.errors import RunError
from megarl.models.sharded import ShardedModel
from megarl.roles import CRITIC, POLICY, REFERENCE, TEACHER, Role
from megarl.runtime import world
from megarl.runtime.offload import OffloadManager
from megarl.samples import Sample
from megarl.training import distillation, pipeline
from megarl.training.batches import MicroBatch
from megarl.training.credit import credit
from megarl.training.expert_load import expert_load
from megarl.training.learner import Learner
from megarl.training.lesson import Lesson, make_lesson

Metrics = dict[str, float]


@dataclass
class Trainer:
    settings: AlgorithmSettings
    rollout: RolloutSettings
    micro_batch_tokens: int
    offload: OffloadManager
    learners: dict[Role, Learner]
    frozen: dict[Role, ShardedModel]
    functions: dict[str, UserFunction] = field(default_factory=dict)  # the user's `advantage` and `loss`
    kl_coef: float = field(init=False)

    def __post_init__(self) -> None:
        self.kl_coef = self.settings.kl_coef

    @property
    def policy(self) -> Learner:
        return self.learners[POLICY]

    @property
    def _reward_kl_coef(self) -> float:
        return self.kl_coef if self.settings.kl_in == "reward" else 0.0

    @property
    def _routing(self) -> pipeline.Routing:
        return "replayed" if self.settings.routing_replay else "compared"

    def pack(self, samples: list[Sample], version: int = 0) -> Lesson:
        """`samples` is the whole step, on every rank. `version` is how many steps the policy has finished."""
        model = self.policy.model
        budget, longest = self.micro_batch_tokens, self.rollout.max_new_tokens
        return make_lesson(samples, model, self.settings, budget, longest, version, has_teacher=TEACHER in self.frozen)

    def reference_logprobs(self, lesson: Lesson) -> None:
        """With LoRA the reference is the policy with its adapters off."""
        if not self.settings.kl_coef:
            return
        role, model = (REFERENCE, self.frozen[REFERENCE]) if REFERENCE in self.frozen else (POLICY, self.policy.model)
        with self.offload.using(role), model.without_adapters():
            pipeline.infer(model, lesson.batches, "reference", self.rollout.temperature)

    def teacher_logprobs(self, lesson: Lesson) -> None:
        if TEACHER in self.frozen:
            with self.offload.using(TEACHER):
                distillation.ask(self.frozen[TEACHER], lesson.batches, self.rollout.temperature)

    def old_logprobs(self, lesson: Lesson) -> None:
        """A single update needs no pass for them: they are that update's own."""
        if self.settings.updates_per_step * self.settings.passes_per_step > 1 or self._reward_kl_coef:
            with self.offload.using(POLICY):
                pipeline.infer(self.policy.model, lesson.batches, "old", self.rollout.temperature, self._routing)

    def critic_values(self, lesson: Lesson) -> None:
        if CRITIC in self.learners:
            with self.offload.using(CRITIC):
                pipeline.infer(self.learners[CRITIC].model, lesson.batches, "value")

    def advantages(self, lesson: Lesson) -> Metrics:
        model = self.policy.model
        batches = lesson.batches if model.is_last_stage else []
        return credit(
            lesson.samples, batches, self.settings, self._reward_kl_coef, model.reports, self.functions.get("advantage")
        )

    def update_critic(self, lesson: Lesson, lr: float) -> Metrics:
        if CRITIC not in self.learners:
            return {}
        critic, updates = self.learners[CRITIC], lesson.updates * self.settings.passes_per_step

        def finish(batch: MicroBatch, values: torch.Tensor) -> Any:
            return losses.value_loss(values, batch.on_device(), self.settings.value_clip)

        sums, norms = Sums(losses.VALUE_SUMS, critic.model.reports), []
        with self.offload.using(CRITIC, training=True):
            for update in updates:
                sums.add(critic.backward(update, finish))
                norms.append(critic.step(lr))
        return {
            "critic/loss": sums["loss"] / len(updates),
            "critic/clip_fraction": sums.per_token("clipped"),
            "critic/grad_norm": statistics.fmean(norms),
        }

    def update_policy(self, lesson: Lesson, lr: float | None) -> Metrics:
        """With no rate, during critic warm-up, it only measures."""
        model, temperature = self.policy.model, self.rollout.temperature
        updates, users_loss = lesson.updates * self.settings.passes_per_step, self.functions.get("loss")

        def finish(batch: MicroBatch, logprobs: torch.Tensor, entropy: torch.Tensor) -> Any:
            users = partial(token_losses, users_loss, lengths=batch.lengths) if users_loss else None
            return losses.policy_loss(logprobs, entropy, batch.on_device(), self.settings, self.kl_coef, users)

        sums, norms, max_gap = Sums(losses.POLICY_SUMS, model.reports), [], 0.0
        with self.offload.using(POLICY, training=lr is not None), expert_load(model) as metrics:
            for update in updates:
                if lr is None:
                    records = pipeline.run(model, update, finish, temperature, routing=self._routing)
                else:
                    records = self.policy.backward(update, finish, temperature, self._routing)
                sums.add(records)
                max_gap = max([max_gap, *(record["max_gap"].item() for record in records)])
                self._check_gap(
                    sums.per_token("gap", "fresh")
                )  # first, so that samples from wrong weights teach nothing
                if users_loss and sums["broken"]:
                    raise users_loss.not_finite(sums["broken"])
                norms.append(0.0 if lr is None else self.policy.step(lr))
        if self.settings.kl_coef:
            metrics |= {"kl": sums.per_token("kl"), "kl_coef": self.kl_coef}
            if lr is not None:  # a policy that cannot move says nothing about the coefficient
                per_response = metrics["kl"] * statistics.fmean(sample.chosen_in_all for sample in lesson.samples)
                self.kl_coef = adapt_kl_coef(self.settings, self.kl_coef, per_response, len(lesson.samples))
        if TEACHER in self.frozen:
            metrics["teacher/kl"] = sums.per_token("teacher_kl")
        passed = sum(len(batch.ids) for batch in lesson.batches) if model.reports else 0
        return metrics | {
            "loss": sums["loss"] / len(updates),
            "lr": lr or 0.0,
            "grad_norm": statistics.fmean(norms),
            "skipped_updates": sum(not math.isfinite(norm) for norm in norms),
            "entropy": sums.per_token("entropy"),
            "clip_fraction": sums.per_token("clipped"),
            "logprob_gap/mean": sums.per_token("gap", "fresh"),
            "logprob_gap/max": world.largest(max_gap)[0],
            "tokens/trained": world.total(torch.tensor(passed)).item(),
            "pipeline/idle_share": statistics.fmean(pipeline.idle_share(model, len(update)) for update in updates),
        }

    def _check_gap(self, gap: float) -> None:
        if self.settings.max_logprob_gap and not gap <= self.settings.max_logprob_gap:
            raise RunError(
                f"The trainer's log-probs differ from the engine's by {gap:.3g} on average, above --max-logprob-gap "
                f"{self.settings.max_logprob_gap:g}. Rounding alone gives about 1e-5 in float32 and 0.01 in bfloat16, "
                "so the two hold different weights or compute different things. The policy was not updated on this. "
                "Remove any --engine-options and run `megarl doctor --train`; if the gap is expected, raise the limit."
            )


class Sums:
    """Running totals, over all ranks, of what a loss records for each micro-batch."""

    def __init__(self, names: tuple[str, ...], reports: bool) -> None:
        self.totals, self.reports = dict.fromkeys(names, 0.0), reports

    def add(self, records: list[dict[str, torch.Tensor]]) -> None:
        mine = torch.zeros(len(self.totals), dtype=torch.float64)
        if self.reports:
            nothing = records[0]["loss"].new_zeros(())
            by_name = [sum(record.get(name, nothing).double() for record in records) for name in self.totals]
            mine += torch.stack(by_name).cpu()  # type: ignore[arg-type]
        for name, value in zip(self.totals, world.total(mine).tolist(), strict=True):
            self.totals[name] += value

    def __getitem__(self, name: str) -> float:
        return self.totals[name]

    def per_token(self, name: str, of: str = "tokens") -> float:
        return self.totals[name] / max(self.totals[of], 1)
