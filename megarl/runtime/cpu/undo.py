"""Take the CPU patches off torch after a job, and put them back for the next.

vLLM's CPU worker adds its own as it is imported, once, so they are found by comparing and kept for later.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from megarl.runtime import cpu

_OWNERS = (torch, torch.Tensor, torch.cuda, torch.cuda.random, torch.accelerator, torch.distributed)
_shelved: dict[tuple[Any, str], Any] = {}


def _functions() -> dict[tuple[Any, str], Any]:
    found = {(owner, name): inspect.getattr_static(owner, name, None) for owner in _OWNERS for name in dir(owner)}
    return {place: value for place, value in found.items() if callable(value)}


def _put(functions: dict[tuple[Any, str], Any]) -> None:
    for (owner, name), function in functions.items():
        setattr(owner, name, function)


@contextmanager
def patches_undone() -> Iterator[None]:
    import torch._dynamo  # it wraps some of torch's functions for good, which is no patch of ours

    was_active = cpu.is_active()
    before = _functions()
    compiler_off = torch._dynamo.config.disable
    _put(_shelved)
    try:
        yield
    finally:
        if cpu.is_active() or _shelved:
            changed = {place: now for place, now in _functions().items() if before.get(place, now) is not now}
            _shelved.update(changed)
            _put({place: before[place] for place in changed})
            torch._dynamo.config.disable = compiler_off
            if not was_active:
                cpu.deactivate()
