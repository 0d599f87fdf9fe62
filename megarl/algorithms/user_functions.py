"""The user's own advantage and loss. Each is given the tensors that its parameters name."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from megarl.errors import RunError, UsageError, first_line, suggest

OFFERED = {
    "advantage": ("rewards", "groups", "mask", "engine_logprobs", "tasks", "scores"),
    "loss": (
        "logprobs",
        "old_logprobs",
        "advantages",
        "mask",
        "entropy",
        "engine_logprobs",
        "reference_logprobs",
        "teacher_logprobs",
    ),
}


class UserFunction:
    def __init__(self, kind: str, name: str, function: Callable[..., Any], score_names: Sequence[str] = ()) -> None:
        self.function = function
        self.score_names = score_names  # the keys of an advantage's `scores`
        self.name = f"--{kind} {name}"
        if not callable(function):
            raise UsageError(f"{self.name} is not a function.")
        offered = OFFERED[kind]
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        self.named = [p.name for p in named]
        self.required = [p.name for p in named if p.default is p.empty]
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self.wanted = offered if takes_any else tuple(p.name for p in named if p.name in offered)
        if unknown := [name for name in self.required if name not in offered]:
            raise UsageError(
                f"{self.name} requires {unknown[0]}, but gets only {', '.join(offered)}.{suggest(unknown[0], offered)}"
            )

    def __call__(self, tensors: Mapping[str, Any], *shapes: torch.Size) -> torch.Tensor:
        """The result must have one of the `shapes`. The function gets copies, which it may change."""
        try:
            result = self.function(**{name: _copy(tensors[name]) for name in self.wanted if name in tensors})
        except Exception as error:
            raise RunError(f"{self.name} raised {type(error).__name__}: {first_line(error)}") from error
        if not isinstance(result, torch.Tensor) or result.shape not in shapes:
            got = (
                f"the shape {list(result.shape)}" if isinstance(result, torch.Tensor) else f"a {type(result).__name__}"
            )
            wanted = " or ".join(str(list(shape)) for shape in shapes)
            raise RunError(f"{self.name} returned {got}, and must return a tensor of the shape {wanted}.")
        return result.float()

    def not_finite(self, count: float, hint: str = "") -> RunError:
        return RunError(
            f"{self.name} returned NaN or infinity for {count:,.0f} sampled tokens. "
            f"The policy was not updated on this.{hint}"
        )


def _copy(value: torch.Tensor | list[str] | dict[str, torch.Tensor]) -> Any:
    if isinstance(value, dict):
        return {name: one.clone() for name, one in value.items()}
    return list(value) if isinstance(value, list) else value.clone()


def token_losses(loss: UserFunction, tensors: Mapping[str, torch.Tensor], lengths: list[int]) -> torch.Tensor:
    """A call for each sample, so that the result cannot depend on which samples share a micro-batch."""
    if not lengths:
        return tensors["logprobs"]
    parts = {name: tensors[name].split(lengths) for name in loss.wanted if name in tensors}
    samples = ({name: values[at] for name, values in parts.items()} for at in range(len(lengths)))
    return torch.cat([loss(one, torch.Size([length])) for one, length in zip(samples, lengths, strict=True)])
