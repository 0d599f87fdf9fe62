"""Make `import swift` and `import verl` work in the user's code where that trainer is not installed.

The few names that a plugin builds on work. Any other can be imported and subclassed, and raises an error if used.
"""

import importlib.abc
import importlib.machinery
import importlib.util
import sys
from functools import cache, partial
from types import ModuleType
from typing import Any, NoReturn

# By package: the distribution to install, and the module with its stand-ins, which is imported only when needed.
_PACKAGES = {"swift": ("ms-swift", "megarl.compat.swift_shims"), "verl": ("verl", "megarl.compat.verl_shims")}


@cache
def install() -> None:
    """Add an import hook for each of the packages that is missing."""
    sys.meta_path.insert(0, _Finder({package for package in _PACKAGES if importlib.util.find_spec(package) is None}))


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, packages: set[str]) -> None:
        self.packages = packages

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name.partition(".")[0] not in self.packages:
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        distribution, shims = _PACKAGES[module.__name__.partition(".")[0]]
        names = importlib.import_module(shims).NAMES
        vars(module).update(names, __getattr__=partial(_placeholder, distribution, module.__name__))


def _placeholder(distribution: str, module: str, name: str) -> type:
    if name.startswith("__"):
        raise AttributeError(name)

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise ImportError(f"{module}.{name} needs {distribution} itself. Install it, or copy that code into your file.")

    return type(name, (), {"__init__": refuse, "__call__": refuse})
