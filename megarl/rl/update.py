"""One step's training: the forward passes, the advantages, and the optimizer steps of the critic and the policy."""

import math
import statistics
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from megarl.algorithms import losses
from megarl.algorithms.schedules import adapt_kl_coef, learning_rates
from megarl.algorithms.user_functions import UserFunction, token_losses
from megarl.config.algorithm import AlgorithmSettings
from megarl.config.optimizer import OptimizerSettings
from megarl.errors import RunError
from megarl.rl.advantages import Advantages, BySequence, by_group, compute_advantages, is_by_group
from megarl.rl.loss_inputs import ForwardOutputs, LossInputs
from megarl.rl.teacher import Teacher
from megarl.rl.train_batch import TrainBatch, pack_samples
from megarl.roles import CRITIC, POLICY, REFERENCE, Role
from megarl.run.callbacks import Callbacks
from megarl.runtime.ranks import RankGroup
from megarl.training.expert_load import expert_load
from megarl.training.metric_sums import MetricSums
from megarl.training.micro_batch import MicroBatch
from megarl.training.pass_metrics import pass_metrics
from megarl.training.trainer import Trainer
from megarl.trajectories import ScoredTrajectory

MIN_CHECKED_SAMPLES = 4

Metrics = dict[str, float]


class UpdateResult(NamedTuple):
    samples: list[ScoredTrajectory]  # with their final rewards
    advantages: dict[int, float] | BySequence  # this rank's part, by sequence
    metrics: Metrics


