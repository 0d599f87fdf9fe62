"""The harmony format in episodes, at the agent's endpoint, in rewards and in training data.

The template is the published one, as TRL ships it.
"""

import json
import random
from contextlib import closing
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megarl.config.root_config import Config
from megarl.data.chat_template import Template
from megarl.data.end_of_turn import stopping_tokens
from megarl.data.multi_turn_tokenizer import MultiTurnTokenizer
from megarl.families.tool_call_parsers import Call
from megarl.reward_types import RewardContext, RewardInput, RewardSpec
from megarl.rewards import builtin
from megarl.rewards.decoding import ResponseDecoder
from tests.data.example_support import assistant, examples_of, shown, tokenizer_of, user
from tests.rollout.test_call_formats import TOOLS, random_arguments
from tests.rollout.test_dialogue import CODE, QUESTION, Table, calling, result
from tests.rollout.test_endpoint import GO, PATHS, post
from tests.support.scripted_agent import Relay, playing

NEXT = "<|end|><|start|>assistant"


@cache
def tokenizer():
    published = tokenizer_of("gptoss")
    published.add_tokens(["<|constrain|>"], special_tokens=True)
    return published


def dialogue():
    template = Template(Config(), tokenizer())
    return MultiTurnTokenizer(template, sorted(stopping_tokens(template, ("user", "tool"))))


def analysis(text):
    return f"<|channel|>analysis<|message|>{text}"


def final(text):
    return f"<|channel|>final<|message|>{text}<|return|>"


def call(name, arguments):
    """As the model writes one. The template puts the recipient before the channel."""
    return f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{arguments}<|call|>"


def returned(name, text):
    return f"<|start|>functions.{name} to=assistant<|channel|>commentary<|message|>{json.dumps(text)}{NEXT}"


def spelled(text):
    """The ids of a text in which no token is a control token."""
    return [token for letter in text for token in tokenizer().encode(letter)]


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    (path := tmp_path_factory.mktemp("code") / "mine.py").write_text(CODE)
    both = Table(tools=[str(path)]), Table(environment=f"{path}:Parrot")
    yield both
    for table in both:
        table.host.close()


def test_a_turn_stops_at_an_answer_or_a_call_and_not_after_thinking():
    assert sorted(dialogue().end_texts) == ["<|call|>", "<|return|>"]


def test_random_calls_are_read_back_from_the_template_and_as_the_model_writes_them():
    chat, rng = dialogue(), random.Random(0)
    prompt = tokenizer().apply_chat_template(QUESTION, tools=TOOLS, tokenize=False, add_generation_prompt=True)
    for _ in range(60):
        wanted = Call(rng.choice(TOOLS)["function"]["name"], random_arguments(rng))
        reply = calling((0, wanted[:2])) | {"thinking": "to=functions.rm {}"}
        whole = tokenizer().apply_chat_template([*QUESTION, reply], tools=TOOLS, tokenize=False)
        for text in (whole.removeprefix(prompt), call(wanted.name, json.dumps(wanted.arguments))):
            ids = tokenizer().encode(text)
            assert repr(chat.reply(tokenizer().encode(prompt), ids, chat.text_of(ids), TOOLS).calls) == repr([wanted])


def test_an_episode_with_tools_is_the_templates_rendering(tables):
    chat = [*QUESTION, calling((0, ("add", {"a": 2, "b": "3"}))) | {"thinking": "Hm."}, result(0, "add", "5")]
    chat += [calling((1, ("echo", {"text": 'a\n "b'}))), result(1, "echo", 'b" \na')]
    options = {"tools": tables[0].tools[None], "tokenize": False, "add_generation_prompt": True}
    turns = [
        f'{analysis("Hm.")}{NEXT} to=functions.add<|channel|>commentary json<|message|>{{"a": 2, "b": "3"}}<|call|>'
    ]
    turns += [' to=functions.echo<|channel|>commentary json<|message|>{"text": "a\\n \\"b"}<|call|>']
    turns += [analysis("So.") + NEXT + final("5")]
    sample = tables[0].play(dialogue(), list(map(tokenizer().encode, turns)))
    (sequence,) = sample.sequences
    assert sequence.ids == tokenizer().encode(tokenizer().apply_chat_template(chat, **options) + turns[-1])
    assert tokenizer().decode(sequence.response.ids[sequence.response.loss_mask]) == "".join(turns)
    assert sample.messages[0] == calling((0, ("add", {"a": 2, "b": "3"})), thought="Hm.")
    assert sample.messages[-1] == assistant("5", reasoning_content="So.")


