import pytest

from megarl.config.rewards import RewardSettings
from megarl.reward_types import RewardContext, RewardInput, RewardSpec
from megarl.rewards.builtin import BuiltInReward
from megarl.rewards.decoding import ResponseDecoder
from tests.support import tiny


def score_input(name, item):
    return BuiltInReward(RewardSpec(name, name)).score([item], RewardContext(max_new_tokens=10))[0].value


def score(name, text, **fields):
    return score_input(name, RewardInput(text, **fields))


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
        ("8 ÷ (3 − 8 ÷ 3)", True),
        ("-8 / (8 / 3 - 3)", True),
        ("24 = 8 / (3 - 8 / 3)", True),
        ("8 / (3 - 8 / 3) = 8 × 3 = 24", True),
        ("8 / (3 - 8 / 3) = 25", False),
        ("8 + 3 + 8 + 3 = 24", False),
        ("24", False),
        ("-" * 490 + "8", False),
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


def test_countdown_ignores_an_answer_inside_the_thinking():
    puzzle = {"nums": [3, 4, 2], "target": 14}
    assert not score("countdown", "<think><answer>(3 + 4) * 2</answer>", columns=puzzle)
    assert score("countdown", "<think>so</think><answer>(3 + 4) × 2</answer>", columns=puzzle)


def test_built_ins_read_the_plain_response():
    assert score("format", "prompt<|end|>", plain_response="<think>a</think><answer>1</answer>")


def test_length():
    assert score("length", "", ids=[1, 2, 3]) == pytest.approx(0.7)


@pytest.mark.parametrize("special_tokens", [False, True])
@pytest.mark.parametrize("text", ["response", "full"])
def test_built_in_rewards_see_tags_that_the_tokenizer_calls_special(special_tokens, text):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
    texts = ResponseDecoder(RewardSettings(reward_special_tokens=special_tokens, reward_text=text), tokenizer)

    def scores(reply):
        item = RewardInput("", tokenizer.encode(reply, add_special_tokens=False), answer="36")
        return [score_input(name, texts.fill(item, tokenizer.encode("q"))) for name in ("format", "math")]

    assert scores("<think>30?</think><answer>36</answer></s>") == [1, 1]
    assert scores("<think>\\boxed{36}</think>I cannot tell.</s>") == scores("<think>Is it 36") == [0, 0]


def test_a_reference_as_a_spreadsheet_saves_it():
    assert score("math", "\\boxed{10}", answer="1.0E+01") == 1
