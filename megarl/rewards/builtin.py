"""The built-in rewards. Each gives a score from 0 to 1, and all but `code` are functions in megarl's signature."""

import ast
import operator
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from megarl.data.cell_decoding import decode_cell
from megarl.reward_types import RewardContext, RewardInfo, RewardInput, RewardSpec, Score, last_user_message
from megarl.rewards import answer_extraction
from megarl.rewards.math_equivalence import same_answer
from megarl.rewards.native_signature import MegarlForm
from megarl.signatures import Parameters

MAX_EXPRESSION_CHARACTERS = 500
_TAGS = ["<think>", "</think>", "<answer>", "</answer>"]
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
_SIGNS = {"×": "*", "·": "*", "\\times": "*", "\\cdot": "*", "÷": "/", "\\div": "/", "−": "-", "–": "-"}


def math(response: str, answer: Any, prompt: str | list[dict[str, Any]] = "", finish_reason: str = "stop") -> float:
    """Return 1 if the response's final answer, outside its thinking, equals the reference or any of a list."""
    references = [answer_extraction.reference_answer(one) for one in (answer if isinstance(answer, list) else [answer])]
    if not references or not all(reference.wording for reference in references):
        raise ValueError(f"there is no answer in the reference {answer!r:.200}")
    question = last_user_message(prompt)
    text = answer_extraction.outside_thinking(response)
    given = answer_extraction.committed_answer(text, question, finish_reason == "stop")
    if given is None:
        return 0.0
    for reference in references:
        boxed = answer_extraction.last_boxes(text, len(reference.values))
        if same_answer(boxed if set(given.values) < set(boxed.values) else given, reference, question):
            return 1.0
    return 0.0


def format_(response: str) -> float:
    """Return 1 for <think>...</think> then <answer>...</answer>, and nothing else."""
    parts = re.split(f"({'|'.join(_TAGS)})", response)
    return float(parts[1::2] == _TAGS and not "".join(parts[::4]).strip())


def countdown(response: str, answer: Any, row: dict[str, Any]) -> float:
    """Return 1 if the expression in answer tags uses each number once, and each side of any = equals the target."""
    puzzle = answer if isinstance(answer, dict) else row
    numbers = puzzle.get("nums", puzzle.get("numbers"))
    target = puzzle.get("target", answer)
    if numbers is None or target is None:
        raise ValueError("countdown needs the columns nums (or numbers) and target")
    numbers = sorted(abs(int(number)) for number in (decode_cell(numbers) if isinstance(numbers, str) else numbers))
    target = Fraction(target)
    equation = answer_extraction.tagged_answer(answer_extraction.outside_thinking(response)) or ""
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
    """Return the expression's exact value, and the numbers in it. The text is parsed, never run."""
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


def length(num_sampled_tokens: int, max_new_tokens: int) -> float:
    """Return more for a shorter response, down to 0 at --max-new-tokens."""
    return 1 - num_sampled_tokens / max_new_tokens


_FUNCTIONS: dict[str, Callable[..., float]] = {
    "math": math,
    "format": format_,
    "countdown": countdown,
    "length": length,
}
CODE = "code"
BUILT_IN = (*_FUNCTIONS, CODE)


def built_in_info(spec: RewardSpec) -> RewardInfo:
    return RewardInfo(spec.name, needs_answer=spec.target == "math", built_in=str(spec.target))


class BuiltInReward:
    def __init__(self, spec: RewardSpec) -> None:
        self.function = _FUNCTIONS[str(spec.target)]
        self.info = built_in_info(spec)
        parameters = Parameters(self.function)
        self.form = MegarlForm(spec.name, parameters, parameters.required)
        if spec.target == "math":
            import math_verify  # noqa: F401 (slow, so not under the first sample's deadline)

    def score(self, items: list[RewardInput], context: RewardContext) -> list[Score]:
        return [Score(self.function(**self.form.build_call([item], context).keywords)) for item in items]
