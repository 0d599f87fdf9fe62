"""Names that other trainers' plugins import, for when that trainer is not installed.

The few that a plugin builds on work. Any other can be imported and subclassed, and says what is missing if it is used.
"""

import importlib.abc
import importlib.machinery
import importlib.util
import logging
import sys
from collections.abc import Callable
from functools import cache, partial
from types import ModuleType
from typing import Any, NoReturn


class ORM:
    def __init__(self, args: Any = None, **kwargs: Any) -> None:
        self.args = args


class AsyncORM(ORM):
    pass


_SWIFT: dict[str, Any] = {"ORM": ORM, "AsyncORM": AsyncORM, "get_logger": lambda *_, **__: logging.getLogger("swift")}
_SWIFT |= {name: {} for name in ("orms", "prms", "rm_plugins", "multi_turns", "envs", "context_managers")}
# By package: what to install, and the names that work.
_PEERS: dict[str, tuple[str, Callable[[], dict[str, Any]]]] = {
    "swift": ("ms-swift", lambda: _SWIFT),
    "verl": ("verl", lambda: importlib.import_module("megarl.workers.verl_names").NAMES),
}


@cache
def offer_names() -> None:
    sys.meta_path.insert(0, _Finder({package for package in _PEERS if importlib.util.find_spec(package) is None}))


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, packages: set[str]) -> None:
        self.packages = packages

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name.partition(".")[0] not in self.packages:
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        distribution, names = _PEERS[module.__name__.partition(".")[0]]
        vars(module).update(names(), __getattr__=partial(_absent, distribution, module.__name__))


def _absent(distribution: str, module: str, name: str) -> type:
    if name.startswith("__"):
        raise AttributeError(name)

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise ImportError(f"{module}.{name} needs {distribution} itself. Install it, or copy that code into your file.")

    return type(name, (), {"__init__": refuse, "__call__": refuse})
