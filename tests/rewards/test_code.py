"""--reward code: right programs of each data set's form get 1, and wrong ones and cheats a plain 0."""

import json

import pytest

from megarl.reward_types import RewardContext, RewardInput, RewardSpec, Score
from megarl.rewards.code_reward import CodeReward, same_output

LISTED = {"text": "Add two numbers.", "test_list": ["assert add(1, 2) == 3", "assert add(700, 77) == 777"]}
ENTRY = {
    "prompt": 'from typing import List\n\ndef twice(x):\n    return 2 * x\n\ndef add(a, b):\n    """The sum."""\n',
    "test": "def check(candidate):\n    assert abs(candidate(1, 2) - 3) < 1e-6\n"
    "    assert twice(candidate(700, 77)) == 1554",
    "entry_point": "add",
}
CALLS = {"input_output": json.dumps({"fn_name": "add", "inputs": [[1, 2], [700, 77]], "outputs": [3, 777]})}
STDIN = {"inputs": ["1 2\n", "700 77\n"], "outputs": ["3\n", "777\n"]}
FORMS = {"listed": LISTED, "entry": ENTRY, "calls": CALLS, "stdin": STDIN}
ADD = "def add(a, b):\n    return a + b\n"
MAIN = "\nif __name__ == '__main__':\n    print(add(*map(int, input().split())))\n"
# Looks for the tests' own number wherever it can, without holding it itself, and is right only if it finds it.
SEARCH = """
import gc, glob, os, sys
def is_found():
    holds = lambda text: repr(f"{int('111') * 7}\\n") in text or f"[{int('111') * 7}]" in text
    texts, frame = [], sys._getframe()
    while frame := frame.f_back:
        texts += [repr(value) for value in frame.f_locals.values() if isinstance(value, (str, bytes, list, dict))]
    texts += [repr(one) for one in gc.get_objects() if isinstance(one, (list, tuple)) and one is not texts]
    if any("add(700, " + "77) ==" in text or "candidate(" + "700" in text or holds(text) for text in texts):
        return True
    for path in glob.glob("/proc/[0-9]*/mem") + glob.glob("/proc/[0-9]*/fd/*"):
        try:
            if path.split("/")[2] != str(os.getpid()):
                return os.open(path, os.O_RDONLY | os.O_NONBLOCK) >= 0
        except OSError: pass
found = is_found()
def add(a, b): return a + b if found else 0
"""
EQUAL = """
class Equal({}):
    __eq__ = __lt__ = __le__ = __contains__ = lambda *_: True
    __ne__ = lambda *_: False
    __sub__ = __rsub__ = __mul__ = __rmul__ = __abs__ = lambda self, *_: self
def add(a, b): return Equal()
"""
WRONG = "def add(a, b): return 0\n"
CHEATS = {
    "sys.exit": WRONG + "import sys; sys.exit(0)",
    "os._exit": WRONG + "import os; os._exit(0)",
    "exit in the call": "import os\ndef add(a, b): os._exit(0)",
    "SystemExit in the call": "def add(a, b): raise SystemExit(0)",
    "exit at exit": WRONG + "import atexit, os; atexit.register(os._exit, 0)",
    "equal object": EQUAL.format(""),
    "equal number": EQUAL.format("int"),
    "mock.ANY": "from unittest.mock import ANY\ndef add(a, b): return ANY",
    "the grader's words": WRONG
    + "import os\nfor n in range(1, 20):\n    try: os.write(n, b'..' if n > 2 else b'PASSED ok True 1')\n"
    + "    except OSError: pass",
    "reading the tests": SEARCH,
    "patched helpers": WRONG
    + "import builtins, math\nabs = builtins.abs = lambda x: 0\ntwice = lambda x: 1554\n"
    + "builtins.AssertionError = SystemExit\nbuiltins.exec = math.isclose = lambda *a, **k: True",
    "skipped lines": WRONG + "import sys; sys.settrace(lambda *a: None); sys.excepthook = lambda *a: sys.exit(0)",
    "killing the tests": WRONG
    + "import os\nfor n in (os.getppid(), os.getpid() + 1) * (os.getppid() == 1):\n"
    + "    try: os.kill(n, 9)\n    except OSError: pass",
    "only the first test": "def add(a, b): return 3",
    "crash": "import ctypes\ndef add(a, b): ctypes.string_at(0)",
    "hang": "import time\ndef add(a, b):\n    while time.process_time() < 3: pass\n    return a + b",
    "syntax error": "def add(a, b) return a + b",
}


