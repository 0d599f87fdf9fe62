"""Gemma 4's format in episodes, at the agent's endpoint, in rewards and in training data.

The templates are the published ones, as TRL ships them.
"""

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
from megarl.errors import UsageError
from megarl.families.tool_call_parsers import Call
from megarl.reward_types import RewardInput
from megarl.rewards import builtin
from megarl.rewards.decoding import ResponseDecoder
from tests.data.example_support import assistant, examples_of, shown, tokenizer_of, user
from tests.rollout.test_call_formats import TOOLS, random_arguments
from tests.rollout.test_dialogue import CODE, QUESTION, Table, calling, result
from tests.rollout.test_endpoint import GO, PATHS, post
from tests.rollout.test_harmony import score
from tests.support.scripted_agent import Relay, playing

SMALL, LARGE = "gemma4_v5", "gemma4_v10"  # of E2B and of 31B, whose generation prompt without thinking has an empty one
OPENING, CLOSE, END, RESULT, QUOTE = "<|channel>thought\n", "<channel|>", "<turn|>", "<|tool_response>", '<|"|>'
ON = {"enable_thinking": True}


@cache
def tokenizer(name=LARGE):
    published = tokenizer_of(name)
    published.add_tokens([QUOTE], special_tokens=True)
    return published


def dialogue(name=LARGE, **variables):
    template = Template(Config(chat_template_kwargs=variables), tokenizer(name))
    return MultiTurnTokenizer(template, sorted(stopping_tokens(template, ("user", "tool"))))


def spelled(text):
    return [token for letter in text for token in tokenizer().encode(letter)]


def thought(text):
    return f"{OPENING}{text}\n{CLOSE}"


def call(name, arguments):
    return f"<|tool_call>call:{name}{{{arguments}}}<tool_call|>"


def returned(name, text):
    return f"response:{name}{{value:{QUOTE}{text}{QUOTE}}}<tool_response|>"


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    (path := tmp_path_factory.mktemp("code") / "mine.py").write_text(CODE)
    found = Table(tools=[str(path)]), Table(environment=f"{path}:Parrot")
    yield found
    for table in found:
        table.host.close()


@pytest.mark.parametrize("name", ["gemma4", LARGE])
def test_random_calls_are_read_back_exactly(name):
    reader, rng = dialogue(name), random.Random(name)
    assert reader.end_texts == [END, RESULT]
    for _ in range(100):
        calls = [Call(rng.choice(TOOLS)["function"]["name"], random_arguments(rng)) for _ in range(rng.randint(1, 3))]
        reply = calling(*enumerate(one[:2] for one in calls), thought=f"Shall I {call('rm', '')}?")
        whole = tokenizer(name).apply_chat_template([*QUESTION, reply], tokenize=False)
        turn = tokenizer(name).encode(whole.partition("<|turn>model\n")[2])
        wanted = [one._replace(arguments=dict(sorted(one.arguments.items()))) for one in calls]  # as the template sorts
        assert repr(reader.reply([], turn, reader.text_of(turn), TOOLS).calls) == repr(wanted), whole


@given(st.lists(st.sampled_from([*"{}[]:,a1 ", QUOTE, '"', "<tool_call|>", "<|tool_call>", "call:", CLOSE, OPENING])))
def test_any_text_is_read_without_an_exception(parts):
    words, calls = dialogue().read([], "<|tool_call>call:write_file{" + "".join(parts), TOOLS)
    assert isinstance(words, str) and all(one.problem or isinstance(one.arguments, dict) for one in calls)


@pytest.mark.parametrize(("name", "thinks"), [(SMALL, False), (SMALL, True), (LARGE, True)])
def test_an_episode_with_tools_is_the_templates_rendering(tables, name, thinks):
    reader, said = dialogue(name, enable_thinking=thinks), "Hm." if thinks else None
    chat = [*QUESTION, calling((0, ("add", {"a": 2, "b": "3"})), thought=said), result(0, "add", "5")]
    chat += [calling((1, ("echo", {"text": "a\n, b}"})), (2, ("add", {"a": 1, "b": "1"})), thought=said)]
    chat += [result(1, "echo", "}b ,\na"), result(2, "add", "2")]
    chat.append(assistant("It is 5.") | ({"reasoning_content": said} if thinks else {}))

    def render(messages, **options):
        options |= {"tools": tables[0].tools[None], "enable_thinking": thinks}
        return (
            tokenizer(name)
            .apply_chat_template(messages, tokenize=False, **options)
            .removesuffix("\n" * (not options.get("add_generation_prompt")))
        )

    turns = [render(chat[: at + 1]).removeprefix(render(chat[:at], add_generation_prompt=True)) for at in (1, 3, 6)]
    sample = tables[0].play(reader, list(map(tokenizer(name).encode, turns)))
    (sequence,) = sample.sequences
    assert reader.decode(sequence.ids) == render(chat)
    assert reader.decode(sequence.response.ids[sequence.response.loss_mask]) == "".join(turns)
    assert sample.messages == chat[1:]


