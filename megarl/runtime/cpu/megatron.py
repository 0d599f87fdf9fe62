"""Send what Megatron-Core addresses to CUDA to another device."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._device import _device_constructors

from megarl.runtime.cpu import fusions

_target = ""


class _Stream:
    """A CUDA stream or event that does nothing, since work on the CPU is synchronous."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.device = torch.device("cpu")

    def __enter__(self) -> "_Stream":
        return self

    def __exit__(self, *error: object) -> None:
        return None

    def record_event(self, *args: Any) -> "_Stream":
        return self

    def query(self) -> bool:
        return True

    def _nothing(self, *args: Any, **kwargs: Any) -> None:
        return None

    record = wait = wait_event = wait_stream = synchronize = _nothing


_ONLY_STREAM = _Stream()


def redirect_streams() -> None:
    """Replaces CUDA's streams and events with `_Stream`.

    Call it again after vLLM's CPU worker is imported, since that installs streams of its own.
    """
    cuda: Any = torch.cuda
    cuda.Stream = cuda.Event = _Stream
    cuda.stream = cuda.current_stream = cuda.default_stream = lambda *args, **kwargs: _ONLY_STREAM


def redirect_cuda(device: str) -> None:
    global _target
    first_time = not _target
    _target = device
    torch._dynamo.config.disable = True
    if not first_time:
        return
    # Imported before the patches, because their annotations evaluate `torch.cuda.Stream | None`.
    from megatron.core.distributed import param_and_grad_buffer
    from megatron.core.tensor_parallel import random

    fusions.install()
    redirect_streams()
    cuda: Any = torch.cuda
    cuda.current_device = lambda: _target
    cuda.synchronize = cuda.manual_seed = lambda *args, **kwargs: None
    cuda.is_current_stream_capturing = lambda: False
    # No layer uses random numbers, so recompute has no generator state to keep.
    state = torch.zeros(1, dtype=torch.uint8)
    cuda.get_rng_state = cuda.random.get_rng_state = lambda *args, **kwargs: state
    random._set_cuda_rng_state = lambda *args, **kwargs: None

    # `with torch.device(...)` looks up these factories once. Given our wrappers it would never apply again, and
    # Transformers would load models whose rope tables are uninitialised memory.
    _device_constructors()
    for name in ("tensor", "zeros", "empty", "ones", "full", "arange"):
        setattr(torch, name, _off_cuda(getattr(torch, name)))
    tensor: Any = torch.Tensor
    tensor.cuda = lambda self, *args, **kwargs: self.to(_target)
    # The distributed optimizer compares `Tensor.type()` with "torch.cuda.FloatTensor" and its like.
    names = {torch.float32: "torch.cuda.FloatTensor", torch.bfloat16: "torch.cuda.BFloat16Tensor"}
    real_type = tensor.type
    tensor.type = lambda self, *args, **kwargs: (
        names[self.dtype] if self.dtype in names and not args and not kwargs else real_type(self, *args, **kwargs)
    )
    torch.distributed.all_gather = _uneven(torch.distributed.all_gather)
    for name in ("dist_reduce_scatter_func", "dist_all_gather_func"):
        setattr(param_and_grad_buffer, name, _unless_alone(getattr(param_and_grad_buffer, name)))


def _unless_alone(collective: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a collective so that it does nothing in a group of one.

    DDP reduces and gathers in place. In a group of one NCCL does nothing, while gloo copies the whole model.
    """
    return lambda *args, group, **kwargs: collective(*args, group=group, **kwargs) if group.size() > 1 else None


def _uneven(all_gather: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `all_gather` so that it takes tensors of unequal sizes.

    Experts under tensor parallelism gather unequal numbers of tokens, which NCCL can do and gloo cannot.
    """

    def gather(outputs: list[torch.Tensor], tensor: torch.Tensor, group: Any = None, async_op: bool = False) -> Any:
        if all(output.shape == tensor.shape for output in outputs):
            return all_gather(outputs, tensor, group, async_op)
        outputs[torch.distributed.get_rank(group)].copy_(tensor)
        for rank, output in enumerate(outputs):
            torch.distributed.broadcast(output, group=group, group_src=rank)
        return None

    return gather


def _off_cuda(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(factory)
    def create(*args: Any, **kwargs: Any) -> torch.Tensor:
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = _target
        return factory(*args, **kwargs)

    return create
