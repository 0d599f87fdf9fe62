"""One rank's part of a policy, critic, reference or reward model."""

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from megarl.config.process_grid import ProcessGrid
from megarl.families.architecture import Architecture
from megarl.families.attention import Attention, LatentAttention
from megarl.families.rope import Rope
from megarl.models import lora
from megarl.models.packed_attention import Rotation
from megarl.models.parameter_rows import RowsOf, rows_in_place
from megarl.models.stack import build_chunks, transformer_config
from megarl.runtime import device
from megarl.weights.image_encoding import ImageProcessor
from megarl.weights.layouts import Box, Piece, held_by, matrix, trainer_layout
from megarl.weights.sources import Slab, Source

# Transformer Engine's fused layers hold the norm before them.
_PLAIN_NAMES = (
    (r"self_attention\.linear_qkv\.layer_norm_weight", "input_layernorm.weight"),
    (r"mlp\.linear_fc1\.layer_norm_weight", "pre_mlp_layernorm.weight"),
)


def weight_name(name: str, first_layer: int) -> str:
    for pattern, plain in _PLAIN_NAMES:
        name = re.sub(pattern, plain, name)
    return re.sub(r"(?<=decoder\.layers\.)\d+", lambda match: str(int(match[0]) + first_layer), name)


class ShardedModel:
    def __init__(
        self,
        arch: Architecture,
        grid: ProcessGrid,
        rank: int,
        dtype: torch.dtype,
        trainable: bool = False,
        recomputed: int = 0,
        balance_coef: float = 0.0,
        tp_overlap: bool = True,
    ) -> None:
        self.arch = arch
        self.grid = grid
        self.rank = rank
        self.dtype = dtype
        self.in_float32: Collection[str] = ()  # Hugging Face tensors that do not take `dtype`
        self.config = transformer_config(arch, grid, dtype, recomputed, balance_coef, trainable, tp_overlap)
        self.chunks = build_chunks(arch, grid, grid.stage(self.rank), self.config)
        self.layout = trainer_layout(arch, grid, self.rank)
        self.weights = {weight.name: weight for weight in held_by(arch, grid, self.rank)}
        self.adapters = self._attach_adapters()
        self.parameters = self._by_weight_name("named_parameters")
        self.parameters |= {k: v for k, v in self._by_weight_name("named_buffers").items() if k in self.weights}
        found = {name: tuple(matrix(parameter).shape) for name, parameter in self.parameters.items()}
        if wrong := found.items() ^ self.layout.shapes.items():
            raise RuntimeError(f"Megatron's parameters differ from model_weights(): {sorted(wrong)[:4]}")
        for name, parameter in self.parameters.items():
            parameter.requires_grad_(trainable and self.weights[name].trained)
        self.image_processor: ImageProcessor | None = None  # these two are set for a job with images
        self.tower_name = ""  # under which its tower's features are kept, unless that trains
        self.ropes: dict[Rope, tuple[torch.Tensor, float]] = {}
        for rope in {block.rope for block in arch.blocks if isinstance(block, Attention | LatentAttention)}:
            frequencies, factor = rope.frequencies()
            self.ropes[rope] = device.upload(frequencies), factor

    def rotations(self, positions: torch.Tensor) -> dict[Rope, Rotation]:
        """Returns each rope's cos and sin.

        `positions` is [tokens], or with images [tokens, 3]: time, row and column.
        """

        def of(rope: Rope) -> torch.Tensor:
            return positions if positions.dim() == 1 else positions[:, device.upload(torch.tensor(rope.axes))]

        return {rope: Rotation.at(of(rope), *table, self.dtype) for rope, table in self.ropes.items()}

    @property
    def is_last_stage(self) -> bool:
        return self.grid.stage(self.rank) == self.grid.pp - 1

    @property
    def reports(self) -> bool:
        """True on one rank of each pipeline, among those that see its outputs."""
        return self.is_last_stage and self.grid.tp_rank(self.rank) == self.grid.cp_rank(self.rank) == 0

    def _by_weight_name(self, method: str) -> dict[str, Any]:
        return {
            weight_name(name, chunk.decoder.layers[0].layer_number - 1): item
            for chunk in self.chunks
            for name, item in getattr(chunk, method)()
        }

    def _attach_adapters(self) -> dict[str, lora.Adapter]:
        if self.arch.lora is None:
            return {}
        modules = self._by_weight_name("named_modules")
        adapters = {}
        for name, weight in self.weights.items():
            if name.endswith(".lora.down"):
                linear = name.removesuffix(".lora.down")
                base = self.weights[f"{linear}.weight"]
                adapters[base.name] = lora.attach(
                    modules[linear], self.arch.lora, weight, base, self.layout, self.dtype
                )
        if "embedding" in modules:  # recompute skips the backward of a block whose input needs no gradient
            modules["embedding"].register_forward_hook(lambda *call: call[-1].requires_grad_(torch.is_grad_enabled()))
        return adapters

    @contextmanager
    def without_adapters(self) -> Iterator[None]:
        for adapter in self.adapters.values():
            adapter.enabled = False
        try:
            yield
        finally:
            for adapter in self.adapters.values():
                adapter.enabled = True

    def routers(self) -> list[Any]:
        return [module for chunk in self.chunks for name, module in chunk.named_modules() if name.endswith(".router")]

    def is_copy(self, name: str, across_dp: bool = True) -> bool:
        """Whether another rank counts as the owner of this same data."""
        weight = self.weights[name]
        grid = self.grid
        if across_dp and grid.copy_rank(self.rank) >= (1 if weight.expert is None else grid.ep):
            return True
        return weight.is_tied_copy or (weight.cut == "whole" and grid.tp_rank(self.rank) > 0)

    def slab(self, piece: Piece) -> Slab:
        return piece.box, matrix(self.parameters[piece.parameter].detach())[piece.slices()]

    def owned_pieces(self) -> list[Piece]:
        return [piece for piece in self.layout.pieces if not self.is_copy(piece.parameter)]

    def keep_in_float32(self, keys: Collection[str]) -> None:
        """Makes the parameters that hold these tensors float32. Call it before loading."""
        self.in_float32 = keys
        for name, parameter in self.parameters.items():
            if self.weights[name].parts[0][0] in keys:
                parameter.data = parameter.data.float()

    def dtype_of(self, key: str) -> torch.dtype:
        """Returns the type in which the model holds a Hugging Face tensor, on whichever rank."""
        return torch.float32 if key in self.in_float32 else self.dtype

    def load(
        self,
        source: Source,
        advance: Callable[[int], Any] = lambda count: None,
        copy_from: "ShardedModel | None" = None,
    ) -> None:
        """Loads the weights that the source has. Those that `copy_from` has already read are copied from it instead."""
        at_hand = dict(map(copy_from.slab, copy_from.layout.pieces)) if copy_from else {}
        for name, parameter in self.parameters.items():
            if self.weights[name].cut == "vocab" and self.weights[name].parts[0][0] in source.tensors:
                parameter.detach().zero_()  # for the padding
        for piece in self.layout.pieces:
            if piece.box.key in source.tensors:
                box, target = self.slab(piece)
                target.copy_(at_hand[box] if box in at_hand else source.read(box))
                advance(1)

    @torch.no_grad()
    def read(self, piece: Piece, box: Box, rows_of: RowsOf = rows_in_place) -> torch.Tensor:
        """Returns part of a piece for the engine or an export, with its adapter merged. The base is untouched."""
        rows, cols = piece.slices(box)
        values = rows_of(self.parameters[piece.parameter], rows)[:, cols]
        if adapter := self.adapters.get(piece.parameter):
            return adapter.merged(values, rows, cols, rows_of)
        return values
