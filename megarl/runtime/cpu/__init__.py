"""Patches that let the real Megatron-Core and vLLM run without a GPU. They are inactive with one."""

import ctypes
import importlib.util
import os
import sys

# Sampling options that these kernels honour. The others need vLLM's compiled CPU build.
SAMPLING_OPTIONS = ("top_p", "top_k", "min_p", "stop_token_ids", "ignore_eos")

# The log-prob head's chunk, which stays in a core's cache. Rows a power of two apart would compete for its lines.
CHUNK_ENTRIES = 2048 + 64

# Of vLLM's cache. A group shares its prompt in whole blocks only, and the torch kernels are no slower with small ones.
BLOCK_TOKENS = 4

_COMPILED = ("transformer_engine", "apex", "amp_C", "fused_weight_gradient_mlp_cuda")
_active = False


def vllm_platform() -> str | None:
    """Returns the CPU platform's class name, or None in a process that megarl has not set up.

    This is the `vllm.platform_plugins` entry point.
    """
    return "megarl.runtime.cpu.platform.TorchCpuPlatform" if _active else None


def is_active() -> bool:
    return _active


def deactivate() -> None:
    global _active
    _active = False
    for name in _COMPILED:
        if name in sys.modules and sys.modules[name] is None:
            del sys.modules[name]


def activate(device: str) -> None:
    global _active
    _active = True
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # compiling needs a C++ toolchain and outlasts the jobs that run here
    _reuse_memory()
    for name in _COMPILED:
        if name not in sys.modules and importlib.util.find_spec(name):  # Megatron uses whatever imports, GPU or not
            sys.modules[name] = None  # type: ignore[assignment]

    from megarl.runtime.cpu.megatron import redirect_cuda

    redirect_cuda(device)


def _reuse_memory() -> None:
    """Makes glibc keep freed blocks for reuse.

    Torch caches them on a GPU only, so here every activation would be fresh pages, faulted in one by one.
    """
    trim_threshold = -1
    mmap_threshold = -3
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(mmap_threshold, 32 << 20)  # the most that glibc allows; larger blocks go back to the system
