"""Stubs for the driver of an H100, as torch, NVML and Triton ask it. Everything above them is the libraries' own."""

from contextlib import nullcontext
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext

CARD = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    major=9,
    minor=0,
    total_memory=85_017_493_504,
    multi_processor_count=132,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    regs_per_multiprocessor=65536,
    shared_memory_per_block=49152,
    shared_memory_per_block_optin=232448,
    L2_cache_size=50 << 20,
    warp_size=32,
    is_integrated=False,
)


def returning(value):
    return lambda *args, **kwargs: value


class Stream(nullcontext):
    """A stream or an event, on a card that runs nothing."""

    cuda_stream = 0

    def __init__(self, *args, **kwargs):
        super().__init__()

    record = wait = wait_stream = wait_event = synchronize = returning(None)


def describe_the_card():
    torch.cuda.get_device_properties = returning(CARD)
    torch.cuda.get_device_capability = returning((CARD.major, CARD.minor))
    torch.cuda.get_device_name = returning(CARD.name)
    torch.cuda.device_count = returning(8)


def stub_torch():
    """Torch finds a GPU, and tensors that are made for it go to `meta`."""
    import torch._dynamo  # before the stubs, since it would start the card

    stub_triton()
    cuda, accelerator = torch.cuda, torch.accelerator
    cuda.is_available = cuda.is_bf16_supported = returning(True)
    cuda.is_current_stream_capturing = returning(False)
    cuda.current_device = accelerator.current_device_index = accelerator.max_memory_allocated = returning(0)
    cuda._lazy_init = cuda.set_device = cuda.set_stream = cuda.manual_seed = cuda.synchronize = returning(None)
    cuda.empty_cache = accelerator.empty_cache = accelerator.synchronize = returning(None)
    cuda.Stream, cuda.Event = Stream, type("Event", (Stream,), {})
    cuda.current_stream = cuda.default_stream = returning(Stream())
    cuda.get_rng_state = cuda.random.get_rng_state = returning(torch.zeros(16, dtype=torch.uint8))
    make_stubs_distinct()
    torch.Tensor.is_cuda = property(lambda tensor: tensor.is_meta)
    enter_device = DeviceContext.__init__
    DeviceContext.__init__ = lambda self, device: enter_device(self, _off_the_card(device))
    _OnMeta().__enter__()


def make_stubs_distinct():
    """Dynamo keeps a rule for each of torch's functions, and refuses one function under two names."""
    for module in (torch.cuda, torch.cuda.random, torch.accelerator):
        for name, value in list(vars(module).items()):
            if getattr(value, "__name__", "") == "<lambda>":
                setattr(module, name, lambda *args, _stub=value, **kwargs: _stub(*args, **kwargs))


def _off_the_card(device):
    is_card = type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith("cuda"))
    return "meta" if is_card else device


class _OnMeta(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = {name: value for name, value in (kwargs or {}).items() if name != "pin_memory"}
        if "device" in kwargs:
            kwargs["device"] = _off_the_card(kwargs["device"])
        if function is torch.Tensor.pin_memory:
            return args[0]
        if function is torch.Tensor.cuda:
            return args[0].to("meta")
        if function is torch.Tensor.type and len(args) == 1 and not kwargs:
            return function(*args).replace("meta", "cuda")
        if function is torch.Tensor.to:
            args = tuple(map(_off_the_card, args))
        return function(*args, **kwargs)


def stub_nvml():
    """vLLM then picks its CUDA platform by itself."""
    from vllm.third_party import pynvml

    pynvml.nvmlInit = pynvml.nvmlShutdown = pynvml.nvmlDeviceGetHandleByIndex = returning(None)
    pynvml.nvmlDeviceGetCount = returning(8)
    pynvml.nvmlDeviceGetName = returning(CARD.name)
    pynvml.nvmlDeviceGetCudaComputeCapability = returning((CARD.major, CARD.minor))
    pynvml.nvmlDeviceGetMemoryInfo = returning(SimpleNamespace(total=CARD.total_memory))
    pynvml.nvmlSystemGetConfComputeState = returning(SimpleNamespace(ccFeature=0))


def stub_collectives(rank, size):
    """One rank of a world whose other ranks do not exist. Every group, NCCL's or gloo's, is torch's fake one."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=rank, world_size=size, store=FakeStore())
    new_group = dist.new_group
    dist.new_group = lambda ranks=None, *args, **kwargs: new_group(ranks)


def stub_triton():
    """Triton compiles for this card, and checks that a kernel fits its shared memory. A launch does nothing."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    describe_the_card()
    properties = {"max_shared_mem": CARD.shared_memory_per_block_optin, "multiprocessor_count": 132}
    driver.set_active(
        SimpleNamespace(
            get_current_target=returning(GPUTarget("cuda", 10 * CARD.major + CARD.minor, CARD.warp_size)),
            get_current_device=returning(0),
            get_current_stream=returning(0),
            launcher_cls=returning(returning(None)),
            utils=SimpleNamespace(
                get_device_properties=returning(properties),
                load_binary=returning((object(), object(), 0, 0, CARD.max_threads_per_block)),
                unload_module=returning(None),
            ),
        )
    )
