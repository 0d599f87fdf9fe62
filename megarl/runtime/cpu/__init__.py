"""Every patch of a dependency. They let the real Megatron-Core and vLLM run without a GPU, and are idle with one."""

import os

# Sampling options that these kernels honour. The others need vLLM's compiled CPU build.
SAMPLING_OPTIONS = ("top_p", "top_k", "min_p", "stop_token_ids", "ignore_eos")

_active = False


def vllm_platform() -> str | None:
    """The `vllm.platform_plugins` entry point. It declines in every process that megarl has not set up."""
    return "megarl.runtime.cpu.platform.TorchCpuPlatform" if _active else None


def activate(device: str) -> None:
    global _active
    _active = True
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # compiling needs a C++ toolchain and outlasts the jobs that run here

    from megarl.runtime.cpu.megatron import redirect_cuda

    redirect_cuda(device)
