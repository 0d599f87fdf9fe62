"""Experts that are stored in MXFP4, read as bfloat16, which holds every such value exactly.

A stack NAME is stored as NAME_blocks, [experts, outputs, groups, 16], and NAME_scales, [experts, outputs, groups].
A group is 32 inputs. Each byte holds two of their values, the first in its low half, and the scale is a power of two.
"""

import torch

from megarl.families.architecture import Architecture
from megarl.weights import stacked_experts
from megarl.weights.layouts import Box
from megarl.weights.sources import Source, Stored

BLOCKS = "_blocks"
SCALES = "_scales"
GROUP = 32
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # by a value's low three bits. The fourth is its sign
_EXPONENT_BIAS = 127


class Unpacked:
    """A stack whose scales are missing or of the wrong shape stays packed, and the model is refused."""

    def __init__(self, base: Source, arch: Architecture) -> None:
        self.base = base
        self.tensors = dict(base.tensors)
        self.places: dict[str, stacked_experts.Place] = {}
        values = [*_MAGNITUDES, *(-magnitude for magnitude in _MAGNITUDES)]
        pairs = torch.tensor([(low, high) for high in values for low in values], dtype=torch.bfloat16)
        self.pairs = pairs.view(torch.int32).flatten()  # by byte. A lookup of single elements is several times faster
        for stack in (key.removesuffix(BLOCKS) for key in base.tensors if key.endswith(BLOCKS)):
            if not (stacked_experts.is_stack(arch, stack, 3) and self._is_packed(stack)):
                continue
            del self.tensors[stack + BLOCKS]
            experts, outputs, groups = self.tensors.pop(stack + SCALES).shape
            matrices = stacked_experts.unstacked(arch, stack, (experts, outputs, groups * GROUP), transposed=False)
            self.tensors |= {key: Stored(shape, torch.bfloat16) for key, (shape, _) in matrices.items()}
            self.places |= {key: place for key, (_, place) in matrices.items()}

    def _is_packed(self, stack: str) -> bool:
        blocks = self.base.tensors[stack + BLOCKS]
        scales = Stored(blocks.shape[:3], blocks.dtype)
        is_bytes = blocks.dtype.itemsize == 1
        return is_bytes and blocks.shape[3:] == (GROUP // 2,) and self.base.tensors.get(stack + SCALES) == scales

    def read(self, box: Box) -> torch.Tensor:
        if not (place := self.places.get(box.key)):
            return self.base.read(box)
        stack, row, col, rows, cols = place.stored(box)
        groups = place.shape[2] // GROUP
        wanted = slice(col // GROUP, -(-(col + cols) // GROUP))
        blocks = self.base.read(Box(stack + BLOCKS, row * groups, 0, rows * groups, GROUP // 2))
        exponents = self.base.read(Box(stack + SCALES, row, 0, rows, groups)).view(torch.uint8)[:, wanted]
        packed = blocks.view(torch.uint8).view(rows, groups, -1)[:, wanted].int()
        values = self.pairs.index_select(0, packed.flatten()).view(packed.shape).view(torch.bfloat16)
        values *= torch.exp2(exponents.double() - _EXPONENT_BIAS).bfloat16()[..., None]
        return values.flatten(1).narrow(1, col % GROUP, cols)
