"""What the GPU libraries compile at first use, and what they need for it."""

import os
import shutil
import sys
import sysconfig
import tempfile
from importlib import metadata
from pathlib import Path

# The compile caches whose default is in the home folder. Inductor's and CuTe's are in the temporary folder already.
_CACHES = {
    "VLLM_CACHE_ROOT": "vllm",
    "TRITON_CACHE_DIR": "triton",
    "FLASHINFER_WORKSPACE_BASE": "flashinfer",
    "TILELANG_CACHE_DIR": "tilelang",
    "CUDA_CACHE_PATH": "cuda",
}


def keep_caches_local() -> None:
    """Put the compile caches on this node's own disk, since nodes share the home folder and would race in it."""
    for variable, name in _CACHES.items():
        os.environ.setdefault(variable, f"{tempfile.gettempdir()}/megarl-{os.getuid()}/{name}")


def avoid_nvcc() -> None:
    """Turn off the kernels that are built with nvcc and g++ at first use. Call it before vLLM is imported.

    What is left needs no CUDA toolkit: Triton and the CuTe DSL bring their own compilers.
    """
    # flash-linear-attention's Triton backward is right on Hopper from Triton 3.7.1 on (fla/ops/common/chunk_o.py).
    os.environ.setdefault("FLA_TILELANG", "0")
    os.environ.setdefault("VLLM_USE_DEEP_GEMM", "0")
    if not has_flashinfer_kernels():
        os.environ.setdefault("VLLM_ALLREDUCE_USE_FLASHINFER", "0")
        os.environ.setdefault("VLLM_USE_FLASHINFER_SAMPLER", "0")
        # Other uses have no switch, and go by whether it imports: the DeltaNet models' norms and their fused
        # all-reduce (nvidia/model.py under vllm/models/), attention on Blackwell, and the autotuning at start-up.
        sys.modules.setdefault("flashinfer", None)  # type: ignore[arg-type]


def unhide_flashinfer() -> None:
    """Let the caller of a job import FlashInfer again, after `avoid_nvcc`."""
    if "flashinfer" in sys.modules and sys.modules["flashinfer"] is None:
        del sys.modules["flashinfer"]


def has_flashinfer_kernels() -> bool:
    """Whether `python -m flashinfer download-kernels` has run for this FlashInfer. Otherwise it calls nvcc."""
    try:
        versions = [metadata.version(f"flashinfer-{part}") for part in ("python", "cubin", "jit-cache")]
    except metadata.PackageNotFoundError:
        return False
    return len({version.partition("+")[0] for version in versions}) == 1


def triton_problems() -> list[str]:
    """Returns what Triton lacks to build the C module that precedes its first kernel.

    It looks for the compiler and the headers where triton/runtime/build.py does.
    """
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
