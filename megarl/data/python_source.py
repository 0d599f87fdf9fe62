"""Read Python source without running it: its fenced blocks, and the names that it uses and defines."""

import ast
import re
import textwrap
import warnings
from collections.abc import Iterable, Iterator

_FENCE = re.compile(r"(?P<before>.*?)(?P<marks>`{3,}+|~{3,}+)[ \t]*+(?P<language>[\w+#.-]*+)(?P<after>[^`]*+)")
_PYTHON = re.compile(r"py(thon)?[23]?|pypy3?")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def parse(source: str) -> ast.Module | None:
    """Return the source's tree, or None if it is not a Python program."""
    try:
        with warnings.catch_warnings(action="ignore"):  # about escapes such as \d
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def fenced_blocks(text: str) -> list[str]:
    """Return the blocks that are marked as Python, or else those with no language. The last need not be closed."""
    blocks = list(_blocks(text))
    marked = [code for language, code in blocks if _PYTHON.fullmatch(language)]
    return marked or [code for language, code in blocks if not language]


def _blocks(text: str) -> Iterator[tuple[str, str]]:
    opening = None
    lines: list[str] = []
    for line in text.replace("\r\n", "\n").split("\n"):
        if not opening:
            opening = _opening(line)
            lines = []
        elif (code := _before_closing(line, opening)) is not None:
            yield opening["language"].lower(), _unindented([*lines, code], opening)
            opening = None
        else:
            lines.append(line)
    if opening and "".join(lines).strip():
        yield opening["language"].lower(), _unindented(lines, opening)


def _opening(line: str) -> re.Match[str] | None:
    """A fence opens at the start of a line, or at the end of one, as after "Here it is:"."""
    found = _FENCE.fullmatch(line) if len(line) < 1000 else None
    if not found or not found["before"].strip():
        return found
    return found if found["marks"][0] == "`" and "```" not in found["before"] and not found["after"].strip() else None


def _before_closing(line: str, opening: re.Match[str]) -> str | None:
    """Return the code ahead of the closing fence on this line, or None if the block goes on."""
    code, marks, after = line.partition(opening["marks"])
    if not marks or not re.fullmatch(r"[`~]*\s*(</\w+>\s*)*", after):
        return None
    return code if code.strip() else ""


def _unindented(lines: list[str], opening: re.Match[str]) -> str:
    """Join the lines. A fence that is indented, as in a list, indents its code too."""
    code = "\n".join(lines)
    return textwrap.dedent(code) if opening["before"].isspace() else code


def functions_and_classes(tree: ast.Module) -> set[str]:
    return {node.name for node in tree.body if isinstance(node, _DEFINITIONS)}


def defined_at_top(tree: ast.Module) -> set[str]:
    """Return the names that a module's own statements bind, outside its functions and classes."""
    return functions_and_classes(tree) | bound_names(node for node in tree.body if not isinstance(node, _DEFINITIONS))


def bound_names(trees: Iterable[ast.AST]) -> set[str]:
    """Return the names that are bound anywhere in the trees, in any scope."""
    names = set()
    for node in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.arg):
            names.add(node.arg)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, (*_DEFINITIONS, ast.ExceptHandler, ast.MatchAs, ast.MatchStar)) and node.name:
            names.add(node.name)
    return names


def used_names(trees: Iterable[ast.AST]) -> list[str]:
    """Return each name that is read in the trees, once."""
    nodes = (node for tree in trees for node in ast.walk(tree))
    return list(dict.fromkeys(n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)))
