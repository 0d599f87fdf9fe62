"""A script's loss on whole sequences, as a loss on a micro-batch."""

import traceback
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from megarl.datum import Datum
from megarl.errors import UsageError
from megarl.runtime import device
from megarl.training.micro_batch import MicroBatch


class SequenceLoss:
    """Calls the script's function once for each datum, or for each of the `tuples` of indices into `data`.

    Only the last stage calls it, and raising there would leave the other stages waiting. So a failure counts as a
    loss of 0 and is kept in `problems`, for all ranks to raise after the pass.
    """

    def __init__(self, function: Callable[..., Any], data: dict[int, Datum], tuples: list[list[int]] | None) -> None:
        self.function = function
        self.data = data
        self.tuples = tuples and {indices[0]: indices for indices in tuples}
        self.problems: list[str] = []

    def __call__(self, batch: MicroBatch, outputs: torch.Tensor, *_: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        total = outputs[:0].sum()  # so that an empty micro-batch has a backward too
        try:
            if not self.problems:
                total = total + sum(self._losses(batch, outputs))
        except UsageError as error:
            self.problems.append(str(error))
        except Exception as error:
            self.problems.append(f"the loss raised an error:\n{''.join(traceback.format_exception(error)).rstrip()}")
        return total, total.detach()

    def _losses(self, batch: MicroBatch, outputs: torch.Tensor) -> list[torch.Tensor]:
        masks, logprobs, inputs = {}, {}, {}
        for index, own in batch.split(outputs).items():
            datum = self.data[index]
            masks[index] = device.upload(torch.tensor(datum.loss_mask))
            logprobs[index] = torch.where(masks[index], F.pad(own, (len(datum.ids) - len(own), 0)), 0)
            inputs[index] = {name: device.upload(torch.tensor(values)) for name, values in datum.inputs.items()}
        if not self.tuples:
            return [_sum_of_targets(self.function(logprobs[n], inputs[n]), masks[n]) for n in logprobs]
        here = [self.tuples[index] for index in logprobs if index in self.tuples]
        return [_scalar(self.function([logprobs[n] for n in own], [inputs[n] for n in own])) for own in here]


def _sum_of_targets(losses: Any, mask: torch.Tensor) -> torch.Tensor:
    if not isinstance(losses, torch.Tensor) or losses.shape != mask.shape:
        raise UsageError(
            f"the loss returned {_described(losses)}, and must return a tensor as long as the ids, with one loss for "
            "each token. For a loss on whole sequences, give the data as tuples."
        )
    return torch.where(mask, losses, 0).float().sum()


def _scalar(loss: Any) -> torch.Tensor:
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        raise UsageError(f"the loss returned {_described(loss)}, and for a tuple must return a tensor of one number.")
    return loss.float().sum()


def _described(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return f"a {type(value).__name__}"
    return "one number" if value.dim() == 0 else f"a tensor of {value.dim()} dimensions or of another length"
