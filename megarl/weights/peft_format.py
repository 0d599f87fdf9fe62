"""An adapter's tensors and targets as PEFT names and stores them.

PEFT adapts a layer's experts through `target_parameters`, with one A and one B for all of them. A is
[experts x rank, inputs]. B is [outputs, rank x experts], so an expert's columns lie apart. Everywhere else in megarl
each expert has its own.
"""

import re
from collections.abc import Collection
from functools import cache
from typing import Any, NamedTuple

import torch

from megarl.families.architecture import Architecture
from megarl.families.lora_weights import GATE_UP, adapter_key
from megarl.families.model_weights import model_weights
from megarl.weights.layouts import Box, whole
from megarl.weights.sources import Source, Stored, read_whole

PREFIX = "base_model.model."
WRAPPED = ".base_layer"  # in a name, for each of PEFT's wrappers around the module


class ExpertStack(NamedTuple):
    """One projection of all of a layer's experts, which is one parameter in Transformers."""

    module: str  # as the model's files name it
    parameter: str  # as Transformers names it
    parts: tuple[tuple[str, int], ...]  # the projections of which an expert's matrix is made, and their rows
    inputs: int

    @property
    def outputs(self) -> int:
        return sum(rows for _, rows in self.parts)

    def down_key(self, expert: int) -> str:
        return adapter_key(f"{self.module}.{expert}.{GATE_UP if self.parts[1:] else self.parts[0][0]}", "A")

    def up_keys(self, expert: int) -> list[str]:
        return [adapter_key(f"{self.module}.{expert}.{projection}", "B") for projection, _ in self.parts]

    def down_of(self, source: Source, expert: int) -> torch.Tensor:
        return read_whole(source, self.down_key(expert))

    def up_of(self, source: Source, expert: int) -> torch.Tensor:
        return torch.cat([read_whole(source, key) for key in self.up_keys(expert)])


@cache
def expert_stacks(arch: Architecture) -> dict[str, list[ExpertStack]]:
    """Returns the stacks of each module of experts, in the order of Transformers' parameters."""
    found: dict[str, list[ExpertStack]] = {}
    for weight in model_weights(arch):
        if weight.expert == 0 and weight.cols and not weight.is_adapter:
            module = weight.parts[0][0].rsplit(".", 3)[0]
            parts = tuple((key.split(".")[-2], rows) for key, rows in weight.parts)
            parameter = "down_proj" if weight.cut == "cols" else GATE_UP if parts[1:] else parts[0][0]
            found.setdefault(module, []).append(ExpertStack(module, parameter, parts, weight.cols))
    return found


def targeted_stacks(arch: Architecture, config: dict[str, Any]) -> dict[str, ExpertStack]:
    """Returns the stacks that a PEFT config adapts, by the path under which PEFT stores their A and B.

    Each has a wrapper around the whole module, the first innermost. The paths are spelled as in the model's files.
    """
    endings = tuple(f".{target}" for target in config.get("target_parameters") or ())
    found: dict[str, ExpertStack] = {}
    for module, stacks in expert_stacks(arch).items():
        targeted = [stack for stack in stacks if f".{arch.names.in_module(module)}.{stack.parameter}".endswith(endings)]
        found |= {module + WRAPPED * depth: stack for depth, stack in enumerate(reversed(targeted))}
    return found


def targets(arch: Architecture) -> dict[str, Any]:
    """Returns the fields of PEFT's config that say what is adapted."""
    assert arch.lora
    adapted = arch.lora.targets
    stacks = [stack for own in expert_stacks(arch).values() for stack in own if stack.parts[0][0] in adapted]
    parameters = list(dict.fromkeys(f"experts.{stack.parameter}" for stack in stacks))
    return {"target_modules": _target_modules(arch)} | ({"target_parameters": parameters} if parameters else {})


def _target_modules(arch: Architecture) -> list[str] | str:
    """PEFT would also find the plain names in a vision tower, so such a model gets a pattern.

    Beside experts each name has its parent's too, or PEFT would take an MLP's to mean the experts', at twice the rank.
    """
    assert arch.lora
    ups = (weight for weight in model_weights(arch) if weight.name.endswith(".lora.up") and weight.expert is None)
    paths = [arch.names.in_module(key).split(".")[:-2] for weight in ups for key, _ in weight.parts if key]
    names = [name for name in arch.lora.targets if any(path[-1] == name for path in paths)]
    if names and (arch.names.modules or arch.names.body != "model."):
        layers = re.escape(arch.names.in_module(arch.names.body + "layers."))
        return rf"{layers}\d+\..*\.({'|'.join(names)})"
    return list(dict.fromkeys(".".join(path[-2:]) for path in paths)) if arch.experts else names


