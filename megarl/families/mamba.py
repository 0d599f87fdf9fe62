"""The Mamba2 block."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from megarl.families.blocks import Block
from megarl.families.weight_spec import Weight


@dataclass(frozen=True, kw_only=True)
class Mamba2(Block):
    """A short convolution, then a matrix for each head that every token decays and adds to, then a gated norm."""

    heads: int
    head_size: int
    groups: int  # of heads, which share a key and a query (the paper's B and C) and are normalised together
    state_size: int  # of a key or a query
    taps: int  # of the convolution
    conv_bias: bool

    @property
    def lora_targets(self) -> tuple[str, ...]:
        """Not `out_proj`, for which PEFT refuses an adapter."""
        return ("in_proj",)

    @property
    def values(self) -> int:
        return self.heads * self.head_size

    @property
    def channel_sections(self) -> tuple[int, int, int]:
        """The convolution's channels for values, keys and queries."""
        return self.values, self.groups * self.state_size, self.groups * self.state_size

    @property
    def channels(self) -> int:
        return sum(self.channel_sections)

    def weights(self) -> Iterator[Weight]:
        own = "self_attention."
        sections = (self.values, *self.channel_sections, self.heads)  # with the gate first and the steps last
        inputs = self._weight(own + "inputs", {"mixer.in_proj": sum(sections)}, self.hidden, "rows")
        taps = self._weight("", {"mixer.conv1d": self.channels}, self.taps, "rows")
        bias = self._weight("", {"mixer.conv1d": self.channels}, 0, "rows", kind="bias")
        a_log, skip, dt_bias = (
            self._weight("self_attention", {"mixer": self.heads}, 0, "rows", kind=kind).keeping_float32()
            for kind in ("A_log", "D", "dt_bias")
        )
        norm = self._weight("", {"mixer.norm": self.values}, 0, "rows").keeping_float32()
        yield self._weight("input_layernorm", {"norm": self.hidden}, 0, "whole")
        yield replace(inputs, sections=sections)  # no FP8: the state would carry its errors
        yield replace(taps, name=own + "taps", sections=self.channel_sections, middle=(1,))
        if self.conv_bias:
            yield replace(bias, name=own + "conv_bias", sections=self.channel_sections)
        yield replace(a_log, engine_name=a_log.engine_name.removesuffix("_log"), engine_holds_negative_exp=True)
        yield from (skip, dt_bias)
        yield replace(norm, name=own + "norm_weight", engine_rounds=True)
        yield self._weight(own + "output", {"mixer.out_proj": self.hidden}, self.values, "cols").taking_fp8()

    @property
    def shape(self) -> str:
        return f"{self.heads} Mamba2 heads in {self.groups} groups"

    def splits_over(self, tp: int, engine: bool) -> bool:
        return self.groups % tp == 0

    def splits_tokens_over(self, tp: int, cp: int) -> bool:
        return self.heads % (tp * cp) == 0

    @property
    def multiplies(self) -> int:
        """The scan writes the state, reads it, and does about as much again within its chunks."""
        return self.hidden * (self.channels + 2 * self.values + self.heads) + 3 * self.values * self.state_size

    def activations(self, tp: int) -> float:
        """The scan's kernel takes a key and a query for every head."""
        return (4 * self.channels + 4 * self.values + 2 * self.heads * self.state_size) / tp

    def exchanged(self, tp: int, cp: int) -> float:
        return (self.channels + self.values) / tp

    def engine_activations(self, tp: int) -> float:
        """With a state in float32 for each chunk of 128 tokens, before and after it is passed on."""
        return (2 * self.channels + 3 * self.values + 4 * self.values * self.state_size / 128) / tp

    def state_bytes(self, tp: int, item_size: int) -> int:
        """The matrices, in float32, and the convolution's last inputs."""
        return (4 * self.values * self.state_size + item_size * self.channels * (self.taps - 1)) // tp
