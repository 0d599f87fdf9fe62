"""The losses of supervised training, DPO and reward models, written out for plain Transformers models."""

import torch
import torch.nn.functional as F

from megarl.commands.doctor.hf_reference import Continuation, HfModel
from megarl.config.root_config import Config
from megarl.datum import Datum
from megarl.examples import Example


def backward(config: Config, policy: HfModel, reference: HfModel, examples: list[Example]) -> float:
    """Adds the gradient of one update's loss to the policy, and returns that loss."""
    if config.method == "sft":
        loss = -torch.cat([_target_logprobs(policy, one) for each in examples for one in each.sequences]).mean()
    elif config.method == "dpo":
        loss = _dpo_loss(config, policy, reference, examples)
    else:
        loss = torch.stack([_bradley_terry_loss(policy, pair, config.center_coef) for pair in examples]).mean()
    loss.backward()
    return loss.item()


def _dpo_loss(config: Config, policy: HfModel, reference: HfModel, pairs: list[Example]) -> torch.Tensor:
    """Rafailov et al. (2023), or IPO (Azar et al. 2023). All but the first compare the sides' means over tokens."""
    losses = []
    chosen = []
    for pair in pairs:
        won, lost = (_target_logprobs(policy, side) for side in pair.sequences)
        with torch.no_grad():
            won_before, lost_before = (_target_logprobs(reference, side) for side in pair.sequences)
        reduce = torch.sum if config.loss == "sigmoid" else torch.mean
        lead = reduce(won - won_before) - reduce(lost - lost_before)
        losses.append((lead - 0.5 / config.beta) ** 2 if config.loss == "ipo" else F.softplus(-config.beta * lead))
        chosen.append(won)
    return torch.stack(losses).mean() - config.sft_coef * torch.cat(chosen).mean()


def _bradley_terry_loss(model: HfModel, pair: Example, center_coef: float) -> torch.Tensor:
    # A value is read before each token, so one more token gets the value of the whole text.
    won, lost = (model.values(Continuation(side.ids.tolist(), _images(side), [0]))[0] for side in pair.sequences)
    return F.softplus(lost - won + pair.margin) + center_coef * (won + lost) ** 2


def _target_logprobs(model: HfModel, sequence: Datum) -> torch.Tensor:
    ids = sequence.ids.tolist()
    return model.logprobs(Continuation(ids[:1], _images(sequence), ids[1:]))[torch.tensor(sequence.loss_mask[1:])]


def _images(sequence: Datum) -> list[object]:
    return [image.read() for image in sequence.images]