class AsPeftStores:
    """What a LoRA run trained, under PEFT's names and with the experts' adapters stacked."""

    def __init__(self, trained: Source, tensors: Collection[str], arch: Architecture, config: dict[str, Any]) -> None:
        """`tensors` are those of `trained` that are wanted."""
        self.trained = trained
        self.experts = range(arch.experts)
        self.stacks: dict[str, tuple[ExpertStack, str]] = {}
        self.tensors: dict[str, Stored] = {}
        stacked: set[str] = set()
        for path, stack in targeted_stacks(arch, config).items():
            (rank, _), dtype = trained.tensors[stack.down_key(0)]
            shapes = {"A": (arch.experts * rank, stack.inputs), "B": (stack.outputs, rank * arch.experts)}
            for half, shape in shapes.items():
                name = PREFIX + arch.names.in_module(adapter_key(path, half))
                self.stacks[name] = stack, half
                self.tensors[name] = Stored(shape, dtype)
            stacked.update(key for expert in self.experts for key in (stack.down_key(expert), *stack.up_keys(expert)))
        self.plain = {PREFIX + arch.names.in_module(key): key for key in tensors if key not in stacked}
        self.tensors |= {name: trained.tensors[key] for name, key in self.plain.items()}

    def read(self, box: Box) -> torch.Tensor:
        if box.key in self.plain:
            return self.trained.read(box._replace(key=self.plain[box.key]))
        stack, half = self.stacks[box.key]
        if half == "A":
            values = torch.cat([stack.down_of(self.trained, expert) for expert in self.experts])
        else:
            values = torch.stack([stack.up_of(self.trained, expert) for expert in self.experts], dim=2).flatten(1)
        return values[box.within(whole(box.key, tuple(values.shape)))]


class _InFile(NamedTuple):
    """Where a tensor lies in one of PEFT's."""

    name: str
    first_row: int = 0
    first_col: int = 0
    col_step: int = 1


class FromPeftFiles:
    """A PEFT adapter's tensors under the names of the plain model, with an A and a B for each expert.

    A stack whose shapes do not suit the model stays as it is, for the caller to refuse.
    """

    def __init__(self, files: Source, arch: Architecture, config: dict[str, Any]) -> None:
        self.files = files
        self.tensors: dict[str, Stored] = {}
        self.places: dict[str, _InFile] = {}
        self.parameters: dict[str, str] = {}  # by an expert's A, the path of its parameter in Transformers
        names = {arch.names.stored(name.removeprefix(PREFIX)): name for name in files.tensors}
        for path, stack in targeted_stacks(arch, config).items():
            keys = [adapter_key(path, half) for half in "AB"]
            if all(key in names for key in keys) and self._unstack(arch, stack, *(names[key] for key in keys)):
                names = {key: name for key, name in names.items() if key not in keys}
        for key, name in names.items():
            plain = key if ".lora_" in key else key.replace(f"{WRAPPED}.", ".")
            self._add(plain, files.tensors[name].shape, _InFile(name))

    def _unstack(self, arch: Architecture, stack: ExpertStack, down: str, up: str) -> bool:
        """Adds each expert's A and B. Returns False, and adds none, if the shapes do not suit the stack."""
        rank = self.files.tensors[down].shape[0] // arch.experts
        wanted = [(arch.experts * rank, stack.inputs), (stack.outputs, rank * arch.experts)]
        if [self.files.tensors[name].shape for name in (down, up)] != wanted:
            return False
        for expert in range(arch.experts):
            self._add(stack.down_key(expert), (rank, stack.inputs), _InFile(down, expert * rank))
            self.parameters[stack.down_key(expert)] = f"{arch.names.in_module(stack.module)}.{stack.parameter}"
            first_row = 0
            for key, (_, rows) in zip(stack.up_keys(expert), stack.parts, strict=True):
                self._add(key, (rows, rank), _InFile(up, first_row, expert, arch.experts))
                first_row += rows
        return True

    def _add(self, key: str, shape: tuple[int, ...], place: _InFile) -> None:
        self.tensors[key] = Stored(shape, self.files.tensors[place.name].dtype)
        self.places[key] = place

    def read(self, box: Box) -> torch.Tensor:
        name, first_row, first_col, step = self.places[box.key]
        span = Box(name, first_row + box.row, first_col + box.col * step, box.rows, (box.cols - 1) * step + 1)
        return self.files.read(span)[:, ::step]
