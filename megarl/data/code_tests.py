"""Find a row's tests for --reward code, in the forms of MBPP, HumanEval, APPS, TACO and verl's code sets."""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any, NamedTuple

from megarl.data.assert_tests import AssertTests, entry_point_tests, listed_tests
from megarl.data.cell_decoding import decode_cell
from megarl.errors import UsageError
from megarl.sandbox.records import FunctionTests

_HOLDERS = ("input_output", "tests", "test_cases")  # columns that may hold any of the forms
TEST_COLUMNS = (
    *("test_list", "test_imports", "test_setup_code", "test", "entry_point", "inputs", "outputs", "fn_name"),
    *("starter_code", *_HOLDERS),
)
NO_TESTS = (
    "has no tests for --reward code. Give test_list; test with entry_point; or inputs and outputs, as columns or "
    "inside the answer or input_output. Or remove the row."
)
_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
# pandas and datasets write a list into a CSV cell as numpy prints it, with no commas between its texts.
_NUMPY_SYNTAX = re.compile(rf"""(?P<text>{_QUOTED})(?P<gap>\s+(?=['"]))?|\barray\(|,\s*dtype=[^)]*\)""", re.DOTALL)


class ProgramTests(NamedTuple):
    cases: list[tuple[str, str]]  # each a standard input, and the output that is expected for it


class CallTests(NamedTuple):
    tests: FunctionTests  # `function` may turn out to be a method of the class Solution
    starter_code: str


CodeTests = ProgramTests | CallTests | AssertTests


def read_tests(row: dict[str, Any], answer: Any, prompt: str) -> CodeTests:
    """Return the tests in the answer or in the columns. An error is to follow the row's location."""
    try:
        for holder in _holders(row, answer):
            if tests := _tests_in(holder, row, prompt):
                return tests
    except RecursionError:
        raise UsageError("has tests that are nested too deeply. Flatten them, or remove the row.") from None
    raise UsageError(NO_TESTS)


def naming_the_function(prompt: str, tests: CodeTests) -> str:
    """Return the prompt, and after it how the tests call the solution if it does not say, as MBPP's do not."""
    if isinstance(tests, ProgramTests):
        return prompt
    if all(re.search(rf"\b{re.escape(name)}\b", prompt) for name in tests.tests.names if name != "Solution"):
        return prompt
    if isinstance(tests, CallTests) and tests.starter_code.strip():
        return f"{prompt}\n\nStart from this code:\n```python\n{tests.starter_code.strip()}\n```"
    call = f"{tests.tests.function}(...)" if isinstance(tests, CallTests) else tests.example
    return f"{prompt}\n\nYour code will be called like this: {call}" if call else prompt


def _holders(row: dict[str, Any], answer: Any) -> Iterator[dict[str, Any]]:
    """Yield each place that may hold tests, as columns. An answer of plain source is last: it may be a solution."""
    decoded = _decoded(answer)
    if isinstance(decoded, dict):
        yield decoded
        yield from (_as_columns(_decoded(decoded.get(name))) for name in _HOLDERS)
    yield row
    yield from (_as_columns(_decoded(row.get(name))) for name in _HOLDERS)
    yield _as_columns(decoded)


def _as_columns(value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        return value
    items = value if isinstance(value, list) else [value]
    if all(isinstance(item, dict) and {"input", "output"} <= item.keys() for item in items):
        return {"inputs": [item["input"] for item in items], "outputs": [item["output"] for item in items]}
    if all(isinstance(item, str) for item in items) and any(re.search(r"(?m)^\s*assert\b", item) for item in items):
        return {"test_list": items}
    return {}


def _tests_in(holder: dict[str, Any], row: dict[str, Any], prompt: str) -> CodeTests | None:
    def text(name: str) -> str:
        return next((value for value in (holder.get(name), row.get(name)) if isinstance(value, str) and value), "")

    has_script = isinstance(holder.get("test"), str) and holder["test"].strip()
    if has_script and text("entry_point"):
        return entry_point_tests(holder["test"], text("entry_point").strip(), [text("prompt"), prompt])
    if sources := _texts(holder, "test_list") or ([holder["test"]] if has_script else []):
        return listed_tests(sources, _texts(holder, "test_imports"), text("test_setup_code"))
    inputs = _decoded(holder.get("inputs"))
    outputs = _decoded(holder.get("outputs"))
    if not isinstance(inputs, list) or not isinstance(outputs, list) or not (inputs or outputs):
        return None
    if len(inputs) != len(outputs):
        raise UsageError(f"has {len(inputs)} test inputs and {len(outputs)} outputs. Pair them, or remove the row.")
    if name := text("fn_name").strip():
        return CallTests(_call_tests(name, inputs, outputs), text("starter_code"))
    cases = [(_as_lines(given), _as_lines(expected)) for given, expected in zip(inputs, outputs, strict=True)]
    if not any(expected.strip() for _, expected in cases):
        raise UsageError("has only empty test outputs, which an empty program would pass. Remove the row.")
    return ProgramTests(cases)


def _texts(holder: dict[str, Any], name: str) -> list[str]:
    value = _decoded(holder.get(name))
    if value is None or value != value:  # NaN is pandas' empty cell
        return []
    items = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str) for item in items):
        raise UsageError(f"has a {name} that is not a list of texts. Give Python statements.")
    return [item for item in items if item.strip()]


