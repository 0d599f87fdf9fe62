"""Find NVIDIA cards that torch cannot use. Torch itself would only warn, and the job would run on the CPU."""

import os
import shutil
import subprocess
from pathlib import Path

import torch

from megarl.errors import first_line

ON_THE_CPU = "To run on the CPU on purpose, set CUDA_VISIBLE_DEVICES to nothing."
_NVIDIA_VENDOR = "0x10de"
_DISPLAY_CLASS = "0x03"


def hidden() -> bool:
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0].strip()
    return first.lower() in ("", "none") or first.startswith("-")


def present(root: Path = Path("/")) -> bool:
    """Returns whether this machine or container has an NVIDIA card.

    A container that was given no card has neither device files nor nvidia-smi, though its host's bus shows.
    """
    if any(root.glob("dev/nvidia[0-9]*")):
        return True
    if not shutil.which("nvidia-smi"):
        return False
    for slot in root.glob("sys/bus/pci/devices/*"):  # these show even when the driver is not loaded
        vendor, kind = ((slot / name).read_text().strip() for name in ("vendor", "class"))
        if vendor == _NVIDIA_VENDOR and kind.startswith(_DISPLAY_CLASS):
            return True
    return subprocess.run(["nvidia-smi", "-L"], capture_output=True).stdout.startswith(b"GPU")


def problems(processes: int) -> list[str]:
    """Returns why this node's cards cannot serve its ranks, of which it has `processes`."""
    if torch.cuda.is_available():
        return _too_few(processes) or _too_old()
    if hidden() or not present():
        return []
    return [
        f"This machine has NVIDIA cards, but torch {torch.__version__} cannot use them ({_cause()}). It needs a "
        f"loaded driver of R580 or newer, and cards that this job may open. {ON_THE_CPU}"
    ]


def _cause() -> str:
    """Returns the driver's error, which `is_available` swallows and starting CUDA raises."""
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:  # the second is from a torch built without CUDA
        return first_line(error).partition(". ")[0]
    return "it finds none"


def _too_few(processes: int) -> list[str]:
    gpus = torch.cuda.device_count()
    if processes <= gpus:
        return []
    return [f"{processes} processes on a node with {gpus} GPUs. Use --nproc-per-node {gpus}."]


def _too_old() -> list[str]:
    built_for = [int(name[3:].rstrip("af")) for name in torch.cuda.get_arch_list() if name.startswith("sm_")]
    index = int(os.environ.get("LOCAL_RANK", 0))
    major, minor = torch.cuda.get_device_capability(index)
    if 10 * major + minor >= min(built_for, default=0):
        return []
    return [f"torch {torch.__version__} has no kernels for a {torch.cuda.get_device_name(index)}. {ON_THE_CPU}"]
