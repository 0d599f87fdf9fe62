"""What the GPU libraries compile at first use, and what they need for it."""

import os
import shutil
import sysconfig
from importlib import metadata
from pathlib import Path


def has_flashinfer_kernels() -> bool:
    """Whether `python -m flashinfer download-kernels` has run for this FlashInfer. Otherwise it calls nvcc."""
    try:
        versions = [metadata.version(f"flashinfer-{part}") for part in ("python", "cubin", "jit-cache")]
    except metadata.PackageNotFoundError:
        return False
    return len({version.partition("+")[0] for version in versions}) == 1


def triton_problems() -> list[str]:
    """Triton builds a C module before its first kernel. This looks where triton/runtime/build.py does."""
    found = []
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        found.append(
            f"vLLM's Triton kernels need a C compiler, and this node has no {' or '.join(compilers)}. "
            "Install gcc (build-essential), or set CC."
        )
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # Debian's own scheme
    folders = [sysconfig.get_paths(scheme)["include"]]
    for variable in ("CPATH", "C_INCLUDE_PATH"):
        folders += os.environ.get(variable, "").split(os.pathsep)
    if not any(Path(folder, "Python.h").exists() for folder in folders):
        found.append(
            f"vLLM's Triton kernels need Python.h, and it is not in {folders[0]}. "
            "Install Python's headers (python3-dev), or add their folder to CPATH."
        )
    return found
