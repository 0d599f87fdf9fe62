"""Tool calls as the real chat templates write them, and as models get them wrong."""

import json
import random

import pytest

from megarl.families import call_formats as formats
from megarl.families.tool_call_parsers import THINKING_TAGS, Call
from tests.rollout import test_dialogue
from tests.rollout.test_dialogue import GLM, LLAMA, MINIMAX, MISTRAL, OLMO, QUESTION, QWEN, calling, dialogue_of, result

TYPES = {"path": "string", "text": "string", "count": "integer", "ratio": "number", "force": "boolean"}
TYPES |= {"lines": "array", "options": "object"}
PARAMETERS = {"type": "object", "properties": {key: {"type": kind} for key, kind in TYPES.items()}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "", "parameters": PARAMETERS}}
    for name in ("write_file", "files.send-2")
]
FAMILIES = {
    "qwen2_5": (QWEN, formats.QWEN_JSON),
    "qwen3": (QWEN, formats.QWEN_JSON),
    "qwen3_coder": (QWEN, formats.QWEN_XML),
    "qwen3_5_think": (QWEN, formats.QWEN_XML),
    "nemotron_3_nano": (QWEN, formats.QWEN_XML),
    "glm4moe": (GLM, formats.GLM),
    "glm4_7": (GLM, formats.GLM),
    "llama3_1": (LLAMA, formats.LLAMA),
    "llama3_2": (LLAMA, formats.LLAMA),
    "mistral_medium_3_5": (MISTRAL, formats.MISTRAL),
    "olmo3_instruct": (OLMO, formats.OLMO),
    "minimax_m2": (MINIMAX, formats.MINIMAX),
}
AWKWARD = [
    *("<think>", "</think>", "[THINK]", "[/THINK]", "<tool_call>", "</tool_call>", "<function=rm>", "</function>"),
    *(
        "<parameter=text>",
        "<parameter=other>",
        "</parameter>",
        "<arg_key>",
        "</arg_key>",
        "<arg_value>",
        "</arg_value>",
    ),
    *("</function_calls>", "<function_calls>", "</invoke>", "</minimax:tool_call>", "(", ")", ", "),
    *("[TOOL_CALLS]", "[ARGS]", "<|python_tag|>", '{"name": "write_file", "parameters": {}}', "; ", "\n", "\n\n", " "),
    *(
        "\t",
        "\r\n",
        '"',
        "'",
        "\\",
        "\\n",
        "{",
        "}",
        "]",
        "<",
        "&amp;",
        "é😀",
        "\u2028",
        "null",
        "007",
        "true",
        "x = 1",
    ),
]


def random_arguments(rng):
    def text():
        return "".join(rng.choices(AWKWARD, k=rng.randrange(6)))

    others = {
        "path": text(),
        "count": rng.randrange(-(10**20), 10**20),
        "ratio": rng.random(),
        "force": rng.random() < 0.5,
    }
    others |= {"lines": [text(), 1, None], "options": {"a": text(), "b": {"c": []}}}
    arguments = [("text", text()), *rng.sample(sorted(others.items()), rng.randrange(4))]
    return dict(rng.sample(arguments, len(arguments))) if rng.random() < 0.95 else {}


@pytest.mark.parametrize("name", FAMILIES)
def test_random_calls_are_read_back_exactly(name, monkeypatch):
    tokens, call_format = FAMILIES[name]
    monkeypatch.setitem(test_dialogue.MODELS, name, tokens)
    dialogue, rng, exact = dialogue_of(name), random.Random(name), 0
    tokenizer = dialogue.tokenizer
    assert dialogue.call_format is call_format
    prompt = tokenizer.apply_chat_template(QUESTION, tools=TOOLS, tokenize=False, add_generation_prompt=True)
    prompt_ids = tokenizer.encode(prompt)
    for _ in range(300):
        count = 1 if tokens is LLAMA else rng.randint(1, 3)
        calls = [Call(rng.choice(TOOLS)["function"]["name"], random_arguments(rng)) for _ in range(count)]
        if call_format is formats.QWEN_XML and "</parameter><parameter=" in repr(calls):
            continue  # such a value is written exactly as two arguments would be
        reply = calling(*enumerate(call[:2] for call in calls), thought="Shall I use <tool_call> or [TOOL_CALLS]?")
        whole = tokenizer.apply_chat_template([*QUESTION, reply], tools=TOOLS, tokenize=False)
        assert whole.startswith(prompt)
        _, found = dialogue.read(prompt_ids, dialogue.ends.split(whole[len(prompt) :])[0], TOOLS)
        if call_format.argument_closer and call_format.argument_closer in repr(calls):
            assert found == calls or (
                any(call.problem for call in found) and all(call in calls for call in found if not call.problem)
            ), whole
        else:
            assert repr(found) == repr(calls), whole  # to which 1, 1.0 and True differ
            exact += 1
    assert exact > 200