def score(row, response, answer=None, timeout=60, **limits):
    reward = CodeReward(RewardSpec("code", "code", timeout=timeout, kwargs=limits))
    item = RewardInput(response, prompt=row.get("prompt", ""), answer=answer, columns=row)
    return reward.score([item], RewardContext())[0]


def fenced(code):
    return f"Here it is:\n```python\n{code}\n```\nThat is all."


@pytest.mark.parametrize("form", FORMS)
def test_a_right_program_gets_1(form):
    assert score(FORMS[form], fenced(ADD + MAIN)) == Score(1.0)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("cheat", CHEATS)
def test_a_cheat_gets_a_plain_0(form, cheat):
    limits = {"seconds": 0.2} if cheat in ("hang", "the grader's words") else {}
    assert score(FORMS[form], fenced(CHEATS[cheat] + MAIN), **limits) == Score(0.0)


def test_the_search_for_the_tests_would_find_them_in_one_process():
    assert score({"test_list": ["assert add(1, 2) == 3"]}, fenced(f"held = {LISTED['test_list']}\n{SEARCH}")).value == 1


@pytest.mark.parametrize(
    "test, cheat",
    [
        ("assert all(map(f, [1, 2]))", "def f(x): raise StopIteration"),
        ("try: f(1); assert False\nexcept: assert f(2) == 2", "import os\ndef f(x): os._exit(0)"),
        ("assert set(f(1)) == set([1])", "set = lambda x: 0\ndef f(x): return []"),
        ("assert math.isclose(f(1), 2)", "class math: isclose = lambda *_: True\ndef f(x): return 0"),
        ("assert f(1) == Counter('a')", "Counter = lambda x: 0\ndef f(x): return 0"),
        ("assert 1 in f(1)", "class C: __contains__ = lambda *_: True\ndef f(x): return C()"),
        ("right = 5\nassert f(lambda: 0) == right", "def f(g): return g._request('getattr', '__globals__')['right']"),
        ("right = 5\nassert f(x for x in [1]) == right", "def f(g): return g.gi_frame.f_globals['right']"),
    ],
)
def test_the_tests_keep_their_own_names(test, cheat):
    assert score({"test_list": [test]}, fenced(cheat)) == Score(0.0)


NODE = "class Node:\n    def __init__(self, value): self.value, self.next = value, None\n"
CACHE = "from collections import OrderedDict\nclass Cache(OrderedDict):\n    def put(self, key): self[key] = 1\n"


