"""Block-scaled FP8 checkpoints, read as bfloat16."""

import torch

from megarl.weights.layouts import Box
from megarl.weights.sources import Source, read_whole

SCALES = "_scale_inv"  # follows the name of the weight whose blocks they multiply


class Dequantised:
    """A weight whose scales are missing or of the wrong shape stays in FP8, and is refused as such."""

    def __init__(self, base: Source, block: tuple[int, int]) -> None:
        self.base = base
        self.block = block
        self.tensors = dict(base.tensors)
        for key, stored in base.tensors.items():
            blocks = tuple(-(-size // side) for size, side in zip(stored.shape, block, strict=False))
            if key + SCALES in base.tensors and base.tensors[key + SCALES].shape == blocks:
                self.tensors[key] = stored._replace(dtype=torch.bfloat16)
                del self.tensors[key + SCALES]

    def read(self, box: Box) -> torch.Tensor:
        values = self.base.read(box)
        if box.key + SCALES not in self.base.tensors:
            return values
        rows = torch.arange(box.row, box.row + box.rows) // self.block[0]
        cols = torch.arange(box.col, box.col + box.cols) // self.block[1]
        scales = read_whole(self.base, box.key + SCALES).float()[:, cols][rows]
        return scales.mul_(values.float()).bfloat16()
