"""RLHF on Megatron-Core and vLLM. The names in `__all__` are the whole public Python surface."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megarl.errors import RunError, UsageError

__all__ = ["RunError", "UsageError", "train"]


def train(config: Mapping[str, Any]) -> Path:
    """Train, or resume, and return the run folder. Under torchrun, call it on every rank.

    `config` has a recipe's keys. Its `reward` list may also hold callables, closures included. `data` and
    `eval_data` may also be a `datasets.Dataset`, a list of dicts, or a list of such sources and of paths.
    Raises `UsageError` for bad input, before any model loads, and `RunError` if the run has to stop.
    The process's environment, threads, random state and torch's functions are put back afterwards.
    """
    from megarl.runtime.process import restored

    with restored():
        from megarl.startup.launch import launch

        return launch(dict(config))
