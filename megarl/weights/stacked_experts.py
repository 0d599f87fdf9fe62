"""Files that keep a layer's experts in stacked tensors. Everywhere else each expert has its own."""

import math
from typing import NamedTuple

from megarl.families.architecture import Architecture
from megarl.families.feed_forwards import Experts
from megarl.weights.layouts import Box

BIAS = "_bias"  # follows the name of a stack, for its biases: [experts, outputs]
RECORD = "stacked_experts.json"  # beside a checkpoint's config: the `Stacking` of the model that it came from

# For each of a block's stacks, whether it is transposed: [experts, inputs, outputs]. Empty if stored one by one.
Stacking = dict[str, bool]


class Place(NamedTuple):
    """Where one expert's matrix lies in a stack. A bias is a matrix of one column, and so is transposed."""

    name: str
    shape: tuple[int, ...]  # the stack's
    expert: int
    first_row: int  # of the matrix, as it is before any transposing
    transposed: bool

    def stored(self, box: Box) -> Box:
        """Returns the part of the stack that holds a box of the matrix."""
        top = self.expert * math.prod(self.shape[1:-1])
        if self.transposed:
            return Box(self.name, top + box.col, self.first_row + box.row, box.cols, box.rows)
        return Box(self.name, top + self.first_row + box.row, box.col, box.rows, box.cols)


def is_stack(arch: Architecture, key: str, dimensions: int) -> bool:
    is_named_so = bool(arch.experts) and key.rpartition(".")[2].removesuffix(BIAS) in arch.expert_blocks[0].stacks
    return is_named_so and not arch.names.is_untrained(key) and dimensions == (2 if key.endswith(BIAS) else 3)


def is_transposed(arch: Architecture, key: str, shape: tuple[int, ...]) -> bool:
    """Whether a stack is transposed. Only its shape shows that, so a square one is as Transformers' class has it."""
    block = arch.expert_blocks[0]
    _, inputs = block.stacks[key.rpartition(".")[2].removesuffix(BIAS)]
    return block.transposed or shape[-1] != inputs


def unstacked(
    arch: Architecture, key: str, shape: tuple[int, ...], transposed: bool
) -> dict[str, tuple[tuple[int, ...], Place]]:
    """Returns the shape and the place of each matrix or bias in a stack, by its own name."""
    block, _, stack = key.rpartition(".")
    *inputs, down = arch.expert_blocks[0].projections
    projections = [down] if stack.startswith("down_proj") else inputs
    kind = "bias" if stack.endswith(BIAS) else "weight"
    outputs, *cols = shape[:0:-1] if transposed else shape[1:]
    rows = outputs // len(projections)
    return {
        f"{block}.{expert}.{name}.{kind}": ((rows, *cols), Place(key, shape, expert, position * rows, transposed))
        for expert in range(shape[0])
        for position, name in enumerate(projections)
    }


def transposed_stacking(block: Experts) -> Stacking:
    """Returns the stacking of a family whose class in Transformers is transposed, and reads no other form."""
    return {stack + kind: True for stack in block.stacks for kind in (("", BIAS) if block.has_biases else ("",))}


def places(arch: Architecture, stacking: Stacking) -> dict[str, Place]:
    """Returns the place of every expert's matrices in a model that is stored with this stacking."""
    found: dict[str, Place] = {}
    for block in arch.expert_blocks:
        sizes: dict[str, tuple[int, ...]] = dict(block.stacks)
        sizes |= {stack + BIAS: size[:1] for stack, size in sizes.items()}
        for stack, transposed in stacking.items():
            key = arch.names.placed(f"model.layers.{block.layer}.{block.experts_module}.{stack}")
            shape = (block.count, *(sizes[stack][::-1] if transposed else sizes[stack]))
            found |= {name: place for name, (_, place) in unstacked(arch, key, shape, transposed).items()}
    return found
