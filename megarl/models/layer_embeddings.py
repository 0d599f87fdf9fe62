"""The block that makes every layer's input, in Megatron."""

from typing import Any

import torch
from megatron.core.tensor_parallel import VocabParallelEmbedding
from megatron.core.transformer import ModuleSpec

from megarl.families.layer_inputs import LayerEmbeddings, input_name
from megarl.models.packed_attention import Segments
from megarl.models.parts import Linears, ModelConfig, Norm, WholeLinear, mixer_spec

SYMBOL = "*"
SLOT = "attention_layer"


def options(block: LayerEmbeddings) -> dict[str, Any]:
    return {}


def spec(block: LayerEmbeddings, linears: Linears) -> ModuleSpec:
    return mixer_spec(Mixer, block, has_norm=False)


def finish(layer: Any, block: LayerEmbeddings) -> None:
    layer.self_attn_bda = WithoutResidual()


class WithoutResidual(torch.nn.Module):
    """Takes the place of Megatron's bias-dropout-add, for a block whose output is the whole hidden state."""

    def forward(self, training: bool, fused: bool) -> Any:
        return lambda output, residual, dropout: output[0]


class Mixer(torch.nn.Module):
    def __init__(self, config: ModelConfig, block: LayerEmbeddings, **_: Any) -> None:
        super().__init__()
        self.block = block
        inputs = block.layers * block.width
        padded_vocab = block.vocab + -block.vocab % config.tensor_model_parallel_size
        self.table = VocabParallelEmbedding(
            padded_vocab, inputs, init_method=config.init_method, reduce_scatter_embeddings=True, config=config
        )
        self.projection = WholeLinear(config, block.hidden, inputs)
        self.norm = Norm(config, block.width, config.layernorm_epsilon)

    def forward(self, embedded: torch.Tensor, packed_seq_params: Segments, **_: Any) -> Any:
        """Returns `embedded`, which is [this rank's tokens, 1, width], and leaves the inputs with the micro-batch."""
        block = self.block
        by_layer = (block.layers, block.width)
        projected = self.norm(self.projection(embedded)[0].unflatten(2, by_layer) * block.hidden**-0.5)
        looked_up = self.table(packed_seq_params.ids).unflatten(2, by_layer)
        inputs = torch.add(projected, looked_up, alpha=block.width**0.5) * 0.5**0.5
        named = {input_name(layer): one for layer, one in enumerate(inputs.unbind(2))}
        return packed_seq_params.carried.write(embedded, named), None
