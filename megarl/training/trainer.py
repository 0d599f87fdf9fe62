"""From a step's scored samples to updated weights."""

import math
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch

from megarl.algorithms import losses
from megarl.algorithms.schedules import adapt_kl_coef, lr_share
from megarl.config.settings import Config
from megarl.errors import RunError
from megarl.models.sharded import ShardedModel
from megarl.runtime import device, world
from megarl.runtime.residency import Residency
from megarl.samples import Sample
from megarl.training import pipeline
from megarl.training.batches import MicroBatch, distribute
from megarl.training.credit import credit, credit_groups, is_per_token
from megarl.training.learner import Learner

MIN_CHECKED_SAMPLES = 4


@dataclass
class Trainer:
    config: Config
    residency: Residency
    policy: Learner
    critic: Learner | None = None
    reference: ShardedModel | None = None  # with LoRA, the policy itself
    kl_coef: float = 0.0

    @property
    def learners(self) -> dict[str, Learner]:
        return {"policy": self.policy} | ({"critic": self.critic} if self.critic else {})

    def step(self, samples: list[Sample], step: int, schedule_steps: int) -> dict[str, float]:
        """Collective: `samples` is the whole step, on every rank."""
        config, share = self.config, lr_share(self.config, step, schedule_steps)
        updates = self._distribute(samples)
        batches = [batch for update in updates for batch in update]
        self._score(batches)
        metrics = credit(samples, self._at_the_head(batches), config, self._reward_kl_coef, self.policy.model.reports)
        updates *= config.passes_per_step
        if self.critic:
            metrics |= self._train_critic(self.critic, updates, config.critic_lr * share)
        metrics |= self._train_policy(updates, config.lr * share if step > config.critic_warmup else None)
        if self.reference:
            metrics["kl_coef"] = self.kl_coef
            kl_per_response = metrics["kl"] * statistics.fmean(sample.length for sample in samples)
            self.kl_coef = adapt_kl_coef(config, self.kl_coef, kl_per_response, len(samples))
        passed = torch.tensor(sum(len(batch.ids) for batch in batches) * self.policy.model.reports)
        return metrics | {
            "tokens/trained": world.total(passed).item(),
            "pipeline/idle_share": statistics.fmean(pipeline.idle_share(self.policy.model, len(u)) for u in updates),
        }

    @property
    def _reward_kl_coef(self) -> float:
        return self.kl_coef if self.config.kl_in == "reward" else 0.0

    def _at_the_head(self, batches: list[MicroBatch]) -> list[MicroBatch]:
        return batches if self.policy.model.is_last_stage else []

    def _distribute(self, samples: list[Sample]) -> list[list[MicroBatch]]:
        """Cut the step into updates, the same way under every layout, and give each token its weight."""
        config, count = self.config, min(self.config.updates_per_step, len(samples))
        parts = [samples[start:stop] for start, stop in pairwise(i * len(samples) // count for i in range(count + 1))]
        needed = self._needed(samples)
        updates = distribute(
            [[s for s in part if s in needed] for part in parts], self.policy.model, config.micro_batch_tokens
        )
        for part, update in zip(parts, updates, strict=True):
            sizes = len(part), sum(sample.length for sample in part), config.max_new_tokens
            weights = {s: losses.token_weight(config.aggregation, s.length, *sizes) for s in part}
            scored_tokens = max(1, sum(sample.length for sample in part if sample.scored))
            for batch in self._at_the_head(update):
                batch.set_column("engine", lambda sample: sample.tokens.logprobs)
                batch.set_column("mask", lambda sample: sample.tokens.loss_mask)
                batch.set_column("weight", weights.__getitem__)
                batch.set_column("value_weight", lambda sample: sample.tokens.loss_mask * sample.scored)
                batch.columns["value_weight"] /= scored_tokens
                numbers = [number for number, length in enumerate(batch.lengths) for _ in range(length)]
                batch.columns["sample"] = torch.tensor(numbers, dtype=torch.long)
        return updates

    def _needed(self, samples: list[Sample]) -> set[Sample]:
        """A sample with no advantage and no other loss term adds nothing to the gradient, so it skips the pass."""
        config = self.config
        if is_per_token(config):
            return set(samples)
        credit_groups(samples, config.advantage)
        if self.reference or config.entropy_coef or config.moe_balance_coef:
            return set(samples)
        # Broken weights give tied rewards, so some samples, from every engine, are compared with it regardless.
        needed = {sample for sample in samples if sample.advantage}
        checked = {sample.holder for sample in needed}
        for sample in samples:
            if sample.holder not in checked or len(needed) < MIN_CHECKED_SAMPLES:
                needed.add(sample)
                checked.add(sample.holder)
        return needed

    def _score(self, batches: list[MicroBatch]) -> None:
        """The forward passes that the loss needs beforehand, and no others."""
        config = self.config
        if self.reference:
            role = "policy" if self.reference is self.policy.model else "reference"
            with self.residency.using(role), self.reference.without_adapters():
                pipeline.infer(self.reference, batches, "reference", config.temperature)
        if config.updates_per_step * config.passes_per_step > 1 or self._reward_kl_coef:
            with self.residency.using("policy"):
                pipeline.infer(self.policy.model, batches, "old", config.temperature)
        if self.critic:
            with self.residency.using("critic"):
                pipeline.infer(self.critic.model, batches, "value")

    def _train_critic(self, critic: Learner, updates: list[list[MicroBatch]], lr: float) -> dict[str, float]:
        def finish(batch: MicroBatch, values: torch.Tensor) -> Any:
            return losses.value_loss(values, _on_device(batch), self.config.value_clip)

        sums, norms = torch.zeros(len(losses.VALUE_SUMS), dtype=torch.float64), []
        with self.residency.using("critic", training=True):
            for update in updates:
                sums += self._total(critic.backward(update, finish), losses.VALUE_SUMS)
                norms.append(critic.step(lr))
        loss, tokens, clipped = sums.tolist()
        return {
            "critic/loss": loss / len(updates),
            "critic/clip_fraction": clipped / max(tokens, 1),
            "critic/grad_norm": statistics.fmean(norms),
        }

    def _train_policy(self, updates: list[list[MicroBatch]], lr: float | None) -> dict[str, float]:
        """With no rate, during critic warm-up, it only measures."""
        config, model = self.config, self.policy.model

        def finish(batch: MicroBatch, logprobs: torch.Tensor, entropy: torch.Tensor) -> Any:
            return losses.policy_loss(logprobs, entropy, _on_device(batch), config, self.kl_coef)

        sums, norms, max_gap = torch.zeros(len(losses.POLICY_SUMS), dtype=torch.float64), [], 0.0
        with self.residency.using("policy", training=lr is not None), _expert_load(model) as metrics:
            for update in updates:
                if lr is None:
                    records = pipeline.run(model, update, finish, config.temperature)
                else:
                    records = self.policy.backward(update, finish, config.temperature)
                sums += self._total(records, losses.POLICY_SUMS)
                loss, tokens, gap, entropy, kl, clipped = sums.tolist()
                tokens = max(tokens, 1)
                max_gap = max([max_gap, *(record["max_gap"].item() for record in records)])
                self._check_gap(gap / tokens)  # before the step, so that samples from wrong weights teach nothing
                norms.append(0.0 if lr is None else self.policy.step(lr))
        return metrics | {
            "loss": loss / len(updates),
            "lr": lr or 0.0,
            "grad_norm": statistics.fmean(norms),
            "skipped_updates": sum(not math.isfinite(norm) for norm in norms),
            "entropy": entropy / tokens,
            "clip_fraction": clipped / tokens,
            "logprob_gap/mean": gap / tokens,
            "logprob_gap/max": world.largest(max_gap)[0],
            **({"kl": kl / tokens} if self.reference else {}),
        }

    def _total(self, records: list[dict[str, torch.Tensor]], names: tuple[str, ...]) -> torch.Tensor:
        sums = torch.zeros(len(names), dtype=torch.float64)
        if self.policy.model.reports:
            sums += torch.stack([sum(record[name].double() for record in records) for name in names]).cpu()  # type: ignore[misc]
        return world.total(sums)

    def _check_gap(self, gap: float) -> None:
        if self.config.max_logprob_gap and not gap <= self.config.max_logprob_gap:
            raise RunError(
                f"The trainer's log-probs differ from the engine's by {gap:.3g} on average, above --max-logprob-gap "
                f"{self.config.max_logprob_gap:g}. Rounding alone gives about 1e-5 in float32 and 0.01 in bfloat16, so "
                "the two hold different weights or compute different things. The policy was not updated on this. "
                "Remove any --engine-options and run `megarl doctor`; if the gap is expected, raise the limit."
            )


def _on_device(batch: MicroBatch) -> dict[str, torch.Tensor]:
    return {name: device.upload(column) for name, column in batch.columns.items()}


@contextmanager
def _expert_load(model: ShardedModel) -> Iterator[dict[str, float]]:
    """On leaving, the yielded metrics say how evenly the routers spread the tokens."""
    metrics: dict[str, float] = {}
    counts = torch.zeros(model.arch.layers, model.arch.experts, device=device.current())

    def count(router: Any, _: Any, output: tuple[torch.Tensor, torch.Tensor]) -> None:
        counts[(router.layer_number - 1) // 2] += output[1].sum(0)

    hooks = [router.register_forward_hook(count) for router in model.routers()]
    yield metrics
    for hook in hooks:
        hook.remove()
    if model.arch.experts:
        load = world.total(counts.cpu())
        metrics["moe/max_load"] = (load.amax(1) / load.mean(1)).max().item()
        metrics["moe/idle_experts"] = (load == 0).float().mean().item()
