"""--reward code: 1 if the response's program passes all of its row's tests in the sandbox, and else 0."""

import math
import re
from dataclasses import replace
from typing import Annotated

from pydantic import Field

from megarl.data.assert_tests import AssertTests
from megarl.data.code_tests import CallTests, ProgramTests, read_tests
from megarl.data.python_source import defined_at_top, parse
from megarl.errors import RunError
from megarl.reward_types import RewardContext, RewardInput, RewardSpec, Score, last_user_message
from megarl.rewards import code_extraction
from megarl.rewards.builtin import built_in_info
from megarl.rewards.kwargs_checks import RewardOptions, read_options
from megarl.rewards.native_signature import ARGUMENTS
from megarl.sandbox.records import MAX_LIMIT, FunctionTests, Limits, SandboxUnavailable
from megarl.sandbox.session import TOLERANCE, Sandbox

_Limit = Annotated[int, Field(gt=0, le=MAX_LIMIT)]
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)


class CodeOptions(RewardOptions):
    seconds: Annotated[float, Field(gt=0, le=MAX_LIMIT)] = Limits.seconds
    memory_mib: _Limit = Limits.memory_mib
    processes: _Limit = Limits.processes
    disk_mib: _Limit = Limits.disk_mib
    output_mib: _Limit = Limits.output_mib


def limits_of(spec: RewardSpec) -> Limits:
    return Limits(**dict(read_options(CodeOptions, spec)))


class CodeReward:
    """Each sample gets a new sandbox, for all of its tests. The first test that fails ends it."""

    def __init__(self, spec: RewardSpec) -> None:
        self.info = built_in_info(spec)
        self.limits = limits_of(spec)
        self.total_seconds = min(spec.timeout, MAX_LIMIT)

    def score(self, items: list[RewardInput], context: RewardContext) -> list[Score]:
        return [self._score(item, ARGUMENTS["response"](item, context)) for item in items]

    def _score(self, item: RewardInput, response: str) -> Score:
        tests = read_tests(item.columns, item.answer, last_user_message(item.prompt))
        try:
            if isinstance(tests, ProgramTests):
                return Score(float(self._prints_outputs(code_extraction.program_in(response), tests)))
            solution, functions = _solution_and_tests(response, tests)
            return Score(float(bool(solution) and self._passes(solution, functions)))
        except RunError as error:
            return Score(error=str(error), outage=isinstance(error, SandboxUnavailable))

    def _prints_outputs(self, program: str, tests: ProgramTests) -> bool:
        """The expected outputs never enter the sandbox."""
        if not program:
            return False
        with Sandbox(self.limits, self.total_seconds) as sandbox:
            for stdin, expected in tests.cases:
                result = sandbox.run(program, stdin)
                if result.returncode or not same_output(result.stdout, expected):
                    return False
        return True

    def _passes(self, solution: list[str], tests: FunctionTests) -> bool:
        with Sandbox(self.limits, self.total_seconds) as sandbox:
            return sandbox.passes(solution, tests)


def _solution_and_tests(response: str, found: AssertTests | CallTests) -> tuple[list[str], FunctionTests]:
    """Return the sources to load as the solution, which are [] if the response has none, and the tests for them."""
    tests = found.tests
    if isinstance(found, AssertTests):
        sources = code_extraction.solution_in(response, tests.names, found.open_code)
        return sources and [found.given_code, *sources], tests
    sources = code_extraction.solution_in(response, tests.names)
    if not any(tests.function in defined_at_top(tree) for tree in filter(None, map(parse, sources))):
        tests = replace(tests, function=f"Solution().{tests.function}")
    return sources and [code_extraction.implied_imports(sources), *sources], tests


def same_output(printed: str, expected: str) -> bool:
    """Whether the texts have the same words in the same lines. Blank lines do not count, and decimals may be close."""
    ours, theirs = ([words for line in text.splitlines() if (words := line.split())] for text in (printed, expected))
    if [len(line) for line in ours] != [len(line) for line in theirs]:
        return False
    return all(line == right or all(map(_same_word, line, right)) for line, right in zip(ours, theirs, strict=True))


def _same_word(word: str, expected: str) -> bool:
    if word == expected:
        return True
    if "." not in expected or max(len(word), len(expected)) > 400:
        return False
    if not _NUMBER.fullmatch(word) or not _NUMBER.fullmatch(expected) or math.isinf(float(expected)):
        return False
    return math.isclose(float(word), float(expected), rel_tol=TOLERANCE, abs_tol=TOLERANCE)
