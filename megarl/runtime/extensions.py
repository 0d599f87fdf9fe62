"""The optional compiled packages: whether each is in use, and why not."""

import importlib
import importlib.util
from functools import cache

from megarl.errors import UsageError, first_line
from megarl.runtime import device

TRANSFORMER_ENGINE = "transformer_engine.pytorch"
APEX = "fused_weight_gradient_mlp_cuda"
NAMES = {TRANSFORMER_ENGINE: "Transformer Engine", APEX: "apex"}


@cache
def installed(module: str) -> bool:
    """Returns whether the package is installed, and raises `UsageError` if it is but does not load.

    Megatron imports these whenever they exist, so a broken one must be named before that.
    """
    if importlib.util.find_spec(module.partition(".")[0]) is None:
        return False
    try:
        importlib.import_module(module)
    except Exception as error:  # an undefined symbol arrives as ImportError, OSError or RuntimeError
        raise UsageError(
            f"{NAMES[module]} is installed but does not load ({first_line(error)}). It was probably built for "
            "another torch, CUDA or cuBLAS. Run `make install-gpu` again, or uninstall it."
        ) from None
    return True


def active(module: str) -> bool:
    return device.is_gpu() and installed(module)


def require_all() -> None:
    """Raises unless every optional package loads. It is the last step of `make install-gpu`, and needs no GPU."""
    for module, name in NAMES.items():
        if not installed(module):
            raise UsageError(f"{name} is not installed. Run `make install-gpu`.")
