"""Per-layer embeddings: each token has a narrow input for every layer, which a block of that layer gates in."""

from collections.abc import Iterator
from dataclasses import dataclass

from megarl.families.blocks import Block, Carried
from megarl.families.weight_spec import Cut, Weight


def input_name(layer: int) -> str:
    """Returns the name under which a layer's input is carried."""
    return f"input {layer}"


@dataclass(frozen=True, kw_only=True)
class LayerEmbeddings(Block):
    """Makes all layers' inputs, from a table and from the tokens' embeddings. It leaves those as they are."""

    has_whole_projections = True

    vocab: int
    layers: int
    width: int  # of one layer's input

    def weights(self) -> Iterator[Weight]:
        def own(name: str, stored: str, rows: int, cols: int, cut: Cut, engine_heads: int = 0) -> Weight:
            key = f"model.{stored}.weight"
            return Weight(f"self_attention.{name}.weight", key, ((key, rows),), cols, cut, 0, engine_heads=engine_heads)

        inputs = self.layers * self.width
        yield own("table", "embed_tokens_per_layer", self.vocab, inputs, "vocab")
        yield own("projection", "per_layer_model_projection", inputs, self.hidden, "whole", engine_heads=inputs)
        yield own("norm", "per_layer_projection_norm", self.width, 0, "whole")

    @property
    def shape(self) -> str:
        return f"{self.layers * self.width} per-layer inputs"

    def splits_over(self, tp: int, engine: bool) -> bool:
        return not engine or self.layers * self.width % tp == 0

    @property
    def multiplies(self) -> int:
        return self.hidden * self.layers * self.width

    def activations(self, tp: int) -> float:
        return self.layers * self.width / tp

    def engine_activations(self, tp: int) -> float:
        return 3 * self.layers * self.width


@dataclass(frozen=True, kw_only=True)
class LayerInput(Block):
    """Multiplies the layer's input by a gate from the hidden state, and projects that up."""

    has_whole_projections = True

    width: int

    def weights(self) -> Iterator[Weight]:
        yield self._weight("self_attention.gate", {"per_layer_input_gate": self.width}, self.hidden, "whole")
        yield self._weight("self_attention.output", {"per_layer_projection": self.hidden}, self.width, "whole")
        yield from self._output_norm("self_attn_bda")

    @property
    def shape(self) -> str:
        return ""

    def splits_over(self, tp: int, engine: bool) -> bool:
        return True

    @property
    def multiplies(self) -> int:
        return 2 * self.hidden * self.width

    def activations(self, tp: int) -> float:
        return 3 * self.width / tp

    def carried(self, tp: int) -> Carried:
        return Carried(input_name(self.layer), 0, self.width)