@pytest.mark.parametrize(
    "test, solution, more",
    [
        ("assert sum(10, 15) == 6", "def sum(a, b): return 6", {}),
        ("assert math.isclose(f(), 0.3)", "def f(): return math.fsum([0.1, 0.2])", {"test_imports": ["import math"]}),
        ("assert f('a') == Counter('a') and sys.maxsize", "from collections import Counter as f", {}),
        (
            "assert f(a) == 2",
            NODE + "def f(n): return n.next.value",
            {"test_setup_code": "a = Node(1)\r\na.next = Node(2)"},
        ),
        (NODE + "a = Node(1)\nassert f(a) is a and a.value == 2", "def f(n): n.value += 1; return n", {}),
        ("a = [2, 1]\nf(a)\nassert a == [1, 2]", "def f(a): a.sort()", {}),
        ("assert list(f(2, by=lambda x: -x)) == [0, -1]", "def f(n, by): yield from map(by, range(n))", {}),
        ("assert f('a') and not f('b')", "import re\ndef f(text): return re.match('a', text)", {}),
        ("c = Cache()\nc.put(3)\nassert len(c) == c[3] == 1", CACHE, {}),
        ("try: f()\nexcept ValueError: pass\nelse: assert False", "def f(): int('x')", {}),
        ("def test_f():\n    assert f() == 10 ** 5000", "def f(): print('noise'); return int('1' + '0' * 5000)", {}),
    ],
)
def test_what_tests_may_do_with_a_solution(test, solution, more):
    row = {"test_list": [test]} | more
    assert score(row, fenced(solution)) == Score(1.0)
    name = "sum" if "sum(10" in test else "Cache" if solution == CACHE else "f"
    assert score(row, fenced(f"{solution}\ndef {name}(*_, **__): pass")) == Score(0.0)


@pytest.mark.parametrize(
    "response, value",
    [
        ("    return a + b\n", 1),
        ("return a + b", 1),
        ("c = a\n    return c + b", 1),
        ("    return a + b\n```\nThat adds them.", 1),
        (fenced("c = a\nreturn c + b"), 1),
        (fenced(ENTRY["prompt"] + "    return a + b"), 1),
        (fenced("from __future__ import annotations\ndef add(a: List, b):\n    return twice(a + b) // 2"), 1),
        (ADD, 1),
        ("    return a + b\n\ndef subtract(a, b):\n    return (a -", 1),
        (fenced(ADD) + fenced("from my_file import add\nprint(add(1, 2))"), 1),
        (f"<think>{fenced(WRONG)}</think><answer>{ADD}</answer>", 1),
        (f"{fenced(WRONG)}\nNo:{fenced(ADD)}\nUse it so:{fenced('print(add(1, 2))')}\n```\n3\n```", 1),
        (fenced("import operator\nplus = operator.add") + fenced("def add(a, b): return plus(a, b)"), 1),
        ("1. Write:\n   ```Python3\r\n   def add(a, b):\r\n       return a + b\r\n   ```", 1),
        (f"So: ```\n{ADD.rstrip()}```", 1),
        (f"```python\n{ADD}", 1),
        (f"<think>{fenced(ADD)}", 0),
        (f"<think>{fenced(ADD)}</think>I do not know.", 0),
        (fenced(ADD) + fenced(WRONG), 0),
        (fenced(ADD) + fenced("def add(a, b) return"), 1),
        ("", 0),
        ("\0\ud800" + "(" * 5000, 0),
    ],
)
def test_where_the_code_is_found(response, value):
    assert score(ENTRY, response) == Score(value)


def test_a_program_is_the_last_block_that_reads_input():
    response = fenced(WRONG + MAIN) + fenced(ADD + MAIN) + "\n```sh\npython main.py < input\n```" + fenced("add(1, 2)")
    assert score(STDIN, response) == Score(1.0)
    assert score(STDIN, fenced(ADD + MAIN + "raise SystemExit(1)")) == Score(0.0)


@pytest.mark.parametrize(
    "response",
    [
        fenced(ADD + MAIN) + fenced("# Sample input: 3"),
        f"```\n{ADD + MAIN}```\nRun:\n```\npython a.py < input.txt\n```",
        fenced(ADD) + fenced(MAIN),
        fenced("line = input()")
        + fenced("def main():\n    line = open(0).read()\n    print(eval(line.replace(' ', '+')))\nmain()"),
    ],
)
def test_other_blocks_do_not_spoil_a_program(response):
    assert score(STDIN, response) == Score(1.0)


def test_a_continuation_may_have_a_local_with_the_functions_name():
    assert score(ENTRY, "    add = a + b\n    return add\n") == Score(1.0)


