import pytest

from megarl.rewards.builtin import BUILT_IN
from megarl.rewards.items import Context, Item


def score(name, text, **fields):
    return BUILT_IN[name](Item(text, **fields), Context(max_new_tokens=10))


@pytest.mark.parametrize(
    ("text", "answer", "right"),
    [
        ("48/2 = 24, so 48+24 = 72\n#### 72", "Half is <<48/2=24>>24.\n#### 72", True),
        ("The answer is 73.", "#### 72", False),
        ("#### Step 1\nWe add them, and get a total of $\\boxed{1,200}$ apples in the basket.", 1200, True),
        ("It is \\boxed{0.5}", "So we get $\\boxed{\\frac{1}{2}}$.", True),
        ("\\boxed{\\frac{2}{4}}", 0.5, True),
        ("\\boxed{1+x}", "x+1", True),
        ("<think>7?</think><answer>\\sqrt{4}x</answer>", "2x", True),
        ("<think>5</think><answer>It is 18 dollars.</answer>", 18.0, True),
        ("\\boxed{-3}", "-3", True),
        ("\\boxed{4}", ["3", "4"], True),
        ("3 + 2 = 5", "5", True),
        ("3 + 2 is a simple sum", "5", False),
        ("\\boxed{10/2}", "5", False),
        ("", "0", False),
    ],
)
def test_math(text, answer, right):
    assert score("math", text, answer=answer) == right


@pytest.mark.parametrize(
    ("text", "right"),
    [
        ("<think>a\nb</think>\n<answer>1</answer>\n", True),
        ("<think>a</think>so<answer>1</answer>", False),
        ("<think>a</think><answer>1</answer><answer>2</answer>", False),
        ("a</think><answer>1</answer>", False),
    ],
)
def test_format(text, right):
    assert score("format", text) == right


def test_format_when_the_template_opens_the_tag():
    assert score("format", "a</think><answer>1</answer>", raw_prompt="assistant\n<think>\n")


@pytest.mark.parametrize(
    ("expression", "right"),
    [
        ("8 / (3 - 8 / 3)", True),  # floats would miss it
        ("8 / (3 - 8 / 3) = 24", True),
        ("8 * 3", False),
        ("8 * 3 / (8 - 8)", False),
        ("8 ** 8 ** 3 ** 3", False),
        ("__import__('os').abort()", False),
        ("(" * 240 + "8" + ")" * 240, False),
    ],
)
def test_countdown(expression, right):
    text = f"<answer>{expression}</answer>"
    assert score("countdown", text, columns={"nums": [3, 8, 3, 8], "target": 24}) == right
    assert score("countdown", text, answer={"numbers": "[3, 8, 3, 8]", "target": "24"}) == right


def test_built_ins_read_the_plain_response():
    assert score("format", "prompt<|end|>", plain_response="<think>a</think><answer>1</answer>")


def test_length():
    assert score("length", "", ids=[1, 2, 3]) == pytest.approx(0.7)
