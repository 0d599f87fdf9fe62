"""Tests that are Python source, as in MBPP and HumanEval, and which of their names come from the solution.

All else that they use is their own, so a solution cannot replace `abs`, `math` or a helper from the prompt.
"""

import ast
import builtins
import sys
import textwrap
from typing import NamedTuple

from megarl.data.python_source import (
    bound_names,
    defined_at_top,
    fenced_blocks,
    functions_and_classes,
    parse,
    used_names,
)
from megarl.errors import UsageError
from megarl.sandbox.records import FunctionTests

# MBPP's tests count on its solutions for their imports.
_USUAL_IMPORTS = {
    **{name: f"from collections import {name}" for name in ("Counter", "OrderedDict", "defaultdict", "deque")},
    **{name: f"from math import {name}" for name in ("inf", "isclose", "nan")},
}
_MODULE_IMPORTS = {name: f"import {name}" for name in (*sys.stdlib_module_names, "numpy", "pytest")} | {
    "np": "import numpy as np"
}
_SEEDING = "__import__('random').seed(0)"
# unittest's runners only record a failure, and `main(exit=False)` then returns as if all was well.
_STOP_AT_A_FAILURE = """
def _stop_at_a_failure():
    import os, unittest
    unittest.TestResult.addError = unittest.TestResult.addFailure = lambda *_: os._exit(1)
    unittest.TestResult.addSubTest = lambda result, test, subtest, error: error and os._exit(1)
_stop_at_a_failure()
"""
_EMPTY_BODY = "\n" + " " * 32 + "pass\n"
MAX_EXAMPLE_CHARACTERS = 300


class AssertTests(NamedTuple):
    tests: FunctionTests
    given_code: str = ""  # runs ahead of the solution: the tests' imports, or the prompt
    open_code: str = ""  # the prompt, if it is code that a response may continue
    example: str = ""  # a call that the tests make


def listed_tests(sources: list[str], imports: list[str], setup: str) -> AssertTests:
    """Read MBPP's form. An error is to follow the row's location."""
    sources = [textwrap.dedent(source).strip() for source in sources]
    trees = [_parsed(source) for source in sources]
    sources = [source + _uncalled_tests(tree) for source, tree in zip(sources, trees, strict=True)]
    if not any(_runs_a_check(source) for source in sources):
        raise UsageError("has tests that assert nothing. Give statements such as `assert f(1) == 2`.")
    names, missing_imports = _free_names([*map(_parsed, (*imports, setup)), *trees])
    names = names or _tested_builtin(trees)
    if not names:
        raise UsageError("has tests that use no name of the solution's. Call its function, or give an entry_point.")
    tests = FunctionTests([*missing_imports, *imports], names, setup, sources)
    return AssertTests(tests, "\n".join(imports), example=_example(trees, names))


def entry_point_tests(source: str, entry_point: str, prompts: list[str]) -> AssertTests:
    """Read HumanEval's form. The first of `prompts` that is code, or holds some, has the tests' helpers."""
    tree = _parsed(source)
    entry = used_names([_parsed(entry_point)])[:1]  # it may be an expression, such as Solution().solve
    if not entry:
        raise UsageError(f"has the entry_point {entry_point!r:.80}, which names no function. Correct it.")
    has_check = any(isinstance(node, ast.FunctionDef) and node.name == "check" for node in tree.body)
    source += "\ncheck(_candidate)" if has_check else _uncalled_tests(tree)
    if not _runs_a_check(source):
        raise UsageError("has a test that asserts nothing. Give it a function check(candidate) with assertions.")
    free, definitions = _free_names([tree])
    others = [name for name in free if name not in entry]
    open_code, given_code = _code_in(prompts, entry[0])
    given = defined_at_top(_parsed(given_code)) if others else set()
    names = entry + [name for name in others if given.isdisjoint((name, "*"))]
    if len(names) <= len(others):
        definitions.append(given_code)
    tests = FunctionTests(definitions, names, f"_candidate = {entry_point}", [source])
    return AssertTests(tests, given_code, open_code, f"{entry_point}(...)")


def _parsed(source: str) -> ast.Module:
    if (tree := parse(source)) is None:
        raise UsageError(f"has a test that is not valid Python: {source!r:.120}. Correct it, or remove the row.")
    return tree


def _uncalled_tests(tree: ast.Module) -> str:
    """Return calls of the functions that pytest would find, without which their assertions would never run."""
    functions = [node for node in tree.body if isinstance(node, ast.FunctionDef) and not node.args.args]
    names = [function.name for function in functions if function.name.startswith("test")]
    used = used_names([tree]) if names else []
    return "".join(f"\n{name}()" for name in names if name not in used)


def _runs_a_check(source: str) -> bool:
    """Whether the source asserts or raises, and has a statement that does more than define something."""
    passive = (ast.FunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom, ast.Assign, ast.AnnAssign)
    if "assert" not in source and "raise" not in source:
        return False
    statements = [node for node in _parsed(source).body if not isinstance(node, passive)]
    return any(not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)) for node in statements)


def _free_names(trees: list[ast.Module]) -> tuple[list[str], list[str]]:
    """Return the names that only the solution can define, and the sources to run first, such as missing imports."""
    used = used_names(trees)
    bound = bound_names(trees)
    free = [name for name in used if name not in bound and not hasattr(builtins, name)]
    attributes = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    owners = {node.value.id for node in attributes if isinstance(node.value, ast.Name)}
    imports = {name: _MODULE_IMPORTS[name] for name in free if name in owners and name in _MODULE_IMPORTS}
    if set(free) - imports.keys() - _USUAL_IMPORTS.keys():  # or else one of these is what the solution is to write
        imports |= {name: _USUAL_IMPORTS[name] for name in free if name in _USUAL_IMPORTS}
    seeding = [_SEEDING] if "random" in {*used, *bound} else []
    modules = {node.module for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
    strictness = [_STOP_AT_A_FAILURE] if "unittest" in {*used, *bound, *modules} else []
    return [name for name in free if name not in imports], [*imports.values(), *seeding, *strictness]


def _calls(trees: list[ast.Module]) -> list[tuple[str, ast.Call]]:
    """Return the calls of plain names, each statement's outermost first."""
    nodes = (node for tree in trees for statement in tree.body for node in ast.walk(statement))
    return [(node.func.id, node) for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)]


def _tested_builtin(trees: list[ast.Module]) -> list[str]:
    """Return the built-in name that the solution is to define, as for `assert sum(10, 15) == 6`."""
    first = trees[0].body[0] if trees[0].body else None
    if not isinstance(first, ast.Assert):
        return []
    tested = first.test.left if isinstance(first.test, ast.Compare) else first.test
    innermost = _calls([ast.Module([ast.Expr(tested)], [])])[-1:]
    return [name for name, _ in innermost if name not in bound_names(trees)]


def _example(trees: list[ast.Module], names: list[str]) -> str:
    for name, call in _calls(trees):
        if name in names:
            text = ast.unparse(call)
            return text if len(text) <= MAX_EXAMPLE_CHARACTERS else f"{name}(...)"
    return ""


def _code_in(prompts: list[str], entry: str) -> tuple[str, str]:
    """Return a prompt's code as it is, and with a body for a last function that has none. Both are "" without any."""
    for prompt in prompts:
        for code in (prompt, *reversed(fenced_blocks(prompt))):
            for completed in (code, code + _EMPTY_BODY):
                defined = functions_and_classes(tree) if (tree := parse(completed)) else set()
                if entry in defined or (defined and code is prompt):  # any other block may be a mere example
                    return code, completed
    return "", ""
