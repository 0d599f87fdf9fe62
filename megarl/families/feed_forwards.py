"""The blocks that work on each token alone."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from megarl.families.blocks import Block
from megarl.families.weight_spec import Weight

# Of the clamped activation: gate * sigmoid(gain * gate) * (up + 1). vLLM's kernels have these two built in.
CLAMPED_GAIN = 1.702
CLAMP_LIMIT = 7.0
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True, kw_only=True)
class FeedForward(Block):
    width: int
    input_norm: str = "post_attention_layernorm"  # an MLP may have none
    activation: Literal["silu", "gelu_tanh", "clamped", "squared_relu"] = "silu"

    @property
    def is_gated(self) -> bool:
        return self.activation != "squared_relu"

    @property
    def matrices(self) -> int:
        """Counts an MLP's projections, which is also how many vectors of its width it keeps for backward."""
        return 3 if self.is_gated else 2

    @property
    def shape(self) -> str:
        return f"MLP width {self.width}"

    def splits_over(self, tp: int, engine: bool) -> bool:
        return self.width % tp == 0

    def _norm(self) -> Weight:
        return self._weight("pre_mlp_layernorm", {self.input_norm: self.hidden}, 0, "whole")

    def _mlp(self, name: str, stored: str, width: int) -> Iterator[Weight]:
        inputs = {f"{stored}.{projection}": width for projection in PROJECTIONS[-self.matrices : -1]}
        fused = f"{stored}.gate_up_proj" if self.is_gated else ""
        yield self._weight(f"{name}.linear_fc1", inputs, self.hidden, "rows", fused).taking_fp8()
        yield self._weight(f"{name}.linear_fc2", {f"{stored}.down_proj": self.hidden}, width, "cols").taking_fp8()


@dataclass(frozen=True, kw_only=True)
class Mlp(FeedForward):
    @property
    def lora_targets(self) -> tuple[str, ...]:
        return PROJECTIONS[-self.matrices :]

    def weights(self) -> Iterator[Weight]:
        if self.input_norm:
            yield self._norm()
        yield from self._mlp("mlp", "mlp", self.width)
        yield from self._output_norm("mlp_bda")

    @property
    def multiplies(self) -> int:
        return self.matrices * self.hidden * self.width

    def activations(self, tp: int) -> float:
        return self.matrices * self.width / tp

    def engine_activations(self, tp: int) -> float:
        return self.matrices * self.width / tp + self.hidden


