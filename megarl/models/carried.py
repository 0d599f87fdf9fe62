"""Tensors that one block makes and later blocks read, such as shared keys and values.

Recomputation runs a backward of its own for each layer, and a pipeline one for each chunk, so autograd cannot connect
the two ends. A reader adds its gradient to the micro-batch's store, from which the writer takes the sum. Both pass the
hidden state through, and that puts every reader's backward before the writer's.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor


@dataclass
class Store:
    """One micro-batch's tensors, by name. Each is [this rank's tokens, 1, width]."""

    values: dict[str, Tensor] = field(default_factory=dict)
    gradients: dict[str, Tensor] = field(default_factory=dict)

    def write(self, hidden: Tensor, values: dict[str, Tensor]) -> Tensor:
        """Keeps the values. Returns `hidden`, which the caller must go on with."""
        return _Write.apply(self, list(values), hidden, *values.values())

    def read(self, hidden: Tensor, *names: str) -> tuple[Tensor, ...]:
        """Returns `hidden`, which the caller must go on with, and then the values."""
        return _Read.apply(self, names, hidden)


class _Write(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, store: Store, names: list[str], hidden: Tensor, *values: Tensor) -> Tensor:
        ctx.store = store
        ctx.names = names
        store.values |= {name: value.detach() for name, value in zip(names, values, strict=True)}
        return hidden.view_as(hidden)

    @staticmethod
    def backward(ctx: Any, d_hidden: Tensor) -> Any:
        for name in ctx.names:
            del ctx.store.values[name]
        return None, None, d_hidden, *map(ctx.store.gradients.pop, ctx.names)


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, store: Store, names: tuple[str, ...], hidden: Tensor) -> Any:
        ctx.store = store
        ctx.names = names
        return hidden.view_as(hidden), *(store.values[name].detach() for name in names)

    @staticmethod
    def backward(ctx: Any, d_hidden: Tensor, *d_values: Tensor) -> Any:
        gradients = ctx.store.gradients
        for name, d_value in zip(ctx.names, d_values, strict=True):
            gradients[name] = gradients[name] + d_value if name in gradients else d_value
        return None, None, d_hidden


def send_between_chunks(decoder: Any, received: dict[str, int], sent: dict[str, int]) -> None:
    """Makes a pipeline chunk take and give the tensors of these widths, as further columns of its hidden state."""
    if received:
        decoder.register_forward_pre_hook(partial(_unpack, received), with_kwargs=True)
    if sent:
        decoder.register_forward_hook(partial(_pack, sent), with_kwargs=True)


def _unpack(widths: dict[str, int], decoder: Any, _: Any, kwargs: dict[str, Any]) -> None:
    hidden, *values = decoder.input_tensor.split([decoder.config.hidden_size, *widths.values()], -1)
    store = kwargs["packed_seq_params"].carried
    decoder.input_tensor = store.write(hidden.contiguous(), dict(zip(widths, values, strict=True)))


def _pack(widths: dict[str, int], _: Any, __: Any, kwargs: dict[str, Any], hidden: Tensor) -> Tensor:
    return torch.cat(kwargs["packed_seq_params"].carried.read(hidden, *widths), -1)
