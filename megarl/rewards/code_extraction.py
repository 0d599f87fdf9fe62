"""Find the program in a response. Nothing here runs it, or looks at whether it is right."""

import ast
import builtins
import importlib
import re
import textwrap
import warnings
from collections.abc import Collection
from functools import cache

from megarl.data.python_source import (
    bound_names,
    defined_at_top,
    fenced_blocks,
    functions_and_classes,
    parse,
    used_names,
)
from megarl.rewards.answer_extraction import outside_thinking, tagged_answer

_UNINDENTED_LINE = re.compile(r"\n(?=\S)")  # where a base model has gone on to something else
# What LeetCode imports for a solution. Of two modules that have a name, the first gives it.
_IMPLIED_NAMES_FROM = ("collections", "typing", "itertools", "functools", "heapq", "bisect", "math")
_IMPLIED_MODULES = (*_IMPLIED_NAMES_FROM, "copy", "datetime", "json", "operator", "random", "re", "string", "sys")
_DEEP_RECURSION = "__import__('sys').setrecursionlimit(100_000)"


def program_in(response: str) -> str:
    """Return the last block that reads its input, or else the last one, after the other blocks' helpers. Or ""."""
    trees = _compiling(list(map(_dedented, _blocks(_final_text(response)))))
    blocks = [block for block, tree in trees.items() if _reads_input(tree)] or list(trees)
    if not blocks:
        return ""
    return "\n".join([*_helpers(trees.pop(blocks[-1]), list(trees.values())), blocks[-1]])


def solution_in(response: str, names: Collection[str], open_code: str = "") -> list[str]:
    """Return the sources that define these names, or [] if there are none. The response may continue `open_code`.

    They are the last block that defines one of the names, after the definitions in other blocks that it uses.
    """
    text = _final_text(response)
    before_fence = text.partition("```")[0]
    blocks = [_dedented(block) for block in (*_blocks(text), before_fence)]
    trees = _compiling(blocks)
    ordered = [*reversed(blocks[:-1]), blocks[-1]]
    for defined in (functions_and_classes, defined_at_top):  # a block that only imports a name may show its use
        for block in ordered:
            if block in trees and not defined(trees[block]).isdisjoint(names):
                return [*_helpers(trees.pop(block), list(trees.values())), block]
    bodies = (
        [*reversed(fenced_blocks(text)), before_fence, _UNINDENTED_LINE.split(before_fence)[0]] if open_code else []
    )
    return next(([source] for body in bodies if (source := _continued(open_code, body))), [])


def implied_imports(sources: list[str]) -> str:
    """Return the imports that LeetCode would have made for these sources, and its allowance for recursion."""
    used = used_names(filter(None, map(parse, sources)))
    return "\n".join([*(_implied()[name] for name in used if name in _implied()), _DEEP_RECURSION])


@cache
def _implied() -> dict[str, str]:
    imports: dict[str, str] = {}
    for module in map(importlib.import_module, reversed(_IMPLIED_NAMES_FROM)):
        names = [name for name in getattr(module, "__all__", dir(module)) if not name.startswith("_")]
        imports |= {name: f"from {module.__name__} import {name}" for name in names if not hasattr(builtins, name)}
    return imports | {name: f"import {name}" for name in _IMPLIED_MODULES}


def _final_text(response: str) -> str:
    text = outside_thinking(response)
    return tagged_answer(text) or text


def _blocks(text: str) -> list[str]:
    """Return the fenced blocks, or else the text itself."""
    return fenced_blocks(text) or [text.partition("```")[0]]


def _dedented(code: str) -> str:
    return code if parse(code) else textwrap.dedent(code)


def _compiling(blocks: list[str]) -> dict[str, ast.Module]:
    """Return the tree of each block that is a program with a statement, in the order in which they last appear."""
    unique = reversed(dict.fromkeys(reversed(blocks)))
    return {block: tree for block in unique if (tree := parse(block)) and tree.body and _compiles(tree)}


def _reads_input(tree: ast.Module) -> bool:
    for node in ast.walk(tree):
        match node:
            case ast.Name("input" | "stdin" | "fileinput") | ast.Attribute(attr="stdin") | ast.Constant("/dev/stdin"):
                return True
            case ast.Call(ast.Name("open") | ast.Attribute(attr="read" | "fdopen" | "FileIO"), [ast.Constant(0), *_]):
                return True
    return False


def _helpers(solution: ast.Module, others: list[ast.Module]) -> list[str]:
    """Return the imports and definitions of the other blocks that have a name which the solution lacks."""
    own = bound_names([solution]) | set(dir(builtins))
    lacking = set(used_names([solution])) - own
    kinds = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.ClassDef, ast.Assign)
    statements = [ast.Module([node], []) for tree in others for node in tree.body if isinstance(node, kinds)]
    needed = []
    for statement in reversed(statements):
        if names := defined_at_top(statement) & lacking:
            needed.append(statement)
            lacking = (lacking | (set(used_names([statement])) - bound_names([statement]))) - names - own
    return [ast.unparse(statement) for statement in reversed(needed)]


def _continued(open_code: str, body: str) -> str:
    """Return the code with the body inside its last definition, or "". The body may have lost its indentation."""
    start = open_code if open_code.endswith(("\n", " ")) else open_code + "\n"
    last_definition = start.count("\n")
    for source in (
        open_code + body,
        start + body,
        f"{start}    {body.lstrip()}",
        start + textwrap.indent(body, "    "),
    ):
        tree = parse(source)
        statements = tree.body if tree and _compiles(tree) else []
        if any(node.lineno <= last_definition < (node.end_lineno or 0) for node in statements):
            return source
    return ""


def _compiles(tree: ast.Module) -> bool:
    """Whether it has none of the errors that parsing lets through, such as a `return` outside a function."""
    try:
        with warnings.catch_warnings(action="ignore"):
            compile(tree, "", "exec")
    except (SyntaxError, RecursionError):
        return False
    return True