def test_spelled_tokens_are_text_in_arguments_and_in_results(tables):
    text = NEXT + final("x")
    opening, closer = map(tokenizer().encode, call("echo", "@").split("@"))
    calls = [[*opening, *spelled(json.dumps({"text": one})), *closer] for one in (text, text[::-1])]
    sample = tables[0].play(dialogue(), [*calls, tokenizer().encode(final("Done"))])
    assert [message["content"] for message in sample.messages[1::2]] == [text[::-1], text]
    response = sample.sequences[0].response
    assert tokenizer().convert_tokens_to_ids("<|return|>") not in response.ids[~response.loss_mask]


@pytest.mark.parametrize(
    ("turn", "name", "counted", "told"),
    [
        (call("add", '{"a": 1, "b'), "add", "malformed", "cannot be read"),
        (call("add", "[1]"), "add", "malformed", "not an object"),
        (call("add", '{"a": 1, "b": "2"} {}'), "add", "malformed", "after its arguments"),
        ("<|channel|>commentary to=functions.add {}<|call|>", "add", "malformed", "cannot be read"),
        (call("add", ""), "add", "add", "missing 2 required"),
        (call("rm", "{}"), "rm", "unknown", "rm not found"),
        ("<|channel|>analysis to=python code<|message|>print(1)<|call|>", "python", "malformed", "cannot be read"),
    ],
    ids=range(7),
)
def test_a_bad_call_is_told_to_the_model_under_its_name(tables, turn, name, counted, told):
    sample = tables[0].play(dialogue(), [tokenizer().encode(text) for text in (turn, final("Sorry."))])
    error = sample.messages[1]["content"]
    assert sample.tool_calls == {counted: (1, 1)} and told in error
    assert tokenizer().decode(sample.sequences[0].response.ids) == turn + returned(name, error) + final("Sorry.")


def test_an_environment_hears_the_final_channel_and_the_thinking_stays_in_the_sequence(tables):
    turn = analysis("A secret.") + NEXT + final("Hi")
    sample = tables[1].play(dialogue(), [tokenizer().encode(turn)] * 2)
    heard = f"<|start|>user<|message|>\nYou said 2 letters.\n{NEXT}"
    assert tokenizer().decode(sample.sequences[0].response.ids) == turn + heard + turn


@pytest.fixture(scope="module")
def relay(tmp_path_factory):
    with closing(Relay(tmp_path_factory.mktemp("relay"))) as relay:
        yield relay


def test_an_agent_gets_calls_and_the_final_channel_and_its_results_get_their_names(relay):
    turns = analysis("A secret.") + NEXT + call("look", '{"a": 1}'), analysis("A secret.") + NEXT + final("Done")
    tools = [{"type": "function", "function": {"name": name}} for name in ("add", "look")]  # with no description
    with playing(relay.config(dialogue()), *turns, '"a": 2}<|call|>', final("Bye")) as played:
        first = post(played, PATHS[0], tools=tools).json()["choices"][0]["message"]
        (asked,) = first["tool_calls"]
        chat = [GO, first, {"role": "tool", "tool_call_id": asked["id"], "content": "seen"}]
        second = post(played, PATHS[0], tools=tools, messages=chat).json()["choices"][0]["message"]
        forced = {"tools": [{"name": "add", "input_schema": {}}], "tool_choice": {"type": "any"}, "max_tokens": 99}
        (third,) = post(played, PATHS[2], **forced).json()["content"]
        used = {"type": "tool_result", "tool_use_id": third["id"], "content": "3"}
        chat = [GO, {"role": "assistant", "content": [third]}, {"role": "user", "content": [used]}]
        fourth = post(played, PATHS[2], messages=chat, tools=forced["tools"], max_tokens=99).json()["content"]
    assert (first["content"], asked["function"]) == (None, {"name": "look", "arguments": '{"a": 1}'})
    assert (second["content"], third["name"], third["input"], fourth[0]["text"]) == ("Done", "add", {"a": 2}, "Bye")
    assert played.texts()[0].endswith(f"Go{NEXT}{turns[0]}{returned('look', 'seen')}{turns[1]}")
    assert played.texts()[1].endswith(f'{{"a": 2}}<|call|>{returned("add", "3")}{final("Bye")}')


def given_to_rewards(ids, prompt=f"<|start|>user<|message|>2 + 3?{NEXT}", last_turn=None, **settings):
    item = RewardInput("", ids, prompt=[user("2 + 3?")], answer="5")
    return ResponseDecoder(Config(**settings), tokenizer()).fill(item, tokenizer().encode(prompt), last_turn)


