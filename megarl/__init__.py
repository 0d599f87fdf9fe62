"""RLHF on Megatron-Core and vLLM. The names in `__all__` are the whole public Python surface."""

import importlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from megarl.errors import RunError, UsageError

if TYPE_CHECKING:
    from megarl.datum import Datum
    from megarl.rollout.generator import Generator
    from megarl.sandbox.api import run_sandboxed
    from megarl.training.trainer import Trainer
    from megarl.trajectories import RolloutRequest, Trajectory

__all__ = [
    "Datum",
    "Generator",
    "RolloutRequest",
    "RunError",
    "Trainer",
    "Trajectory",
    "UsageError",
    "once",
    "run_sandboxed",
    "setup",
    "train",
]

_T = TypeVar("_T")

# Imported at first use, so that `import megarl` and `--help` stay quick.
_MODULES = {
    "Datum": "megarl.datum",
    "Generator": "megarl.rollout.generator",
    "RolloutRequest": "megarl.trajectories",
    "Trainer": "megarl.training.trainer",
    "Trajectory": "megarl.trajectories",
    "run_sandboxed": "megarl.sandbox.api",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'megarl' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)


def train(config: Mapping[str, Any]) -> Path:
    """Train, or resume, and return the run folder. Under torchrun, call it on every rank.

    `config` has a recipe's keys. Its `reward` list may also hold callables, closures included. `data` and
    `eval_data` may also be a `datasets.Dataset`, a list of dicts, or a list of such sources and of paths.
    Raises `UsageError` for bad input, before any model loads, and `RunError` if the run has to stop.
    The process's environment, threads, random state and torch's functions are put back afterwards.
    """
    from megarl.runtime.restore_process import restored

    with restored():
        from megarl.startup.train_job import launch

        return launch(dict(config))


@contextmanager
def setup(config: Mapping[str, Any]) -> Iterator[tuple["Trainer", "Generator"]]:
    """Plan the memory, load `model`, and yield its trainer and its generator, for a loop of your own.

    `config` has a recipe's keys, and needs no data and no reward. Under torchrun, every rank makes the same calls with
    the same arguments and gets the same results. A wrong call raises `UsageError` on all of them.
    """
    from megarl.runtime.restore_process import restored

    with restored():
        from megarl.startup import setup_api

        with setup_api.setup(dict(config)) as pair:
            yield pair


def once(function: Callable[[], _T]) -> _T:  # noqa: UP047 (--python imports this file under 3.10)
    """Call `function` on one rank, and give every rank its result or its error."""
    from megarl.startup import setup_api

    return setup_api.once(function)
