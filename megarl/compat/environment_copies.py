"""Copy an environment for a TRL reward's argument `environments`, from its episode's process to the reward's."""

import contextlib
import importlib.util
import os
import pickle
import sys
from functools import cache
from types import ModuleType
from typing import Any

from megarl.compat import import_shims
from megarl.process_settings import CLOUDPICKLE_VARIABLE

MAX_COPY_BYTES = 1 << 24  # of one attribute of an environment
_INSTALLED = (sys.prefix, sys.base_prefix)


def pickle_environment(environment: Any, user_folders: tuple[str, ...]) -> bytes:
    """Pickle a copy, without the attributes that cannot be pickled."""
    cloudpickle = _cloudpickle()
    kind = type(environment)
    # The user's files, and the neighbours that they import, can be found from this process only.
    bases = {base.__module__ for base in kind.__mro__}
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") or "" if isinstance(module, ModuleType) else ""
        is_ours = name.partition(".")[0] == "megarl" or module is cloudpickle
        is_users = name in bases or (file.startswith(user_folders) and not is_ours)
        if is_users and file.endswith(".py") and module.__name__ == name and not file.startswith(_INSTALLED):
            cloudpickle.register_pickle_by_value(module)
    state = {}
    for name, value in getattr(environment, "__dict__", {}).items():
        with contextlib.suppress(Exception):
            if len(cloudpickle.dumps(value)) <= MAX_COPY_BYTES:
                state[name] = value
    with contextlib.suppress(Exception):
        copy = object.__new__(kind)
        vars(copy).update(state)
        return cloudpickle.dumps(copy)
    return cloudpickle.dumps(type(kind.__name__, (), state)())  # its class cannot be pickled


def unpickle_environment(copy: bytes) -> Any:
    _cloudpickle()
    import_shims.install()
    return pickle.loads(copy)


@cache
def _cloudpickle() -> ModuleType:
    """Return megarl's cloudpickle. Under --python it is read from its one file, by a name that hides no package."""
    if not (file := os.environ.get(CLOUDPICKLE_VARIABLE)):
        return importlib.import_module("cloudpickle")
    spec = importlib.util.spec_from_file_location("megarl_cloudpickle", file)
    assert spec and spec.loader
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    return sys.modules[spec.name]
