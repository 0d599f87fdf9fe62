"""Supervised training, DPO and reward models on one plain Transformers model, one sequence at a time.

Nothing here imports megarl. A sequence is a line of batches/step_N.jsonl.
"""

import copy

import torch
import torch.nn.functional as F
import transformers

from tests.support import oracle


def load_reward_model(folder):
    kind = transformers.AutoModelForSequenceClassification
    model, found = kind.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager", output_loading_info=True
    )
    assert not found["missing_keys"] and not found["unexpected_keys"] and model.num_labels == 1
    return model


def outputs(model, sequence):
    """`pixels` is the processor's output for the sequence's images."""
    ids, pixels = torch.tensor([sequence["ids"]]), sequence.get("pixels", {})
    if "image_grid_thw" in pixels:
        pixels = pixels | {"mm_token_type_ids": (ids == model.config.image_token_id).int()}
    model.base_model.rope_deltas = None  # or a row without images would take the last row's
    return model(input_ids=ids, **pixels).logits[0]


def target_logprobs(model, sequence):
    ids = torch.tensor(sequence["ids"])
    logprobs = outputs(model, sequence)[:-1].log_softmax(-1)
    return logprobs.gather(1, ids[1:, None])[:, 0][torch.tensor(sequence["loss_mask"][1:], dtype=torch.bool)]


class OfflineOracle:
    def __init__(self, policy, reference=None, **settings):
        defaults = {"beta": 0.1, "loss": "sigmoid", "sft_coef": 0.0, "center_coef": 0.0, "grad_clip": 1.0}
        defaults |= {"weight_decay": 0.0, "adam_betas": (0.9, 0.999), "adam_eps": 1e-8}
        vars(self).update(defaults | settings)
        self.policy = policy
        self.reference = reference or copy.deepcopy(policy)
        self.optimizer = oracle.Oracle._adamw(self, policy, self.lr)

    def figures(self, sequences):
        if self.method == "sft":
            return {"loss": -torch.cat([target_logprobs(self.policy, one) for one in sequences]).mean()}
        chosen, rejected = ([one for one in sequences if one["side"] == side] for side in ("chosen", "rejected"))
        loss, margins = (self._dpo if self.method == "dpo" else self._bradley_terry)(chosen, rejected)
        return {"loss": loss, "accuracy": (margins > 0).float().mean(), "margin": margins.mean()}

    def _dpo(self, chosen, rejected):
        def ratios(side):
            with torch.no_grad():
                before = [target_logprobs(self.reference, one) for one in side]
            return [target_logprobs(self.policy, one) - old for one, old in zip(side, before, strict=True)]

        pairs = list(zip(ratios(chosen), ratios(rejected), strict=True))
        sums = torch.stack([won.sum() - lost.sum() for won, lost in pairs])
        means = torch.stack([won.mean() - lost.mean() for won, lost in pairs])
        losses = {
            "sigmoid": -F.logsigmoid(self.beta * sums),
            "sigmoid_norm": -F.logsigmoid(self.beta * means),
            "ipo": (means - 1 / (2 * self.beta)) ** 2,
        }
        supervised = -torch.cat([target_logprobs(self.policy, one) for one in chosen]).mean()
        return losses[self.loss].mean() + self.sft_coef * supervised, self.beta * sums

    def _bradley_terry(self, chosen, rejected):
        won, lost = (torch.cat([outputs(self.policy, one) for one in side]) for side in (chosen, rejected))
        wanted = torch.tensor([one.get("margin", 0.0) for one in chosen])
        return -F.logsigmoid(won - lost - wanted).mean() + self.center_coef * ((won + lost) ** 2).mean(), won - lost

    def step(self, sequences):
        self.optimizer.zero_grad()
        figures = self.figures(sequences)
        figures["loss"].backward()
        figures["grad_norm"] = torch.nn.utils.clip_grad_norm_(self.policy.parameters(), self.grad_clip or float("inf"))
        self.optimizer.step()
        return {name: value.item() for name, value in figures.items()}