@dataclass(frozen=True, kw_only=True)
class Experts(FeedForward):
    """`width` is one expert's. Sizes assume that the experts are evenly loaded."""

    count: int
    per_token: int
    renormalize: bool = True  # the chosen experts' probabilities
    module: str = "mlp"  # the block's attribute in checkpoints and in vLLM
    router_module: str = "gate"
    # All but the last read the block's input. A gated one that is one tensor has a gate's and an up's rows by turns.
    projections: tuple[str, ...] = PROJECTIONS
    latent: int = 0  # if set, the routed experts work at this width, between two projections that all tokens share
    has_biases: bool = False  # on the router and on each expert's projections
    transposed: bool = False  # whether Transformers' class stacks them as [experts, inputs, outputs]
    sigmoid: bool = False  # in place of softmax. The choice, but not the weighting, then adds a stored bias
    bias_in_router: bool = True  # or that bias is stored in the block itself
    router_keeps_float32: bool = False
    groups: int = 1  # of neighbouring experts
    groups_per_token: int = 1
    routed_scale: float = 1.0
    shared_width: int = 0  # of an MLP that every token passes through
    shared_module: str = "shared_experts"
    shared_gate: bool = False

    @property
    def experts_module(self) -> str:
        """The path of the routed experts in their layer."""
        return f"{self.module}.experts"

    @property
    def expert_hidden(self) -> int:
        """The width of a routed expert's input and output."""
        return self.latent or self.hidden

    @property
    def stacks(self) -> dict[str, tuple[int, int]]:
        """By the names of Transformers' two stacked parameters, the outputs and inputs of one expert in each."""
        first = "gate_up_proj" if self.is_gated else "up_proj"
        return {
            first: ((self.matrices - 1) * self.width, self.expert_hidden),
            "down_proj": (self.expert_hidden, self.width),
        }

    @property
    def shape(self) -> str:
        return super().shape + (f", shared width {self.shared_width}" if self.shared_width else "")

    @property
    def lora_targets(self) -> tuple[str, ...]:
        adaptable = (weight for weight in replace(self, count=1).weights() if weight.cols and weight.cut != "whole")
        return tuple(dict.fromkeys(key.split(".")[-2] for weight in adaptable for key, _ in weight.parts))

    def splits_over(self, tp: int, engine: bool) -> bool:
        return self.width % tp == self.shared_width % tp == 0

    def weights(self) -> Iterator[Weight]:
        router = {f"{self.module}.{self.router_module}": self.count}
        shared = f"{self.module}.{self.shared_module}"
        yield self._norm()
        yield replace(self._weight("mlp.router", router, self.hidden, "whole"), keeps_float32=self.router_keeps_float32)
        if self.has_biases:
            yield self._weight("mlp.router", router, 0, "whole", kind="bias")
        if self.sigmoid:
            owner = router if self.bias_in_router else {self.module: self.count}
            bias = self._weight("mlp.router", owner, 0, "whole", kind="e_score_correction_bias")
            yield replace(bias, name="mlp.router.expert_bias", trained=False, is_constant=True)
        if self.shared_width:
            yield from self._mlp("mlp.shared_experts", shared, self.shared_width)
        if self.shared_gate:
            gate_row = self._weight("", {f"{shared}_gate": 1}, self.hidden, "whole")
            yield replace(gate_row, name="mlp.shared_experts.gate_weight")
        if self.latent:
            yield self._weight("mlp.to_latent", {f"{self.module}.fc1_latent_proj": self.latent}, self.hidden, "whole")
            yield self._weight("mlp.from_latent", {f"{self.module}.fc2_latent_proj": self.hidden}, self.latent, "whole")
        for expert in range(self.count):
            yield from self._expert(expert)

    def _expert(self, expert: int) -> Iterator[Weight]:
        stacked = f"model.layers.{self.layer}.{self.experts_module}.routed_experts."
        *inputs, down = (f"{self.experts_module}.{expert}.{name}" for name in self.projections)
        hidden = self.expert_hidden
        first = dict.fromkeys(inputs, (self.matrices - 1) * self.width // len(inputs))
        last = {down: hidden}

        def placed(weight: Weight, name: str, engine_name: str, **fields: Any) -> Weight:
            return replace(
                weight, name=f"mlp.experts.{name}", engine_name=stacked + engine_name, expert=expert, **fields
            )

        yield placed(self._weight("", first, hidden, "rows"), "gate_up.weight", "w13_weight", takes_fp8=True)
        yield placed(self._weight("", last, self.width, "cols"), "down.weight", "w2_weight", takes_fp8=True)
        if self.has_biases:
            yield placed(self._weight("", first, 0, "rows", kind="bias"), "gate_up_bias", "w13_bias")
            yield placed(self._weight("", last, 0, "whole", kind="bias"), "down_bias", "w2_bias", engine_adds_once=True)

    @property
    def expert_multiplies(self) -> int:
        """Counts those of one routed expert."""
        return self.matrices * self.expert_hidden * self.width

    @property
    def multiplies(self) -> int:
        shared = self.hidden * (self.matrices * self.shared_width + 2 * self.latent)
        return self.per_token * self.expert_multiplies + shared

    def activations(self, tp: int) -> float:
        routed = self.per_token * (self.matrices * self.width / tp + 4 * self.expert_hidden)
        return routed + 4 * self.count + (self.matrices * self.shared_width + self.latent) / tp

    def engine_activations(self, tp: int) -> float:
        routed = self.per_token * (self.matrices * self.width / tp + self.expert_hidden)
        return routed + self.matrices * self.shared_width / tp
