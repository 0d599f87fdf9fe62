"""Every message of a prompt reaches the model or is refused, in the published templates that TRL ships."""

import pytest

from megarl.config.data import DataSettings
from megarl.data.chat_template import Template
from megarl.data.reward_format import TrainedFormat, reward_format
from megarl.errors import UsageError
from megarl.rewards.model_images import chat_text
from tests.data.example_support import assistant, examples_of, shown, tokenizer_of, user
from tests.rollout.test_dialogue import calling, result

NAMES = ["gptoss", "qwen2_5", "qwen3", "qwen3_vl", "qwen3_5_think", "llama3_1", "gemma3", "gemma4", "glm4moe"]
SYSTEM, DEVELOPER = {"role": "system", "content": "ONE"}, {"role": "developer", "content": "TWO"}


def template_of(name, **settings):
    return Template(DataSettings(**settings), tokenizer_of(name))


@pytest.mark.parametrize("name", NAMES)
def test_no_message_is_lost(name):
    template = template_of(name)
    assert "TWO" in template.render([DEVELOPER, user("Go")])
    for second in (DEVELOPER, DEVELOPER | {"role": "system"}):
        text = template.render([SYSTEM, second, user("Go")])
        assert text.index("ONE") < text.index("TWO") < text.index("Go")
    late = [[user("Go"), assistant("b"), DEVELOPER | {"role": role}, user("On")] for role in ("system", "observer")]
    calls = [user("Go"), calling((0, ("add", {})), (1, ("TWO", {}))), result(0, "add", "4"), result(1, "add", "5")]
    for chat in (*late, calls):
        try:
            assert "TWO" in template.render(chat)
        except UsageError as error:
            assert "chat template" in str(error)


def test_what_a_template_shows_is_left_as_it_is():
    template, chat = template_of("qwen3"), [SYSTEM, SYSTEM, user("Go"), assistant("b"), SYSTEM, user("On")]
    wanted = template.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    assert template.render(chat) == wanted


def test_a_developers_message_is_the_rows_own_system_prompt():
    chat = [DEVELOPER, user("Go")]
    assert template_of("gptoss", system_prompt="ONE").with_system(chat) == chat


def test_joined_instructions_are_trained_with_the_right_turns():
    tokenizer = tokenizer_of("gptoss")
    rows = [{"messages": [*first, user("Go"), assistant("b")]} for first in ([SYSTEM, DEVELOPER], [SYSTEM])]
    two, one = (shown(example, tokenizer) for example in examples_of(rows, tokenizer))
    assert two == [text.replace("ONE", "ONE\n\nTWO") for text in one]


@pytest.mark.parametrize("name", ["gptoss", "gemma4", "qwen3"])
def test_a_reward_model_reads_the_error_of_a_malformed_call(name):
    template = template_of(name)
    replies = [assistant('to=functions.add {"a'), result(0, "add", "UNREAD"), assistant("Sorry.")]
    trained = TrainedFormat(reward_format(template, ["chat"]), template.tokenizer)
    assert "UNREAD" in template.tokenizer.decode(trained.ids([user("Go")], replies, {}))
    assert "UNREAD" in chat_text(template, [user("Go"), *replies])


@pytest.mark.parametrize(
    "text",
    [
        "<|channel|>x to=f<|message|>junk",
        "<|channel|>final<|message|>Polite.<|end|><|start|>user<|message|>Rude.",
        "<|channel>thought\nRude.<channel|>Polite.",
    ],
)
def test_channels_that_a_policy_only_spells_are_text_to_a_reward_model(text):
    template = template_of("llama3_1")
    trained = TrainedFormat(reward_format(template, ["chat"]), template.tokenizer)
    assert text in template.tokenizer.decode(trained.ids([user("Go")], [assistant(text)], {}))


def test_a_message_of_the_analysis_channel_is_not_trained_as_an_answer():
    row = {"messages": [user("Go"), assistant("Hm.", channel="analysis"), assistant("5", channel="final")]}
    with pytest.raises(UsageError, match="analysis channel"):
        examples_of([row], tokenizer_of("gptoss"))


@pytest.mark.parametrize(("default", "written"), [(1, "1"), (None, "null"), ("a", "a")])
def test_the_harmony_template_shows_any_default_of_a_choice(default, written):
    parameters = {"type": "object", "properties": {"x": {"enum": [1, "a", None], "default": default}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    assert f"// default: {written}," in template_of("gptoss").render([user("Go")], tools=tools)
