"""The rates that a time prediction rests on: a card's from a small table, or a machine's own."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from megarl.errors import UsageError, first_line, suggest
from megarl.runtime import device, microbenchmarks
from megarl.runtime.ranks import RankGroup


@dataclass(frozen=True)
class Speeds:
    """What one rank achieves, in operations or bytes a second."""

    source: str
    matmul: float
    memory: float
    decoding: float  # at which a product of a few rows reads its weights
    link: float  # to ranks on the same node
    network: float  # to other nodes
    host_copy: float
    host_optimizer: float  # parameters a second
    operation: float  # seconds to start one from Python
    message: float  # seconds for a small collective
    fp8_gain: float = 1.0  # the rate of FP8 products, over `matmul`


class GpuSpec(NamedTuple):
    """The maker's figures, in GiB as the driver reports them and in GB/s one way. The network is a common choice."""

    gib: float
    memory: float
    link: float
    pcie: float
    network: float
    capability: tuple[int, int]


CARDS = {
    "H100": GpuSpec(79.2, 3350, 450, 64, 50, (9, 0)),
    "A100": GpuSpec(79.2, 2039, 300, 32, 25, (8, 0)),
    "H200": GpuSpec(139.8, 4800, 450, 64, 50, (9, 0)),
    "B200": GpuSpec(178.3, 7700, 900, 64, 50, (10, 0)),
    "L40S": GpuSpec(44.4, 864, 32, 32, 3, (8, 9)),
    "RTX 4090": GpuSpec(23.6, 1008, 32, 32, 1, (8, 9)),
    "H20": GpuSpec(95.1, 4000, 450, 64, 50, (9, 0)),  # after H200, whose name holds its own
}
ONLY_BY_NAME = ("H20",)  # far slower than other cards with as much memory
# The shares of those figures that real work is taken to reach. Two cards often hang on one PCIe switch.
MATMUL_SHARE = 0.65
MEMORY_SHARE = 0.8
LINK_SHARE = 0.75
PCIE_SHARE = 0.4
HOST_OPTIMIZER = 0.7e9  # an eighth of a host's 200 GB/s, at 36 bytes of traffic a parameter
OPERATION = 8e-6
MESSAGE = 15e-6
ATTENTION_SHARE = 0.6  # of the matmul rate
ACTIVATION_PASSES = 2  # how often a forward pass reads or writes each activation
# What layouts are ranked by without a GPU: a few cores for each rank, and gloo between them.
CPU = Speeds(
    "a typical CPU",
    matmul=100e9,
    memory=10e9,
    decoding=5e9,
    link=1e9,
    network=1e9,
    host_copy=10e9,
    host_optimizer=0.4e9,
    operation=OPERATION,
    message=300e-6,
)


def gpu_named(text: str) -> str:
    squeezed = text.upper().replace(" ", "").replace("-", "").replace("_", "")
    for name in CARDS:
        if name.removeprefix("RTX ") in squeezed:
            return name
    raise UsageError(
        f"--gpu {text} is not in the table.{suggest(text, list(CARDS))} Choose from {', '.join(CARDS)}, "
        "or give --rates the doctor.json that `megarl doctor --train` writes on that machine."
    )


def gpu_with_memory(gib: float) -> str:
    return min((name for name in CARDS if name not in ONLY_BY_NAME), key=lambda name: abs(CARDS[name].gib - gib))


def from_table(name: str) -> Speeds:
    card = CARDS[name]
    return Speeds(
        f"the table's {name}",
        matmul=MATMUL_SHARE * device.PEAK_TFLOPS[name] * 1e12,
        memory=MEMORY_SHARE * card.memory * 1e9,
        decoding=MEMORY_SHARE * card.memory * 1e9,
        link=LINK_SHARE * card.link * 1e9,
        network=LINK_SHARE * card.network * 1e9,
        host_copy=PCIE_SHARE * card.pcie * 1e9,
        host_optimizer=HOST_OPTIMIZER,
        operation=OPERATION,
        message=MESSAGE,
        fp8_gain=2.0,
    )


def this_card() -> str:
    """Returns the name that this rank's card has in the table, or else that of the one nearest in memory."""
    return _listed_card() or gpu_with_memory(torch.cuda.get_device_properties(device.current()).total_memory / 2**30)


def _listed_card() -> str | None:
    here = torch.cuda.get_device_name() if device.is_gpu() else ""
    return next((name for name in CARDS if name in here), None)


def from_measured(found: dict[str, float], source: str) -> Speeds:
    """Returns measured rates as `Speeds`.

    A link that was not measured is taken to be as fast as the nearest one that was.
    """
    everyone = found.get(microbenchmarks.ALL_RANKS, found["copy to the host"])
    return Speeds(
        source,
        matmul=found["matmul"] * 1e12,
        memory=found["memory"] * 1e9,
        decoding=found["weights, in decoding"] * 1e9,
        link=found.get("all-reduce, tensor", everyone) * 1e9,
        network=found.get(microbenchmarks.BETWEEN_NODES, everyone) * 1e9,
        host_copy=found["copy to the host"] * 1e9,
        host_optimizer=found["host optimizer"] * 1e9,
        operation=found["operation"] * 1e-6,
        message=found.get("message", 0.0) * 1e-6,
    )


def from_file(path: Path) -> Speeds:
    try:
        found = json.loads(path.read_bytes())["rates"]
        if not all(0 < value < 1e9 for value in found.values()):
            raise ValueError("a rate is not a positive number")
        return from_measured(found, f"the rates in {path}")
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(
            f"--rates {path} has no usable rates ({first_line(error)}). "
            "Give the doctor.json that `megarl doctor --train` writes."
        ) from error


def of_this_job(ranks: RankGroup, weight_bytes: float) -> Speeds:
    """Collective. Returns the speeds of this job's device.

    A card that the table lacks, or a CPU, is measured, which takes a fraction of a second.
    """
    if name := ranks.run_on_first(_listed_card):
        return from_table(name)
    return from_measured(microbenchmarks.measure(ranks, weight_bytes), "this machine's rates")