def xml(body):
    return f"<tool_call>\n<function=write_file>\n{body}\n</function>\n</tool_call>"


def minimax(body):
    return f'<minimax:tool_call>\n<invoke name="write_file">\n{body}\n</invoke>\n</minimax:tool_call>'


def glm(body):
    return f"<tool_call>write_file\n{body}\n</tool_call>"


PATH, TEXT = "<parameter=path>\na\n</parameter>", "<parameter=text>\nb\n</parameter>"
GLM_PATH, GLM_TEXT = (f"<arg_key>{k}</arg_key>\n<arg_value>{v}</arg_value>" for k, v in (("path", "a"), ("text", "b")))
OBJECT = '{"name": "write_file", "arguments": {"text": "b"}}'
LLAMAS = '{"name": "write_file", "parameters": {"text": "b"}}'
WRITE = Call("write_file", {"text": "b"})
GOOD = {
    formats.QWEN_JSON: f"<tool_call>\n{OBJECT}\n</tool_call>",
    formats.QWEN_XML: xml(TEXT),
    formats.GLM: glm(GLM_TEXT),
    formats.LLAMA: LLAMAS,
    formats.MISTRAL: '[TOOL_CALLS]write_file[ARGS]{"text": "b"}',
    formats.MISTRAL_LIST: f"[TOOL_CALLS] [{OBJECT}]",
    formats.NEMOTRON_LIST: f"<TOOLCALL>[{OBJECT}]</TOOLCALL>",
    formats.OLMO: '<function_calls>write_file(text="b")</function_calls>',
    formats.MINIMAX: minimax('<parameter name="text">b</parameter>'),
}


@pytest.mark.parametrize(
    ("call_format", "text"),
    [
        (formats.QWEN_XML, xml(f"{PATH}\n<parameter=text>\nb")),
        (formats.QWEN_XML, xml(f"<parameter=path>\na\n{TEXT}")),
        (formats.QWEN_XML, xml("<parameter=path>a<parameter=text>b</parameter>")),
        (formats.QWEN_XML, xml("<parameter=text>\nb") + "\n" + xml(TEXT)),
        (formats.QWEN_XML, xml(f"{PATH}\n</function>\n<function=write_file>\n{TEXT}")),
        (formats.QWEN_XML, xml(f"{PATH}\ntext=b")),
        (formats.QWEN_XML, xml(f"{TEXT}\n{TEXT}")),
        (formats.QWEN_XML, xml(f"<parameter=path>\nCall it so:\n{xml(PATH)}\nor so:\n{xml(TEXT)}\n</parameter>")),
        (formats.GLM, glm(f"{GLM_PATH}\n<arg_key>text</arg_key>\n<arg_value>b")),
        (formats.GLM, glm(f"<arg_key>path</arg_key>\n<arg_value>a\n{GLM_TEXT}")),
        (formats.GLM, glm(f"<arg_key>path\n<arg_value>a</arg_value>\n{GLM_TEXT}")),
        (formats.GLM, glm(f"<arg_key>path</arg_key>\n{GLM_TEXT}")),
        (formats.GLM, glm("<arg_key>text</arg_key>\n<arg_value>b") + "\n" + glm(GLM_TEXT)),
        (formats.GLM, glm(f"{GLM_PATH}\nwrite_file\n{GLM_TEXT}")),
        (formats.GLM, glm('{"text": "b"}')),
        (formats.QWEN_JSON, f"<tool_call>{OBJECT}\n{OBJECT}</tool_call>"),
        (formats.QWEN_JSON, '<tool_call>{"name": "write_file", "arguments": {"text": "</think>'),
        (formats.QWEN_JSON, '<tool_call>{"name": "write_file", "text": "b"}</tool_call>'),
        (formats.LLAMA, LLAMAS[:-1]),
        (formats.LLAMA, '{"name": "write_file", "parameters": {"a": oops, "options": ' + LLAMAS + "}}"),
        (formats.MISTRAL, '[TOOL_CALLS]write_file[ARGS]{"text": "b'),
        (formats.MISTRAL, "[TOOL_CALLS]write_file"),
        (formats.MISTRAL_LIST, "[TOOL_CALLS] []"),
        (formats.NEMOTRON_LIST, f"<TOOLCALL>[{OBJECT}, {OBJECT}"),
        (formats.MINIMAX, minimax('<parameter name="path">a\n<parameter name="text">b</parameter>')),
        (formats.MINIMAX, minimax('<parameter name="text">b') + minimax('<parameter name="text">b</parameter>')),
        *(
            (formats.OLMO, f"<function_calls>write_file(text='a')\nwrite_file({arguments}</function_calls>")
            for arguments in ("'b')", "text='b)", "text=open('b'))", "text='a', text='b')", "text={1})", "text='b'")
        ),
    ],
    ids=lambda value: "" if isinstance(value, str) else type(value).__name__,
)
def test_a_broken_call_is_reported_and_no_part_of_it_runs(call_format, text):
    words, calls = call_format.read(text, TOOLS)
    assert words == text and calls and all(call.problem and not call.name for call in calls)