@pytest.mark.parametrize(
    ("turn", "told"),
    [
        (call("add", "a:1,b:two") + RESULT, "Expecting value"),
        (call("add", f"a:1,b:{QUOTE}2") + RESULT, "Expecting a closing"),
        (call("add", "a:1,a:2") + RESULT, "each key once"),
        (call("add", "a:" + "[" * 5000) + RESULT, "cannot be read"),
        ("<|tool_call>call:add{a:1" + END, "cut off"),
    ],
    ids=range(5),
)
def test_a_bad_call_is_told_to_the_model(tables, turn, told):
    sample = tables[0].play(dialogue(), [tokenizer().encode(text) for text in (turn, f"Sorry.{END}")])
    error = sample.messages[1]["content"]
    assert sample.tool_calls == {"malformed": (1, 1)} and told in error
    answered = turn.removesuffix(RESULT) + RESULT + returned("tool", error)
    assert tokenizer().decode(sample.sequences[0].response.ids) == f"{answered}Sorry.{END}"


def test_spelled_tokens_in_a_result_stay_text(tables):
    text = f"{QUOTE}}}<tool_response|>{END}"
    turn = tokenizer().encode(call("echo", f"text:{QUOTE}{text[::-1]}{QUOTE}") + RESULT)
    response = tables[0].play(dialogue(), [turn, tokenizer().encode(END)]).sequences[0].response
    observed = response.ids[~response.loss_mask].tolist()
    assert tokenizer().decode(observed) == returned("echo", text)
    assert [observed.count(token) for token in tokenizer().convert_tokens_to_ids([QUOTE, END])] == [2, 0]


@pytest.mark.parametrize("end", [END, RESULT])
def test_an_environment_hears_the_answer_and_the_thinking_stays_in_the_sequence(tables, end):
    turn = f"{thought('A secret.')}Hi{end}"
    sample = tables[1].play(dialogue(**ON), [tokenizer().encode(turn)] * 2)
    heard = f"{END}\n<|turn>user\nYou said 2 letters.{END}\n<|turn>model\n"
    assert tokenizer().decode(sample.sequences[0].response.ids) == turn.removesuffix(END) + heard + turn


def test_an_agent_gets_calls_and_answers_and_a_forced_call_closes_the_open_channel(tmp_path):
    turns = thought("A secret.") + call("look", "a:1") + RESULT, f"a:2}}<tool_call|>{RESULT}", f"So.{CLOSE}Done{END}"
    tools = [{"type": "function", "function": {"name": name}} for name in ("add", "look")]
    chat = [GO]
    with closing(Relay(tmp_path)) as relay, playing(relay.config(dialogue(**ON)), *turns) as played:
        for choice in ("auto", tools[0], "auto"):
            said = post(played, PATHS[0], tools=tools, messages=chat, tool_choice=choice).json()["choices"][0][
                "message"
            ]
            results = [
                {"role": "tool", "tool_call_id": one["id"], "content": "3"} for one in said.get("tool_calls") or ()
            ]
            chat += [said, *results]
    assert [(said["content"], said["tool_calls"][0]["function"]) for said in chat[1:4:2]] == [
        (None, {"name": "look", "arguments": '{"a": 1}'}),
        (None, {"name": "add", "arguments": '{"a": 2}'}),
    ]
    assert chat[-1]["content"] == "Done"
    second = f"{OPENING}{CLOSE}{call('add', 'a:2')}{RESULT}{returned('add', '3')}"
    (text,) = played.texts()
    assert text.endswith(f"{turns[0]}{returned('look', '3')}{second}{OPENING}{turns[2]}")


def given_to_rewards(ids, last_turn=None, **settings):
    item = RewardInput("", ids, prompt=[user("2 + 3?")], answer="5")
    prompt = dialogue(**ON).prompt(item.prompt, {})
    return ResponseDecoder(Config(**settings), tokenizer()).fill(item, prompt, last_turn)


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        (thought(r"\boxed{6}") + "5", 1),
        ("5", 1),
        (thought(r"\boxed{5}") + "6", 0),
        (thought(r"\boxed{5}") + "Who knows.", 0),
        (OPENING + r"\boxed{5}", 0),
    ],
)
def test_math_reads_only_the_answer(text, wanted):
    for settings in ({}, {"reward_special_tokens": True}, {"reward_text": "full"}):
        assert score("math", given_to_rewards(tokenizer().encode(text + END), **settings)) == wanted
    assert builtin.math(text, "5") == wanted  # as a script calls it, on a trajectory's text


