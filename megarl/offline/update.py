"""One update on a batch of examples, and the same figures for held-out batches."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch

from megarl.algorithms import offline_losses
from megarl.algorithms.offline_losses import Sides, Terms
from megarl.config.offline import OfflineSettings
from megarl.offline.batch import ExampleBatch, ExampleHeader, target_sums
from megarl.run.callbacks import Callbacks
from megarl.runtime import device
from megarl.training import pipeline
from megarl.training.expert_load import expert_load
from megarl.training.metric_sums import MetricSums
from megarl.training.micro_batch import MicroBatch
from megarl.training.pass_metrics import pass_metrics
from megarl.training.trainer import Trainer

Metrics = dict[str, float]
# Collective. From pairs' numbers to the reference's log-probs of their sides, [pairs, 2].
Reference = Callable[[Sequence[int]], np.ndarray]


@dataclass(frozen=True)
class OfflineUpdater:
    """Every call is collective. Only DPO has a `reference`."""

    trainer: Trainer
    method: str
    dpo_loss: str
    settings: OfflineSettings
    callbacks: Callbacks = field(default_factory=Callbacks)

    def update(self, batch: ExampleBatch, lr: float, reference: Reference | None = None, wait: bool = True) -> Metrics:
        """Runs one forward and one backward pass, and steps the optimizer.

        Without `wait`, a step on the host goes on beside what follows, up to the next pass's first micro-batch.
        """
        model = self.trainer.model
        ranks = self.trainer.ranks
        sums = MetricSums(offline_losses.TERMS, ranks, model.reports)
        with expert_load(model, ranks) as metrics:
            sums.add(self.trainer.forward_backward_packed(batch.micro_batches, self._loss(batch, reference)))
        self.callbacks.before_optim_step(self.trainer)
        norm = self.trainer.begin_optim_step(lr)
        if wait:
            self.trainer.finish_optim_step()
        self.callbacks.after_optim_step(self.trainer)
        metrics |= self._means(sums, batch.headers) | pass_metrics(model, [batch.micro_batches], ranks)
        return metrics | {
            "lr": lr,
            "grad_norm": norm,
            "skipped_updates": int(not math.isfinite(norm)),
            "tokens/total": sum(sum(header.tokens) for header in batch.headers),
            "tokens/targets": sum(sum(header.targets) for header in batch.headers),
        }

    def evaluate(self, batches: Iterable[ExampleBatch], reference: Reference | None = None) -> Metrics:
        """Returns the figures of all the batches together, as if they were one."""
        sums = MetricSums(offline_losses.TERMS, self.trainer.ranks, self.trainer.model.reports)
        headers = []
        for batch in batches:
            loss = self._loss(batch, reference)
            sums.add(self.trainer.forward_backward_packed(batch.micro_batches, loss, with_gradient=False))
            headers += batch.headers
        return {f"eval/{name}": value for name, value in self._means(sums, headers).items()}

    def _loss(self, batch: ExampleBatch, reference: Reference | None) -> pipeline.BatchLoss:
        headers = batch.headers
        weights = self._weights(headers)
        if self.method == "sft":
            return partial(_weighted, lambda _, logprobs: {"nll": -logprobs.sum()}, weights)
        offsets = reference([one.number for one in headers]) if reference else [(one.margin, 0) for one in headers]
        table = np.stack([np.array([one.targets for one in headers], float), np.array(offsets, float)])
        return partial(_weighted, partial(self._pair_terms, table), weights)

    def _pair_terms(self, table: np.ndarray, batch: MicroBatch, outputs: torch.Tensor) -> Terms:
        """`table` is [2, the step's pairs, 2]: the sides' numbers of targets, and their offsets."""
        pairs = [sequence.index // 2 for sequence in batch.sequences[::2]]
        sides = Sides(target_sums(batch, outputs).view(-1, 2), *device.upload(torch.from_numpy(table[:, pairs])))
        if self.method == "dpo":
            return offline_losses.dpo_terms(sides, self.dpo_loss, self.settings.beta)
        return offline_losses.reward_model_terms(sides, self.settings.center_coef)

    def _weights(self, headers: list[ExampleHeader]) -> dict[str, float]:
        targets = sum(sum(header.targets) if self.method == "sft" else header.targets[0] for header in headers)
        return offline_losses.loss_weights(self.method, self.settings, len(headers), targets)

    def _means(self, sums: MetricSums, headers: list[ExampleHeader]) -> Metrics:
        metrics = {"loss": sum(weight * sums[name] for name, weight in self._weights(headers).items())}
        if self.method == "sft":
            return metrics
        metrics |= {name: sums[name] / len(headers) for name in ("chosen_reward", "rejected_reward")}
        margin = metrics["chosen_reward"] - metrics["rejected_reward"]
        return metrics | {"accuracy": sums["correct"] / len(headers), "margin": margin}


def _weighted(
    terms_of: Callable[[MicroBatch, torch.Tensor], Terms],
    weights: dict[str, float],
    batch: MicroBatch,
    outputs: torch.Tensor,
    *_: torch.Tensor,
) -> tuple[torch.Tensor, Terms]:
    """Returns a micro-batch's share of the update's loss, and its terms for the metrics."""
    terms = terms_of(batch, outputs)
    loss = torch.stack([weight * terms[name] for name, weight in weights.items()]).sum().float()
    return loss, {name: term.detach() for name, term in terms.items()}