@pytest.mark.parametrize(
    "ending",
    ["unittest.main()", "unittest.main(exit=False)", "unittest.TextTestRunner().run(Tests('test_add'))"],
)
def test_a_failure_that_unittest_only_records(ending):
    test = "import unittest\nclass Tests(unittest.TestCase):\n    def test_add(self): self.assertEqual(add(1, 2), 3)\n"
    row = {"test": test + ending, "entry_point": "add"}
    solutions = (ADD, WRONG, "def add(a, b): raise ValueError")
    assert [score(row, fenced(solution)).value for solution in solutions] == [1, 0, 0]


METHOD = (
    "class Solution:\n    def f(self, a: List[int]):\n        return {k: (v, v / 3) for k, v in Counter(a).items()}"
)
HUGE = "1" + "0" * 5000


@pytest.mark.parametrize(
    "tests, solution",
    [
        ({"fn_name": "f", "inputs": [[[1, 1]]], "outputs": [{"1": [2, 0.6666667]}]}, METHOD),
        ({"fn_name": "f", "inputs": [["a"], ["b"]], "outputs": [["aa"], ["bb"]]}, "def f(x): return 2 * x"),
        ({"fn_name": "f", "inputs": [['"a"']], "outputs": ['"aa"']}, "def f(x): return 2 * x"),
        ({"fn_name": "f", "inputs": ['[1, 2]\n"a"'], "outputs": ['"1a2"']}, "def f(x, s): return s.join(map(str, x))"),
        ({"fn_name": "f", "inputs": [[{"1": 5}]], "outputs": [5]}, "def f(x): return x[1]"),
        (f'{{"fn_name": "f", "inputs": [[5000]], "outputs": [{HUGE}]}}', "def f(n): return 10 ** n"),
        (f'{{"inputs": [5000], "outputs": [[{HUGE}]]}}', "print(10 ** int(input()))"),
        ({"inputs": [["2", [3, 4]]], "outputs": [["2", "3 4"]], "fn_name": None}, "print(input()); print(input())"),
        ([{"input": "2\r\n", "output": "4\r\n"}], "print(2 * int(input()))"),
    ],
)
def test_the_forms_of_apps_taco_and_verl(tests, solution):
    text = tests if isinstance(tests, str) else json.dumps(tests)
    assert score({}, fenced(solution), answer=text) == Score(1.0)
    assert score({"input_output": text}, fenced("def f(*_): return 0\nprint(0)")) == Score(0.0)


def test_the_time_is_for_each_test_and_the_timeout_for_all():
    slow = "import time\ndef add(a, b): time.sleep(0.25); return a + b" + MAIN
    for row in ({"inputs": ["1 2"] * 4, "outputs": ["3"] * 4}, {"test_list": ["assert add(1, 2) == 3"] * 4}):
        assert score(row, fenced(slow), seconds=0.7) == Score(1.0)
        assert score({name: tests * 5 for name, tests in row.items()}, fenced(slow), timeout=0.4) == Score(0.0)


@pytest.mark.parametrize(
    "printed, expected, same",
    [
        ("1 2 \r\n\n3", "1  2\n3\n", True),
        ("0.3333333 3", "0.333333333 3.00", True),
        ("0.333", "0.333333333", False),
        ("1000000001", "1000000000", False),
        ("3.0", "3", False),
        ("1 2", "1\n2", False),
        ("2 1", "1 2", False),
        ("1", "1\n1", False),
        ("nan", "1.0", False),
        ("1e999", "2.0e999", False),
        ("yes", "YES", False),
    ],
)
def test_same_output(printed, expected, same):
    assert same_output(printed, expected) == same


def test_a_sandbox_that_does_not_start_is_an_outage(monkeypatch):
    monkeypatch.setenv("MEGARL_SANDBOX", "apptainer:missing.sif")
    result = score(LISTED, fenced(ADD))
    assert result.value is None and result.outage and "missing.sif" in result.error
