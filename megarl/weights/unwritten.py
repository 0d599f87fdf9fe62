"""Find the elements that a sync did not write, by making all of them NaN before it."""

import torch

from megarl.errors import RunError
from megarl.weights.engine_fp8 import FP8

_FP8_NAN = 0x7F  # as a signed byte, no other value is as large


def mark_unwritten(parameters: dict[str, torch.Tensor]) -> None:
    for parameter in parameters.values():
        parameter.data.fill_(torch.nan)


def check_written(parameters: dict[str, torch.Tensor]) -> None:
    """Raises if a parameter holds NaN. It makes no copy of one, and waits for the device once."""
    flags = [p.view(torch.int8).max() == _FP8_NAN if p.dtype == FP8 else p.max().isnan() for p in parameters.values()]
    if missed := [name for name, has_nan in zip(parameters, torch.stack(flags).tolist(), strict=True) if has_nan]:
        raise RunError(
            f"After the weight sync, the engine's {missed[0]} is partly unwritten or NaN ({len(missed)} in all). "
            "Nothing was sampled with it. Run `megarl doctor --train` with the same flags."
        )
