"""Restore the process's global state, much of which a job and starting vLLM change."""

import gc
import os
import random
import resource
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
import torch.distributed as dist

from megarl.runtime import compilers, device, world
from megarl.runtime.cpu.undo import patches_undone


@contextmanager
def restored() -> Iterator[None]:
    """Restores the process's global state when the block ends. docs/python.md lists what it cannot undo."""
    with ExitStack() as afterwards:
        afterwards.callback(_set_environment, dict(os.environ))
        afterwards.callback(compilers.unhide_flashinfer)
        device.prepare_environment()  # before anything below makes torch read it
        afterwards.callback(torch.set_num_threads, torch.get_num_threads())
        afterwards.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        afterwards.callback(random.setstate, random.getstate())
        afterwards.callback(np.random.set_state, np.random.get_state())
        afterwards.callback(torch.set_rng_state, torch.get_rng_state())
        afterwards.callback(gc.set_threshold, *gc.get_threshold())
        afterwards.callback(resource.setrlimit, resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE))
        if torch.cuda.is_initialized():  # asking would start CUDA, before the settings that it reads are made
            afterwards.callback(torch.cuda.set_stream, torch.cuda.current_stream())  # and with it the device
            afterwards.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        else:
            afterwards.callback(_use_the_default_stream)
        afterwards.enter_context(patches_undone())
        if not dist.is_initialized():
            afterwards.callback(world.stop)
        yield


def _set_environment(variables: dict[str, str]) -> None:
    for name in os.environ.keys() - variables:
        del os.environ[name]
    os.environ.update(variables)


def _use_the_default_stream() -> None:
    if device.is_gpu():
        torch.cuda.set_stream(torch.cuda.default_stream())
