"""What recurrent blocks share: a short convolution and a scan over packed runs, which begin where their prompt ended.

With context parallelism a rank convolves and scans all tokens of some heads, as in attention.
"""

from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from megarl.models import context_parallel
from megarl.models.packed_attention import Segments
from megarl.runtime import device

CHUNK = 64
TUNING_LENGTHS = [1024] * 4  # the kernels keep one choice for all lengths


class Runs(NamedTuple):
    lengths: list[int]
    starts: Tensor
    starts_on_host: Tensor

    @classmethod
    def of(cls, lengths: list[int]) -> "Runs":
        starts = torch.tensor([0, *accumulate(lengths)])
        return cls(lengths, device.upload(starts), starts)

    def chunks(self, *packed: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """Yields tensors of [tokens, heads, size] in chunks of [runs, heads, tokens, size], padded with zeros."""
        padded = (pad_sequence(list(x.split(self.lengths)), batch_first=True).transpose(1, 2) for x in packed)
        return zip(*(x.split(CHUNK, 2) for x in padded), strict=True)

    def packed(self, chunks: list[Tensor]) -> Tensor:
        """Returns such chunks as [tokens, heads, size]."""
        by_run = torch.cat(chunks, 2).transpose(1, 2)
        return torch.cat([run[:length] for run, length in zip(by_run, self.lengths, strict=True)])


# From a named tuple of inputs, each [tokens, heads, ...], their runs and the states that those begin with, to the
# outputs, and the last states of runs that began without one.
Scan = Callable[[Any, Runs, Tensor | None], tuple[Tensor, Tensor]]


class Order(NamedTuple):
    """A micro-batch with all prompts first and all responses after them, so that each kind takes one call."""

    prompts: Runs  # padding too
    responses: Runs
    parents: Tensor  # [responses] each one's prompt
    rows: Tensor  # [tokens] the micro-batch's row at each place
    places: Tensor  # [tokens] the reverse
    spaced: Tensor  # rows, with each run led by those that its convolution reads; one past the last for zeros
    convolved: Tensor  # [tokens] where each place is in that convolution's output

    @classmethod
    def of(cls, segments: Segments, taps: int) -> "Order":
        """Returns the order for a convolution with so many taps. It is worked out once for a micro-batch."""
        if taps not in segments.orders:
            segments.orders[taps] = cls._work_out(segments, taps - 1)
        return segments.orders[taps]

    @classmethod
    def _work_out(cls, segments: Segments, history: int) -> "Order":
        lengths = segments.query_lengths
        before = segments.prompts
        *starts, nothing = accumulate(lengths, initial=0)
        prompts = [number for number, prompt in enumerate(before) if prompt is None]
        responses = [number for number, prompt in enumerate(before) if prompt is not None]
        rows = []
        spaced = []
        convolved = []
        at = 0
        for number in prompts + responses:
            prompt = before[number]
            past = range(0) if prompt is None else range(starts[prompt], starts[prompt] + lengths[prompt])
            past = past[max(0, len(past) - history) :]
            rows.append(torch.arange(starts[number], starts[number] + lengths[number]))
            spaced += [torch.full((history - len(past),), nothing), torch.arange(past.start, past.stop), rows[-1]]
            convolved.append(torch.arange(at, at + lengths[number]))
            at += history + lengths[number]
        ranks: dict[int | None, int] = {number: rank for rank, number in enumerate(prompts)}
        parents = torch.tensor([ranks[before[n]] for n in responses], dtype=torch.long)
        order = torch.cat(rows)
        indexes = parents, order, order.argsort(), torch.cat(spaced), torch.cat(convolved)
        first, second = (Runs.of([lengths[number] for number in kind]) for kind in (prompts, responses))
        return cls(first, second, *map(device.upload, indexes))

    def to_places(self, x: Tensor) -> Tensor:
        """Exchanges [this rank's tokens, heads, ...] for [places, this rank's heads, ...]."""
        return context_parallel.to_heads(x).index_select(0, self.rows)

    def to_tokens(self, x: Tensor) -> Tensor:
        """The reverse of `to_places`."""
        return context_parallel.to_tokens(x.index_select(0, self.places))

    def convolve(self, x: Tensor, taps: Tensor, bias: Tensor | None = None) -> Tensor:
        """Like `to_places`, through a causal convolution of each channel and SiLU.

        `x` is [this rank's tokens, heads, channels], `taps` is [heads, channels, taps] and `bias` [heads, channels].
        """
        own = context_parallel.own_run(len(taps))
        x = context_parallel.to_heads(x)
        taps = taps[own].flatten(0, 1)[:, None]
        bias = None if bias is None else bias[own].flatten()
        spaced = F.pad(x.flatten(1), (0, 0, 0, 1)).index_select(0, self.spaced)
        mixed = F.conv1d(spaced.T[None], taps, bias, groups=len(taps))[0].T
        return F.silu(mixed.index_select(0, self.convolved)).view(x.shape)

    def scan(self, scan: Scan, steps: Any) -> Tensor:
        """Returns the outputs at all places: of the prompts, and of each response from its prompt's last state."""
        cut = sum(self.prompts.lengths)
        mixed, states = scan(steps._make(x[:cut] for x in steps), self.prompts, None)
        if not self.responses.lengths:
            return mixed
        begun = states.index_select(0, self.parents)
        return torch.cat([mixed, scan(steps._make(x[cut:] for x in steps), self.responses, begun)[0]])


def has_kernel(where: torch.device, dtype: torch.dtype) -> bool:
    """Whether a scan uses flash-linear-attention's Triton kernels."""
    return where.type != "cpu" and dtype != torch.float32


def tuning_input(value: float, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Returns an input for `tune`, with this shape for each token."""
    return torch.full((sum(TUNING_LENGTHS), *shape), value, dtype=dtype, device=device.current(), requires_grad=True)


def tune(kernel: Scan, steps: Any, backward: bool) -> None:
    """Make each kind of call that a pass makes, so that Triton compiles and times the kernels' configurations now."""
    runs = Runs.of(TUNING_LENGTHS)
    with torch.set_grad_enabled(backward):
        prompts, states = kernel(steps, runs, None)
        responses, _ = kernel(steps, runs, states)
        if backward:
            (prompts + responses).sum().backward()
