"""The built-in rewards. Each gives one response a score from 0 to 1."""

import ast
import operator
import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any

from megarl.data.rows import decode_cell
from megarl.rewards.items import Context, Item

MAX_EXPRESSION_CHARACTERS = 500
_TAGS = ["<think>", "</think>", "<answer>", "</answer>"]
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def _tagged_answer(text: str) -> str | None:
    before, closed, _ = text.rpartition("</answer>")
    _, opened, answer = before.rpartition("<answer>")
    return answer.strip() if opened and closed else None


def final_answer(solution: Any) -> str:
    """What follows GSM8K's ####, or the inside of the last \\boxed{}, or else all of it."""
    text = format(solution, ".15f").rstrip("0").rstrip(".") if isinstance(solution, float) else str(solution)
    text = _tagged_answer(text) or text
    if "####" in text:
        return text.rpartition("####")[2].strip()
    if (start := text.rfind("\\boxed{")) >= 0:
        depth = 0
        for brace in re.finditer(r"(?<!\\)[{}]", text[start:]):
            depth += 1 if brace[0] == "{" else -1
            if not depth:
                return text[start + len("\\boxed{") : start + brace.start()]
    number = re.sub(r"(?<=\d) (?=\d{3}\b)", "", unicodedata.normalize("NFKC", text)).strip()
    if re.fullmatch(r"[-+]?\d+(\.\d+)?([eE][-+]?\d\d?)?", number):  # as spreadsheets write them
        return format(Decimal(number), "f")
    return text.strip()


def math(item: Item, _: Context) -> float:
    """math-verify's own timeouts work here, because rewards run on a process's main thread."""
    from math_verify import parse, verify

    def read(answer: str) -> list[Any]:
        return parse(answer) if "$" in answer.replace("\\$", "") else parse(f"\\boxed{{{answer}}}")

    accepted = [read(final_answer(one)) for one in (item.answer if isinstance(item.answer, list) else [item.answer])]
    if not all(accepted):
        raise ValueError(f"math-verify finds no answer in the reference {item.answer!r:.200}")
    text = item.response
    if (tagged := _tagged_answer(text)) is not None:
        text = tagged
    elif closing := re.search(r"####\s*(\S[^\n]{0,40})\s*\Z", text[-200:]):  # elsewhere, #### starts a heading
        text = closing[1]
    # A short, marked answer may be bare LaTeX, which is only found inside a box.
    marked = text != item.response and "\\boxed" not in text and len(text) <= MAX_EXPRESSION_CHARACTERS
    is_bare = marked and not re.search(r"(?<![\\a-zA-Z])[a-zA-Z]{3}", text)
    given = (read(text) if is_bare else []) or parse(text)
    return float(any(verify(answer, given) and not _left_unworked(answer, given) for answer in accepted))


def _left_unworked(answer: list[Any], given: list[Any]) -> bool:
    """math-verify evaluates "3 + 2" to 5, which would reward a model for repeating the question."""
    last = re.sub(r"(\\times|\\cdot|\*)\s*10\s*\^", "", str(given[-1]).rpartition("=")[2])
    divides = r"|[/÷]|\\div|\\d?frac" if getattr(answer[0], "is_Integer", False) else ""
    operation = re.search(r"[\d)}]\s*([-+*×]|\\times|\\cdot)\s*[\d(\\]" + divides, last)
    return bool(getattr(answer[0], "is_Number", False) and operation)


def format_(item: Item, _: Context) -> float:
    """<think>...</think> then <answer>...</answer>, and nothing else. The template may have opened the first tag."""
    text = ("<think>" if item.raw_prompt.rstrip().endswith("<think>") else "") + item.response
    parts = re.split(f"({'|'.join(_TAGS)})", text)
    return float(parts[1::2] == _TAGS and not "".join(parts[::4]).strip())


def countdown(item: Item, _: Context) -> float:
    """An expression in answer tags that uses each number once and equals the target."""
    puzzle = item.answer if isinstance(item.answer, dict) else item.columns
    numbers, target = puzzle.get("nums", puzzle.get("numbers")), puzzle.get("target", item.answer)
    if numbers is None or target is None:
        raise ValueError("countdown needs the columns nums (or numbers) and target")
    numbers = sorted(map(int, decode_cell(numbers) if isinstance(numbers, str) else numbers))
    expression, used = (_tagged_answer(item.response) or "").partition("=")[0].strip(), []

    def value(node: ast.expr) -> Fraction:
        if isinstance(node, ast.Constant) and type(node.value) is int:
            used.append(node.value)
            return Fraction(node.value)
        if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
            return _OPERATORS[type(node.op)](value(node.left), value(node.right))
        raise SyntaxError

    if len(expression) > MAX_EXPRESSION_CHARACTERS or not re.fullmatch(r"[0-9+\-*/() ]+", expression):
        return 0.0
    try:
        return float(value(ast.parse(expression, mode="eval").body) == Fraction(target) and sorted(used) == numbers)
    except (SyntaxError, ZeroDivisionError):
        return 0.0


def length(item: Item, context: Context) -> float:
    """Shorter is better: 0 at --max-new-tokens."""
    return 1 - len(item.ids) / context.max_new_tokens


BUILT_IN: dict[str, Callable[[Item, Context], float]] = {
    "math": math,
    "format": format_,
    "countdown": countdown,
    "length": length,
}
