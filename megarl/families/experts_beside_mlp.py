"""Experts beside a dense MLP."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from megarl.families.feed_forwards import Experts
from megarl.families.weight_spec import Weight


@dataclass(frozen=True, kw_only=True)
class ExpertsBesideMlp(Experts):
    """The shared expert is the layer's MLP. It and the routed experts each have a norm before them and one after.

    The router has a norm of its own, and a factor on each expert's weight.
    """

    @property
    def experts_module(self) -> str:
        return "experts"

    def weights(self) -> Iterator[Weight]:
        norms = {
            "shared_input_norm": "pre_feedforward_layernorm",
            "shared_output_norm": "post_feedforward_layernorm_1",
            "routed_input_norm": "pre_feedforward_layernorm_2",
            "routed_output_norm": "post_feedforward_layernorm_2",
        }
        for name, stored in norms.items():
            yield self._weight(f"mlp.{name}", {stored: self.hidden}, 0, "whole")
        scale = self._weight("", {"router": self.hidden}, 0, "whole", kind="scale")
        yield replace(scale, name="mlp.router.norm.weight")
        yield self._weight("mlp.router", {"router.proj": self.count}, self.hidden, "whole")
        yield self._weight("mlp.router", {"router": self.count}, 0, "whole", kind="per_expert_scale")
        yield from self._mlp("mlp.shared_experts", "mlp", self.shared_width)
        yield from self._output_norm("mlp_bda")
        for expert in range(self.count):
            yield from self._expert(expert)

    def activations(self, tp: int) -> float:
        """Adds two more norms' outputs, the inputs of three, and the activation before its weighting."""
        return super().activations(tp) + (5 * self.hidden + self.per_token * self.width) / tp