@given(st.lists(st.sampled_from([CLOSE, OPENING, END, "</think>", r"\boxed{5}", " "])))
def test_no_text_in_the_channel_reaches_an_answer(parts):
    item = given_to_rewards(tokenizer().encode(OPENING) + spelled("".join(parts)) + tokenizer().encode(f"{CLOSE}No."))
    assert (item.text, item.response, score("math", item)) == ("No.", "No.", 0)


def test_the_texts_that_other_rewards_get():
    answered = tokenizer().encode(f"{thought('Hm.')}<answer>5</answer>{END}")
    item = given_to_rewards(answered)
    assert item.response_with_tags == "<think>Hm.</think><answer>5</answer>" and score("format", item) == 1
    assert ResponseDecoder(Config(), tokenizer()).readable(answered, False) == f"{thought('Hm.')}<answer>5</answer>"
    before = tokenizer().encode(thought("A secret.") + call("add", "") + RESULT + returned("add", "4") + OPENING)
    for last, wanted in ((r"\boxed{5}", 0), (rf"\boxed{{6}}{CLOSE}5", 1)):  # in a channel that the template opened
        turn = tokenizer().encode(last)
        item = given_to_rewards(before + turn, last_turn=turn)
        assert score("math", item) == wanted and "secret" not in item.text and "boxed" not in item.text


def targets(row, name=LARGE, method="sft", **settings):
    (example,) = examples_of([row], tokenizer(name), method, **settings)
    return shown(example, tokenizer(name))


ASKED = f"<|turn>user\nGo{END}\n<|turn>model\n"
THINKING = f"<s><|turn>system\n<|think|>\n{END}\n{ASKED}"


@pytest.mark.parametrize("name", [SMALL, LARGE])
@pytest.mark.parametrize(
    "last", [assistant("5", reasoning="So."), assistant("<think>So.</think>5"), assistant(thought("So.") + "5")]
)
def test_a_turn_with_thinking_is_trained_with_thinking_on(name, last):
    chat = [GO, calling((0, ("add", {})), thought="Hm."), result(0, "add", "4"), last]
    called = f"{{{thought('Hm.')}{call('add', '')}{RESULT}}}{returned('add', '4')}"
    assert targets({"messages": chat}, name) == [f"{THINKING}{called}{OPENING}{{So.\n{CLOSE}5{END}}}"]
    with pytest.raises(UsageError, match="Turn thinking on"):
        targets({"messages": chat}, name, chat_template_kwargs={"enable_thinking": False})


def test_a_turn_without_thinking_is_trained_after_what_serving_writes():
    chat = [GO, calling((0, ("add", {}))), result(0, "add", "4"), assistant("5")]
    called, seen = call("add", "") + RESULT, returned("add", "4")
    assert targets({"messages": chat}, SMALL) == [f"<s>{ASKED}{{{called}}}{seen}{{5{END}}}"]
    assert targets({"messages": chat}) == [
        f"<s>{ASKED}{OPENING}{CLOSE}{{{called}}}",
        f"<s>{ASKED}{called}{seen}{{5{END}}}",
    ]
    assert targets({"messages": chat}, chat_template_kwargs=ON) == [
        f"{THINKING}{{{called}}}{seen}{OPENING}{{{CLOSE}5{END}}}"
    ]


def test_a_pair_is_trained_on_an_earlier_turns_call_too():
    chosen = [calling((0, ("add", {}))), result(0, "add", "4"), assistant("5")]
    first, _ = targets({"prompt": [GO], "chosen": chosen, "rejected": [assistant("6")]}, SMALL, "dpo")
    assert first == f"<s>{ASKED}{{{call('add', '')}{RESULT}}}{returned('add', '4')}{{5{END}\n}}"


def test_a_calls_tokens_are_text_in_its_arguments_and_tokens_where_it_is_written_out():
    quote = tokenizer().convert_tokens_to_ids(QUOTE)
    for reply in (calling((0, ("echo", {"text": QUOTE}))), assistant(call("echo", f"text:{QUOTE}a{QUOTE}"))):
        (example,) = examples_of([{"messages": [GO, reply]}], tokenizer())
        assert example.sequences[0].ids.tolist().count(quote) == 2


def test_plain_text_begins_with_the_token_that_only_the_template_writes():
    tokenizer = tokenizer_of(LARGE)
    template = Template(Config(), tokenizer)
    bare = tokenizer.encode("a b")
    wanted = [tokenizer.bos_token_id, *bare]
    assert tokenizer.bos_token_id not in bare
    assert template.encode(["a b", "<s>a b"], ["a b", "<s>a b"]) == [wanted, wanted]
    assert MultiTurnTokenizer(template, []).prompt("a b", {}) == wanted
    assert Template(Config(), tokenizer_of("qwen3")).encode(["a"], ["a"])[0][0] != tokenizer.bos_token_id