def _decoded(value: Any) -> Any:
    """Return the list or dict that a text holds, as JSON or as Python or numpy prints it, and all else as it is."""
    if not isinstance(value, str):
        return list(value) if isinstance(value, tuple) else value
    if not value.lstrip().startswith(("[", "{", '"{', '"[')):
        return value
    try:
        parsed = _from_json(value)
    except ValueError:
        parsed = decode_cell(_NUMPY_SYNTAX.sub(lambda found: (found["text"] or "") + "," * bool(found["gap"]), value))
        return parsed if isinstance(parsed, list | dict) else value
    return _decoded(parsed)  # it may have been written as JSON twice


def _from_json(text: str) -> Any:
    return json.loads(text, strict=False, parse_int=_integer)


def _integer(digits: str) -> int:
    return int(digits) if len(digits) < 100 else int(Decimal(digits))  # `int` refuses thousands of digits


def _as_lines(value: Any, separator: str = "\n") -> str:
    """Return an input or an output as text. A list is its lines, and a list in that is a line's words."""
    if isinstance(value, list):
        return separator.join(_as_lines(item, " ").removesuffix("\n") for item in value) + separator.strip(" ")
    if value is None:
        return ""
    return str(Decimal(value)) if type(value) is int else str(value)


def _call_tests(name: str, inputs: list[Any], outputs: list[Any]) -> FunctionTests:
    if not name.isidentifier():
        raise UsageError(f"has the fn_name {name!r:.80}, which is no Python name. Correct it.")
    if all(isinstance(given, str) for given in inputs):  # verl's and LiveCodeBench's: a line of JSON for each value
        try:
            inputs = [[_from_json(line) for line in given.split("\n") if line.strip()] for given in inputs]
        except ValueError:
            raise UsageError(
                "has fn_name, and an input that is neither a list nor lines of JSON. Correct it."
            ) from None
        outputs = [_json_or_text(expected) for expected in outputs]
    else:
        inputs = [given if isinstance(given, list) else [given] for given in inputs]
        inputs, outputs = _without_quotes([inputs, outputs])
    # Some of APPS's and TACO's sources wrap every result in a list, and nothing in the row says which do.
    is_wrapped = all(isinstance(expected, list) and len(expected) == 1 for expected in outputs)
    accepted = [[expected, *expected] if is_wrapped else [expected] for expected in outputs]
    calls = [([_with_integer_keys(one) for one in given], right) for given, right in zip(inputs, accepted, strict=True)]
    return FunctionTests(names=[name, "Solution"], function=name, calls=_plain(calls))


def _json_or_text(value: Any) -> Any:
    try:
        return _from_json(value) if isinstance(value, str) else value
    except ValueError:
        return value


def _without_quotes(value: list[Any]) -> Any:
    """Return the lists with their texts unquoted if all are in double quotes, as in APPS's rows from LeetCode."""

    def texts(part: Any) -> list[str]:
        if isinstance(part, list):
            return [text for item in part for text in texts(item)]
        return [part] if isinstance(part, str) else []

    def unquoted(part: Any) -> Any:
        if isinstance(part, list):
            return [unquoted(item) for item in part]
        return part[1:-1] if isinstance(part, str) else part

    return unquoted(value) if all(len(text) > 1 and text[0] == text[-1] == '"' for text in texts(value)) else value


def _with_integer_keys(value: Any) -> Any:
    """Return a dict whose keys all spell integers with integer keys, since JSON can hold them in no other way."""
    if isinstance(value, dict) and all(re.fullmatch(r"0|-?[1-9][0-9]{0,99}", str(key)) for key in value):
        return {int(key): item for key, item in value.items()}
    return value


def _plain(value: Any) -> Any:
    """Return a copy of built-in types only, which is all that can be sent into the sandbox."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if value is None or type(value) in (bool, int, float, str, bytes):
        return value
    raise UsageError(f"has a {type(value).__name__} among its test values, which JSON cannot hold. Correct it.")
