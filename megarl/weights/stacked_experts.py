"""Files that keep a layer's experts in two tensors of three dimensions. Everywhere else each expert has its own."""

from typing import NamedTuple

from megarl.families.architecture import Architecture
from megarl.weights.layouts import Box

STACKS = ("gate_up_proj", "down_proj")
RECORD = "stacked_experts.json"  # beside a checkpoint's config: the `Stacking` of the model that it came from

# For each of STACKS, whether it is transposed: [experts, inputs, outputs]. Empty if the experts are stored one by one.
Stacking = dict[str, bool]


class Place(NamedTuple):
    """Where one expert's matrix lies in a stack."""

    name: str
    shape: tuple[int, ...]  # the stack's
    expert: int
    first_row: int  # of the matrix, as it is before any transposing
    transposed: bool

    def stored(self, box: Box) -> Box:
        """Returns the part of the stack that holds a box of the matrix."""
        top = self.expert * self.shape[1]
        if self.transposed:
            return Box(self.name, top + box.col, self.first_row + box.row, box.cols, box.rows)
        return Box(self.name, top + self.first_row + box.row, box.col, box.rows, box.cols)


def is_stack(arch: Architecture, key: str) -> bool:
    return bool(arch.experts) and key.rpartition(".")[2] in STACKS and not arch.names.is_untrained(key)


def is_transposed(arch: Architecture, key: str, shape: tuple[int, ...]) -> bool:
    """Whether a stack is transposed. Only its shape shows that, so a square one is not, as in Transformers."""
    inputs = arch.hidden if key.endswith(STACKS[0]) else arch.expert_blocks[0].width
    return shape[2] != inputs


def unstacked(
    arch: Architecture, key: str, shape: tuple[int, ...], transposed: bool
) -> dict[str, tuple[tuple[int, int], Place]]:
    """Returns the shape and the place of each matrix in a stack, by its own name."""
    block, _, stack = key.rpartition(".")
    gate, up, down = arch.expert_blocks[0].projections
    projections = (gate, up) if stack == STACKS[0] else (down,)
    outputs, cols = shape[:0:-1] if transposed else shape[1:]
    rows = outputs // len(projections)
    return {
        f"{block}.{expert}.{name}.weight": ((rows, cols), Place(key, shape, expert, position * rows, transposed))
        for expert in range(shape[0])
        for position, name in enumerate(projections)
    }


def places(arch: Architecture, stacking: Stacking) -> dict[str, Place]:
    """Returns the place of every expert's matrices in a model that is stored with this stacking."""
    found: dict[str, Place] = {}
    for block in arch.expert_blocks:
        sizes = dict(zip(STACKS, [(2 * block.width, block.hidden), (block.hidden, block.width)], strict=True))
        for stack, transposed in stacking.items():
            key = arch.names.placed(f"model.layers.{block.layer}.{block.module}.experts.{stack}")
            shape = (block.count, *(sizes[stack][::-1] if transposed else sizes[stack]))
            found |= {name: place for name, (_, place) in unstacked(arch, key, shape, transposed).items()}
    return found