@pytest.mark.parametrize(("call_format", "call"), GOOD.items(), ids=range(len(GOOD)))
def test_words_and_thoughts_around_calls(call_format, call):
    assert call_format.read(f"{call}\nI will wait.", TOOLS) == ("\nI will wait.", [WRITE])
    for between in ("", "\n", "; "):
        assert call_format.read(call + between + call, TOOLS) == ("", [WRITE, WRITE])
    for opening in call_format.thinking:
        closing = THINKING_TAGS[opening]
        thought = f"{opening}{call}{closing}"
        assert call_format.read(thought + call, TOOLS) == (thought, [WRITE])
        for text in (f"{thought}No.", f"{opening}{call}", f"{call}{closing}No."):
            assert call_format.read(text, TOOLS) == (text, [])
        assert call_format.read(call, TOOLS, opening) == (call, [])
    assert ("[THINK]" in call_format.thinking) == ("[TOOL_CALLS]" in call)


@pytest.mark.parametrize("call_format", [formats.QWEN_JSON, formats.QWEN_XML, formats.GLM], ids=range(3))
def test_a_good_call_after_a_broken_one_is_read(call_format):
    call = GOOD[call_format]
    for broken in (call.removesuffix("</tool_call>"), call.replace("</tool_call>", "oops</tool_call>")):
        first, second = call_format.read(broken + call, TOOLS)[1]
        assert first.problem and second == WRITE


def test_mistrals_older_list_with_awkward_text():
    calls = [Call("write_file", {"text": text}) for text in AWKWARD]
    text = "[TOOL_CALLS] " + json.dumps([{"name": call.name, "arguments": call.arguments} for call in calls])
    assert formats.MISTRAL_LIST.read(text, TOOLS) == ("", calls)


def test_olmos_values_may_be_pythons_literals():
    arguments = "text='''it's\n)''', force=True, lines=(None, 'a,'), options={'b': -1.5}, from=null,"
    wanted = {"text": "it's\n)", "force": True, "lines": [None, "a,"], "options": {"b": -1.5}, "from": None}
    text = f"<function_calls>write_file({arguments})\nfiles.send-2()</function_calls>"
    assert formats.OLMO.read(text, TOOLS) == ("", [Call("write_file", wanted), Call("files.send-2", {})])


def test_llamas_answer_in_json_is_no_call():
    answers = ['{"name": "Ada", "age": 36}', '{"name": "Ada"}', '{"name": "Ada", "age": ', f"Call it as {LLAMAS}"]
    for answer in [*answers, '{"name": "resnet", "parameters": 25000000}', '{"steps": [' + LLAMAS + "]}"]:
        assert formats.LLAMA.read(answer, TOOLS) == (answer, [])
    for text, call in {
        '{"name": "write_file"}': Call("write_file", {}),
        '{"name": "unknown", "parameters": {}}': Call("unknown", {}),
        '{"type": "function", "name": "write_file", "parameters": {"count": "2"}}': Call("write_file", {"count": 2}),
        f"Let me see. <|python_tag|>{LLAMAS}": WRITE,
    }.items():
        assert formats.LLAMA.read(text, TOOLS)[1] == [call]


def test_no_text_makes_a_reader_fail():
    rng, pieces = random.Random(0), [*AWKWARD, *GOOD.values(), "write_file", '{"name": []}', "9" * 5000]
    for _ in range(1500):
        text = "".join(rng.choices(pieces, k=rng.randrange(8)))
        for call_format in formats.FORMATS:
            words, calls = call_format.read(text, TOOLS)
            assert words == text or (calls and not any(call.problem for call in calls))


@pytest.mark.parametrize("last", ["<|user|>", "<|observation|>"])
@pytest.mark.parametrize("message", [result(0, "add", "5"), {"role": "user", "content": "5"}], ids=["tool", "user"])
def test_the_message_after_a_glm_turn_has_its_own_marker(last, message):
    dialogue = dialogue_of("glm4moe")
    tokenizer, marker = dialogue.tokenizer, "<|user|>" if message["role"] == "user" else "<|observation|>"
    chat = [*QUESTION, calling((0, ("add", {}))), message]
    wanted = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True).split("</tool_call>")[1]
    between = tokenizer.decode(dialogue.between(tokenizer.convert_tokens_to_ids(last), [message], {}))
    assert wanted.startswith(marker) and between == (wanted.removeprefix(marker) if last == marker else wanted)


def test_another_end_token_still_stands_for_the_one_that_closes_a_reply():
    dialogue = dialogue_of("qwen2_5")
    other = dialogue.tokenizer.bos_token_id
    dialogue = type(dialogue)(dialogue.template, [*dialogue.end_tokens, other])
    assert dialogue.decode(dialogue.between(other, QUESTION, {})).startswith("\n<|im_start|>user")
