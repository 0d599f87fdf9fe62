"""What the children of the first process do: run a program, serve a solution's functions, or run the tests."""

from __future__ import annotations

import _ast
import marshal
import os
import sys

from . import messages
from .remote import Peer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

PROGRAM_FILE = "main.py"


def run_program(source: bytes, prints_last_value: bool) -> None:
    """Run the source as `python main.py` would. With `prints_last_value`, end as a notebook's cell does."""
    path = os.path.abspath(PROGRAM_FILE)
    with open(path, "wb") as file:
        file.write(source)
    sys.argv = [path]
    sys.path.insert(0, os.getcwd())
    namespace = _new_module("__main__")
    namespace["__file__"] = path
    try:
        tree: Any = compile(source, path, "exec", _ast.PyCF_ONLY_AST, dont_inherit=True)
        ends_with_value = prints_last_value and tree.body and isinstance(tree.body[-1], _ast.Expr)
        last = _ast.Interactive([tree.body.pop()] if ends_with_value else [])
        exec(compile(tree, path, "exec", dont_inherit=True), namespace)
        exec(compile(last, path, "single", dont_inherit=True), namespace)
    except Exception as error:
        frames = error.__traceback__ and error.__traceback__.tb_next  # without this function's
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        sys.exit(1)


def serve_solution(reading: int, writing: int) -> None:
    """Answer the tests' requests. The first of them calls `_load_solution`."""
    peer = Peer(reading, writing, may_access=lambda target, name: True)
    peer.refer(_load_solution)
    peer.serve()


def _load_solution(sources: list[str], names: list[str]) -> dict[str, Any]:
    """Run the sources as one module, which is not the main one, and return its objects of these names."""
    namespace = _new_module("solution")
    for source in sources:
        _execute(source, namespace)
    return {name: namespace[name] for name in names if name in namespace}


def run_tests(control: int, reading: int, writing: int, progress: int) -> None:
    """Read the tests from `control`, run them, and write a byte to `progress` for each that passes.

    This process alone ever holds them, and it runs none of the solution's code.
    """
    job = marshal.loads(messages.receive(control))
    namespace = _new_module("__main__")
    for source in job["definitions"]:
        _execute(source, namespace)
    peer = Peer(reading, writing, may_access=_is_public_in_tests)
    found = peer.resolve(0)(job["solution"], job["names"])
    for name in job["names"]:
        namespace.pop(name, None)
        if name in found:
            namespace[name] = found[name]
    _execute(job["setup"], namespace)
    for test in job["tests"]:
        try:
            _execute(test, namespace)
        except SystemExit as ending:  # as from unittest.main()
            if ending.code:
                raise
        os.write(progress, b".")
    for arguments, accepted in job["calls"]:
        result = _as_json(eval(job["function"], namespace)(*arguments))
        if not any(_is_close(result, expected, job["tolerance"]) for expected in accepted):
            return
        os.write(progress, b".")


def _is_public_in_tests(target: Any, name: Any) -> bool:
    """Whether this is a public attribute of an instance of the tests' own classes. Others may lead to their frames."""
    return type(target).__module__ == "__main__" and type(name) is str and not name.startswith("_")


def _as_json(value: Any) -> Any:
    """Return the value as JSON would hold it: with lists for tuples and arrays, and with texts for keys."""
    if isinstance(value, dict):
        return {_as_key(key): _as_json(item) for key, item in value.items()}
    if type(value).__name__ == "ndarray":
        return value.tolist()
    is_list = isinstance(value, (list, tuple)) or type(value).__name__ == "deque"
    return [_as_json(item) for item in value] if is_list else value


def _as_key(key: Any) -> Any:
    if key is None or isinstance(key, bool):
        return {None: "null", False: "false", True: "true"}[key]
    return str(key) if isinstance(key, (int, float)) else key


def _is_close(result: Any, expected: Any, tolerance: float) -> bool:
    if isinstance(expected, list) and isinstance(result, list):
        return len(result) == len(expected) and all(map(_is_close, result, expected, [tolerance] * len(result)))
    if isinstance(expected, dict) and isinstance(result, dict):
        return result.keys() == expected.keys() and all(_is_close(result[k], expected[k], tolerance) for k in result)
    if isinstance(expected, float) and isinstance(result, (int, float)) and expected - expected == 0:  # it is finite
        return abs(result - expected) <= tolerance * max(1.0, abs(expected))
    return result == expected


def _new_module(name: str) -> dict[str, Any]:
    sys.modules[name] = module = type(sys)(name)
    return vars(module)


def _execute(source: str, namespace: dict[str, Any]) -> None:
    exec(compile(source, "<string>", "exec", dont_inherit=True), namespace)