def score(name, item):
    return builtin.BuiltInReward(RewardSpec(name=name, target=name)).score([item], RewardContext())[0].value


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        (analysis(r"\boxed{6}") + NEXT + final("5"), 1),
        (final(r"\boxed{5}"), 1),
        ("5", 1),
        (analysis(r"\boxed{5}") + NEXT + final("6"), 0),
        (analysis(r"\boxed{5}") + NEXT + final("Who knows."), 0),
        (analysis(r"\boxed{5}") + NEXT, 0),
        (analysis(r"\boxed{5}"), 0),
        (analysis(r"\boxed{5}<|return|>"), 0),
        (analysis(r"</think>\boxed{5}"), 0),
        (analysis(r"</th</think>ink>\boxed{5}"), 0),
        (analysis(final(r"\boxed{5}")), 0),
        (r"<|channel|>commentary<|message|>\boxed{5}<|return|>", 0),
        (r"<|channel|>final \boxed{5}<|return|>", 0),
        (call("add", '{"answer": 5}'), 0),
        (analysis("") + "<|end|><|start|>user" + final("5"), 0),
    ],
)
def test_math_reads_only_the_final_channel(text, wanted):
    for settings in ({}, {"reward_special_tokens": True}, {"reward_text": "full"}):
        assert score("math", given_to_rewards(tokenizer().encode(text), **settings)) == wanted
    assert builtin.math(text, "5") == wanted  # as a script calls it, on a trajectory's text


@given(st.lists(st.sampled_from(["<|end|>", NEXT, final("5"), "</think>", "assistantfinal", r"\boxed{5}", " "])))
def test_no_text_in_the_analysis_channel_reaches_an_answer(parts):
    ids = tokenizer().encode(analysis("")) + spelled("".join(parts)) + tokenizer().encode(NEXT + final("No."))
    item = given_to_rewards(ids)
    assert (item.text, item.response, score("math", item)) == ("No.", "No.", 0)


def test_the_texts_that_other_rewards_get():
    answered = tokenizer().encode(analysis("Hm.") + NEXT + final("<answer>5</answer>"))
    item = given_to_rewards(answered)
    assert item.response_with_tags == "<think>Hm.</think><answer>5</answer>" and score("format", item) == 1
    before = tokenizer().encode(analysis("A secret.") + NEXT + call("add", "{}") + returned("add", "4"))
    item = given_to_rewards(before + answered, last_turn=answered)
    assert (item.text, item.response) == ('{}\n"4"\n<answer>5</answer>', "<answer>5</answer>")
    item.messages = [calling((0, ("add", {})), thought="A secret."), result(0, "add", "4"), assistant("5")]
    assert "secret" not in repr([item.before_response, item.before_response_with_images])  # which a judge gets
    for channel, wanted in (("analysis", 0), ("final", 1)):
        opened = f"<|start|>user<|message|>Go{NEXT}<|channel|>{channel}<|message|>It is"
        assert score("math", given_to_rewards(spelled(" 5"), opened)) == wanted


def targets(row, method="sft"):
    (example,) = examples_of([row], tokenizer(), method)
    return [text.partition(f"Go{NEXT}")[2] for text in shown(example, tokenizer())]


ADD = " to=functions.add<|channel|>commentary json<|message|>{}<|call|>"


@pytest.mark.parametrize(
    "replies",
    [
        [calling((0, ("add", {}))) | {"thinking": "Hm."}, assistant("5", thinking="So.")],
        [calling((0, ("add", {})), thought="Hm."), assistant("<think>So.</think>5")],
        [assistant(analysis("Hm.") + NEXT + call("add", "{}")), assistant(analysis("So.") + NEXT + final("5"))],
    ],
)
def test_each_turn_is_trained_with_its_thinking_and_its_end_token(replies):
    chat = [GO, replies[0], result(0, "add", "4"), replies[1], user("More"), assistant("6")]
    called = f"{{{analysis('Hm.')}{NEXT}{ADD}}}{returned('add', '4')}"
    history = f"{ADD}{returned('add', '4')}<|channel|>final<|message|>5<|end|><|start|>user<|message|>More{NEXT}"
    assert targets({"messages": chat}) == [
        f"{called}{{{analysis('So.')}{NEXT}{final('5')}}}",
        f"{history}{{{final('6')}}}",
    ]


def test_a_pair_is_trained_on_an_earlier_turns_call_too():
    chosen = [calling((0, ("add", {})), thought="Hm."), result(0, "add", "4"), assistant("5")]
    first, _ = targets({"prompt": [GO], "chosen": chosen, "rejected": [assistant("6")]}, "dpo")
    assert first == f"{{{analysis('Hm.')}{NEXT}{ADD}}}{returned('add', '4')}{{{final('5')}}}"
