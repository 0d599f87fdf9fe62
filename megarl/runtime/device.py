"""The accelerator, or what stands in for it. The rest of the package asks here instead of asking CUDA."""

import os
import re
import resource
from pathlib import Path
from typing import Any

import torch

from megarl.runtime import compilers

_device = torch.device("cpu")
_registered: list[torch.Tensor] = []  # never freed, since CUDA would still hold their addresses


def prepare_environment() -> None:
    """Sets the environment variables that the libraries read when they are imported, or when CUDA starts."""
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1", HF_HUB_DISABLE_TELEMETRY="1")
    os.environ["VLLM_RELOAD_MODE"] = "direct"  # a sync writes into the parameters' own memory
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")  # Megatron orders TP collectives and matmuls by it
    os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")  # Transformer Engine and Triton would run float32 as TF32
    os.environ.setdefault("TRITON_F32_DEFAULT", "ieee")
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages for torch's large host buffers
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    os.environ.setdefault("VLLM_MAX_STOP_STRINGS", "100000")  # its own limit, 4, is meant for a public server
    compilers.keep_caches_local()
    compilers.avoid_nvcc()
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        if name in os.environ:  # expandable segments clash with the pool that lets vLLM sleep
            os.environ[name] = re.sub(r"expandable_segments:\s*True", "expandable_segments:False", os.environ[name])


def has_gpu() -> bool:
    return torch.cuda.is_available()


def select(local_rank: int = 0, stand_in: str | None = None) -> None:
    """Take this rank's GPU, or send everything meant for one to the CPU (or to `stand_in`, for a trace)."""
    global _device
    prepare_environment()  # a trace starts no world, and importing Megatron would import FlashInfer
    if has_gpu() and not stand_in:
        _device = torch.device("cuda", local_rank)
        torch.cuda.set_device(_device)
    else:
        from megarl.runtime import cpu

        _device = torch.device(stand_in or "cpu")
        cpu.activate(_device.type)


def current() -> torch.device:
    return _device


def is_gpu() -> bool:
    return _device.type == "cuda"


def capability() -> tuple[int, int] | None:
    """Returns the GPU's compute capability, or None without one."""
    return torch.cuda.get_device_capability(_device) if is_gpu() else None


def upload(tensor: torch.Tensor) -> torch.Tensor:
    """Copies a host tensor to the device through pinned memory.

    From memory that is not pinned, even a non-blocking copy may wait for the device.
    """
    return (tensor.pin_memory() if is_gpu() else tensor).to(_device, non_blocking=True)


def pinned(elements: int, dtype: torch.dtype) -> torch.Tensor:
    """Returns a pinned host buffer that lasts as long as the process.

    Torch's own pinned allocator would round up to a power of two.
    """
    buffer = torch.empty(elements, dtype=dtype)
    if is_gpu() and elements:
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(buffer.data_ptr(), buffer.nbytes, 0))
        _registered.append(buffer)
    return buffer


def synchronize() -> None:
    if is_gpu():
        torch.cuda.synchronize()


def recorded_event() -> Any:
    """Returns an event that happens once this thread's stream has done all that it was given so far."""
    event = torch.cuda.Event()
    event.record()
    return event


def use_own_stream() -> None:
    """Gives a new thread a stream that does not wait for the main thread's."""
    if is_gpu():
        torch.cuda.set_device(_device)
        torch.cuda.set_stream(torch.cuda.Stream(_device))


def release_cache() -> None:
    """Frees the blocks that torch has cached, so that vLLM can use them."""
    synchronize()
    torch.cuda.empty_cache()  # which does nothing unless CUDA has started


def reset_peak() -> None:
    if is_gpu():
        torch.cuda.reset_peak_memory_stats()
    else:
        counters = Path("/proc/self/clear_refs")
        if os.access(counters, os.W_OK):
            counters.write_text("5")


def peak_bytes() -> int:
    """Returns the peak since `reset_peak`: of the whole card, or without one of this process's resident memory."""
    if not is_gpu():
        status = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        return 1024 * int(status[1] if status else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    # Torch counts vLLM's sleeping pool as reserved, so start from the driver's figure for now.
    free, total = torch.cuda.mem_get_info()
    return total - free + torch.cuda.max_memory_reserved() - torch.cuda.memory_reserved()


def used_bytes() -> int:
    """Returns the bytes in use on the whole card, by the driver's count, or 0 without a GPU."""
    if not is_gpu():
        return 0
    free, total = torch.cuda.mem_get_info()
    return total - free


def share_cores(local_ranks: int) -> None:
    """Give this rank its share of the node's cores. torchrun leaves it one, and starting vLLM changes it again."""
    torch.set_num_threads(int(os.environ.get("MEGARL_THREADS", max(1, len(os.sched_getaffinity(0)) // local_ranks))))


# The makers' dense bfloat16 rates.
PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200": 989, "H800": 989, "A100": 312, "A800": 312}
PEAK_TFLOPS |= {"B200": 2250, "L40S": 362, "RTX 4090": 165, "A6000": 155, "H20": 148}


def peak_flops() -> float | None:
    """Returns this card's dense bfloat16 rate, or None if it is not in the table."""
    name = torch.cuda.get_device_name() if is_gpu() else ""
    return next((rate * 1e12 for card, rate in PEAK_TFLOPS.items() if card in name), None)
