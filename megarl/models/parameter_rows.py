"""Rows of a parameter, seen as a matrix, on the device: from the parameter itself, or from the host's copy of it."""

from collections.abc import Callable
from functools import cache

import torch

from megarl.runtime import device
from megarl.runtime.offload import Allocation
from megarl.weights.layouts import matrix

RowsOf = Callable[[torch.Tensor, slice], torch.Tensor]


def rows_in_place(parameter: torch.Tensor, rows: slice) -> torch.Tensor:
    return matrix(parameter.detach())[rows]


def rows_from_host(weights: Allocation) -> RowsOf:
    """Returns a reader for parameters that are offloaded. Whole rows lie together, so they need no staging copy."""

    @cache
    def on_host(parameter: torch.Tensor) -> torch.Tensor:
        return matrix(weights.host_copy(parameter).view(parameter.shape))

    return lambda parameter, rows: on_host(parameter)[rows].to(device.current(), non_blocking=True)
