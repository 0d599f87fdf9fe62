"""The built-in rewards. Each gives one response a score from 0 to 1."""

import ast
import operator
import re
from collections.abc import Callable
from fractions import Fraction

from megarl.data.nested_values import decode_cell
from megarl.rewards import answers
from megarl.rewards.answers import final_answer as final_answer
from megarl.rewards.equality import same_answer
from megarl.rewards.items import Context, Item

MAX_EXPRESSION_CHARACTERS = 500
_TAGS = ["<think>", "</think>", "<answer>", "</answer>"]
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
_SIGNS = {"×": "*", "·": "*", "\\times": "*", "\\cdot": "*", "÷": "/", "\\div": "/", "−": "-", "–": "-"}


def _whole_reply(item: Item) -> str:
    """The response, after the thinking tag that the template may have opened for it."""
    return answers.opens_thinking(item.raw_prompt) + item.response_with_tags


def math(item: Item, _: Context) -> float:
    """The response's final committed answer, outside its thinking, against the reference or any of a list."""
    references = [answers.reference_answer(one) for one in item.answers]
    if not references or not all(reference.wording for reference in references):
        raise ValueError(f"there is no answer in the reference {item.answer!r:.200}")
    text = answers.outside_thinking(_whole_reply(item))
    given = answers.committed_answer(text, item.question, item.stopped)
    if given is None:
        return 0.0
    for reference in references:
        boxed = answers.last_boxes(text, len(reference.values))
        if same_answer(boxed if set(given.values) < set(boxed.values) else given, reference, item.question):
            return 1.0
    return 0.0


def format_(item: Item, _: Context) -> float:
    """<think>...</think> then <answer>...</answer>, and nothing else."""
    parts = re.split(f"({'|'.join(_TAGS)})", _whole_reply(item))
    return float(parts[1::2] == _TAGS and not "".join(parts[::4]).strip())


def countdown(item: Item, _: Context) -> float:
    """An expression in answer tags that uses each number once and equals the target, as does whatever it is said to."""
    puzzle = item.answer if isinstance(item.answer, dict) else item.columns
    numbers, target = puzzle.get("nums", puzzle.get("numbers")), puzzle.get("target", item.answer)
    if numbers is None or target is None:
        raise ValueError("countdown needs the columns nums (or numbers) and target")
    numbers = sorted(abs(int(number)) for number in (decode_cell(numbers) if isinstance(numbers, str) else numbers))
    target = Fraction(target)
    equation = answers.tagged_answer(answers.outside_thinking(_whole_reply(item))) or ""
    for sign, plain in _SIGNS.items():
        equation = equation.replace(sign, plain)
    if len(equation) > MAX_EXPRESSION_CHARACTERS or not re.fullmatch(r"[0-9+\-*/()=.\s]+", equation):
        return 0.0
    try:
        sides = [_arithmetic(side) for side in equation.rstrip("=. ").split("=")]
    except (SyntaxError, ZeroDivisionError):
        return 0.0
    return float(all(value == target for value, _ in sides) and any(used == numbers for _, used in sides))


def _arithmetic(expression: str) -> tuple[Fraction, list[int]]:
    """The exact value, and the numbers in it. The text is parsed, never run."""
    used = []

    def value(node: ast.expr) -> Fraction:
        if isinstance(node, ast.Constant) and type(node.value) is int:
            used.append(node.value)
            return Fraction(node.value)
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
            return -value(node.operand)
        if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
            return _OPERATORS[type(node.op)](value(node.left), value(node.right))
        raise SyntaxError

    plain = re.sub(r"(?<=\d)\.0+\b", "", " ".join(expression.split()))
    return value(ast.parse(plain, mode="eval").body), sorted(used)


def length(item: Item, context: Context) -> float:
    """Shorter is better: 0 at --max-new-tokens."""
    return 1 - (item.chosen or len(item.ids)) / context.max_new_tokens


BUILT_IN: dict[str, Callable[[Item, Context], float]] = {
    "math": math,
    "format": format_,
    "countdown": countdown,
    "length": length,
}