class Updater:
    def __init__(
        self,
        trainers: Mapping[Role, Trainer],
        ranks: RankGroup,
        *,
        algorithm: AlgorithmSettings,
        optimizer: OptimizerSettings,
        max_new_tokens: int,
        schedule_steps: int,
        teacher: Teacher | None = None,
        functions: Mapping[str, UserFunction] = {},  # the user's `advantage` and `loss`
        callbacks: Callbacks | None = None,
        engine_uses_fp8: bool = False,
    ) -> None:
        self.trainers = trainers
        self.policy = trainers[POLICY]
        self.teacher = teacher
        self.ranks = ranks
        self.settings = algorithm
        self.optimizer_settings = optimizer
        self.max_new_tokens = max_new_tokens
        self.schedule_steps = schedule_steps
        self.functions = functions
        self.callbacks = callbacks or Callbacks()
        self.kl_coef = algorithm.kl_coef
        # FP8 moves a rare token by several nats, and a group repeats it. A wrong weight moves most tokens.
        self.gap_cap = 2 * algorithm.max_logprob_gap if engine_uses_fp8 else 0.0

    def update(self, samples: list[ScoredTrajectory], step: int) -> UpdateResult:
        """Collective. `samples` is the whole step, on every rank, and `step` counts from 1."""
        self.callbacks.before_update(samples, step)
        rates = learning_rates(self.optimizer_settings, step, self.schedule_steps, self.settings.critic_warmup)
        with self.policy.offload.phases.timed("train"):
            batch = pack_samples(samples, self.policy, self.settings.updates_per_step, self._without_gradient(samples))
            outputs = self._forward_passes(batch)
            advantages = self._advantages(batch, outputs)
            inputs = [LossInputs(batch, mini_batch, outputs, advantages) for mini_batch in batch.mini_batches]
            updates = list(zip((part.micro_batches for part in batch.mini_batches), inputs, strict=True))
            updates *= self.settings.passes_per_step
            metrics = advantages.metrics | self._update_critic(updates, rates.critic)
            metrics |= self._update_policy(updates, rates.policy, version=step - 1)
        if self.settings.kl_coef and rates.policy is not None:  # a policy that cannot move says nothing about it
            per_response = metrics["kl"] * statistics.fmean(sample.sampled_tokens for sample in samples)
            self.kl_coef = adapt_kl_coef(self.settings, self.kl_coef, per_response, len(samples))
        metrics |= pass_metrics(self.policy.model, [part.micro_batches for part in batch.mini_batches], self.ranks)
        return UpdateResult(advantages.samples, advantages.reported, metrics)

    def _without_gradient(self, samples: list[ScoredTrajectory]) -> set[int]:
        """Returns the samples that can skip the passes, since they have no advantage and the loss no other term."""
        settings = self.settings
        other_terms = (settings.kl_coef, settings.entropy_coef, self.policy.model.config.moe_aux_loss_coeff)
        if not is_by_group(settings) or any(other_terms) or self.teacher or "loss" in self.functions:
            return set()
        needed = {number for number, advantage in enumerate(by_group(samples, str(settings.advantage))) if advantage}
        # Broken weights give tied rewards, so some samples, from every engine, are compared with it regardless.
        checked = {samples[number].owner for number in needed}
        for number, sample in enumerate(samples):
            if sample.sequences[0].length and (sample.owner not in checked or len(needed) < MIN_CHECKED_SAMPLES):
                needed.add(number)
                checked.add(sample.owner)
        return set(range(len(samples))) - needed

    @property
    def _has_kl_in_reward(self) -> bool:
        return bool(self.kl_coef) and self.settings.kl_in == "reward"

    def _forward_passes(self, batch: TrainBatch) -> ForwardOutputs:
        batches = batch.micro_batches

        def outputs_of(role: Role) -> BySequence | None:
            return self.trainers[role].forward_packed(batches) if role in self.trainers else None

        reference = outputs_of(REFERENCE)
        if self.settings.kl_coef and reference is None:  # with LoRA
            reference = self.policy.forward_packed(batches, without_adapters=True)
        teacher = self.teacher.logprobs(batch) if self.teacher else None
        # A single update needs no pass for the old log-probs: they are that update's own.
        needs_old = self.settings.updates_per_step * self.settings.passes_per_step > 1 or self._has_kl_in_reward
        old = outputs_of(POLICY) if needs_old else None
        return ForwardOutputs(reference, teacher, old, outputs_of(CRITIC))

    def _advantages(self, batch: TrainBatch, outputs: ForwardOutputs) -> Advantages:
        model = self.policy.model
        penalties = None
        if self._has_kl_in_reward:
            assert outputs.old is not None and outputs.reference is not None
            penalties = {
                one.index: torch.from_numpy(one.loss_mask)
                * (self.kl_coef * (outputs.old[one.index] - outputs.reference[one.index]))
                for one in batch.sequences
                if model.is_last_stage
            }
        return compute_advantages(
            batch,
            penalties,
            outputs.values or {},
            self.settings,
            self.functions.get("advantage"),
            self.ranks,
            is_last_stage=model.is_last_stage,
            reports=model.reports,
        )

    def _update_critic(self, updates: list[tuple[list[MicroBatch], LossInputs]], lr: float) -> Metrics:
        if not (critic := self.trainers.get(CRITIC)):
            return {}

        def loss(inputs: LossInputs, batch: MicroBatch, values: torch.Tensor) -> Any:
            return losses.value_loss(values, inputs.for_critic(batch), self.settings.value_clip)

        sums = MetricSums(losses.VALUE_SUMS, self.ranks, critic.model.reports)
        norms = []
        for batches, inputs in updates:
            sums.add(critic.forward_backward_packed(batches, partial(loss, inputs)))
            norms.append(self._begin_optim_step(critic, lr))
        critic.finish_optim_step()
        return {
            "critic/loss": sums["loss"] / len(updates),
            "critic/clip_fraction": sums.per_token("clipped"),
            "critic/grad_norm": statistics.fmean(norms),
        }

    def _update_policy(
        self, updates: list[tuple[list[MicroBatch], LossInputs]], lr: float | None, version: int
    ) -> Metrics:
        """With no rate, during critic warm-up, it only measures."""
        model = self.policy.model
        users_loss = self.functions.get("loss")
        teacher_vocab = self.teacher.vocab if self.teacher else 0

        def loss(inputs: LossInputs, batch: MicroBatch, logprobs: torch.Tensor, entropy: torch.Tensor) -> Any:
            own = inputs.for_policy(batch, self.settings.aggregation, self.max_new_tokens, version, teacher_vocab)
            users = partial(token_losses, users_loss, lengths=batch.lengths) if users_loss else None
            return losses.policy_loss(logprobs, entropy, own, self.settings, self.kl_coef, users, self.gap_cap)

        sums = MetricSums(losses.POLICY_SUMS, self.ranks, model.reports)
        norms = []
        max_gap = 0.0
        with expert_load(model, self.ranks) as metrics:
            for batches, inputs in updates:
                records = self.policy.forward_backward_packed(
                    batches, partial(loss, inputs), with_gradient=lr is not None
                )
                sums.add(records)
                max_gap = max([max_gap, *(record["max_gap"].item() for record in records)])
                self._check_gap(sums)  # before the step, so that wrong weights learn nothing
                if users_loss and sums["broken"]:
                    raise users_loss.not_finite(sums["broken"])
                norms.append(0.0 if lr is None else self._begin_optim_step(self.policy, lr))
            self.policy.finish_optim_step()
        if self.settings.kl_coef:
            metrics |= {"kl": sums.per_token("kl"), "kl_coef": self.kl_coef}
        if self.teacher:
            metrics["teacher/kl"] = sums.per_token("teacher_kl")
        return metrics | {
            "loss": sums["loss"] / len(updates),
            "lr": lr or 0.0,
            "grad_norm": statistics.fmean(norms),
            "skipped_updates": sum(not math.isfinite(norm) for norm in norms),
            "entropy": sums.per_token("entropy"),
            "clip_fraction": sums.per_token("clipped"),
            "logprob_gap/mean": sums.per_token("gap", "fresh"),
            "logprob_gap/max": self.ranks.all_reduce_max(max_gap)[0],
        }

    def _begin_optim_step(self, trainer: Trainer, lr: float) -> float:
        """Returns the gradient's norm. A step on the host goes on beside the next update's first forward pass."""
        self.callbacks.before_optim_step(trainer)
        norm = trainer.begin_optim_step(lr)
        self.callbacks.after_optim_step(trainer)
        return norm

    def _check_gap(self, sums: MetricSums) -> None:
        gap = sums.per_token("capped_gap" if self.gap_cap else "gap", "fresh")
        if self.settings.max_logprob_gap and not gap <= self.settings.max_logprob_gap:
            raise RunError(
                f"The trainer's log-probs differ from the engine's by {gap:.3g} on average, above --max-logprob-gap "
                f"{self.settings.max_logprob_gap:g}. Rounding alone gives about 1e-5 in float32, 0.01 in bfloat16 "
                "and 0.1 with FP8, so the two hold different weights or compute different things. The policy "
                "was not updated on this. Remove any --engine-options or FP8, and run `megarl doctor --train`; if the "
                "gap is expected, raise the limit."
            )
