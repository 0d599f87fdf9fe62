"""A process on a pretended GPU node. The stubs must be in place before the libraries are imported, so it is spawned."""

import multiprocessing
import os
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

COMPILERS = ("nvcc", "ninja", "gcc", "g++", "c++", "clang")


@contextmanager
def node(folder, setup, **variables):
    """Yields `run(function, *args)`, which calls the function in a fresh fork of a process that has run `setup`.

    The node has an empty home folder, and compilers that only note their calls. A run fails if it used either.
    """
    home, toolkit, calls = folder / "home", folder / "cuda", folder / "compiler_calls"
    for path in (home, toolkit / "bin", toolkit / "lib", folder / "tmp"):
        path.mkdir(parents=True)
    calls.touch()
    for name in COMPILERS:
        (toolkit / "bin" / name).write_text(f'#!/bin/sh\necho {name} "$@" >> {calls}\nexit 1\n')
        (toolkit / "bin" / name).chmod(0o755)
    # vLLM's compiled modules load only if they find a library of this name. They never call it, so any will do.
    (toolkit / "lib" / "libcuda.so.1").symlink_to(_loaded_library("libm.so"))
    environment = {name: os.environ[name] for name in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE") if name in os.environ}
    environment |= {"HOME": str(home), "TMPDIR": str(folder / "tmp"), "PATH": f"{toolkit / 'bin'}:{os.defpath}"}
    libraries = filter(None, [str(toolkit / "lib"), os.environ.get("LD_LIBRARY_PATH")])
    environment |= {"CUDA_HOME": str(toolkit), "LD_LIBRARY_PATH": os.pathsep.join(libraries)}
    environment |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"} | variables

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, environment, clear=True):
            started = pool.submit(_start, setup)
        started.result()

        def run(function, *args):
            result = pool.submit(_in_a_fork, function, *args).result()
            assert not calls.read_text(), f"a plain install has no CUDA toolkit, and this ran {calls.read_text()}"
            assert not (written := list(home.rglob("*"))), f"nodes share the home folder, and this wrote {written}"
            return result

        yield run


def _loaded_library(name):
    return next(line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if f"/{name}" in line)


def _start(setup):
    sys.setdlopenflags(os.RTLD_LAZY)
    setup()


def _in_a_fork(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_with_plain_errors, function, *args).result()


def _with_plain_errors(function, *args):
    """Some of the libraries' exceptions cannot be pickled."""
    try:
        return function(*args)
    except Exception:
        raise AssertionError(traceback.format_exc()) from None
