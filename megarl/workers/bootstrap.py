"""The script that starts a worker. It makes this megarl importable, and nothing that is installed beside it.

Under --python the interpreter may be 3.10, with only the standard library. That must do for every module that a worker
imports in order to run the user's code, as tests/environments/test_interpreters.py checks.
"""

import importlib.util
import os
import sys


def _import_megarl(package: str) -> None:
    spec = importlib.util.spec_from_file_location("megarl", os.path.join(package, "__init__.py"))
    assert spec and spec.loader
    sys.modules["megarl"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["megarl"])


def _main(descriptor: str, *paths: str) -> None:
    here = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = dict.fromkeys([os.getcwd(), *paths, *(entry for entry in sys.path if entry != here)])
    del sys.argv[1:]
    from megarl.workers.worker_main import run_worker

    run_worker(int(descriptor))


if __name__ in ("__main__", "__mp_main__"):  # the second in a process that the user's code spawns
    _import_megarl(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
if __name__ == "__main__":
    _main(*sys.argv[1:])
