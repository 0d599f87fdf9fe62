"""The targets of conversations under the real chat templates, against Transformers' renderings and TRL's marks."""

import random
import re

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from megarl.config.data import DataSettings
from megarl.data.chat_template import Template
from megarl.data.turns import TurnFinder
from megarl.errors import UsageError
from tests.data.example_support import (
    ENDS,
    TEMPLATES,
    assistant,
    examples_of,
    shown,
    source,
    tokenizer_of,
    turns_of,
    user,
)

FILES = {path.name.removesuffix(".jinja") for path in TEMPLATES.iterdir() if path.name.endswith(".jinja")}
NAMES = sorted(name for name in FILES if not name.endswith("_training"))
CALL = {"id": "call00001", "type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
RESULT = {"role": "tool", "name": "weather", "tool_call_id": "call00001", "content": "RESULT"}
CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "DESCRIPTION", "parameters": CITY}}]
ON = {"enable_thinking": True, "thinking": True}
# Some templates end a turn with a token of their own, and some by opening the next message.
CLOSERS = (*ENDS, "</s>", "<|end|>", "<|user|>", "<|observation|>")


def conversation(parts, thinking_key="reasoning_content"):
    def reply(number, text, **more):
        return assistant(text, **more, **({thinking_key: f"THOUGHT{number}"} if "thinking" in parts else {}))

    chat = [{"role": "system", "content": "SYSTEM"}] if "system" in parts else []
    chat += [user("ASKED1"), reply(1, "SAID1"), user("ASKED2")]
    chat += [reply(2, "", tool_calls=[CALL]), RESULT] if "call" in parts else []
    return [*chat, reply(3, "SAID3"), user("ASKED3"), reply(4, "SAID4")]


class Served:
    """A template as Transformers renders it, given messages in whichever form it reads."""

    def __init__(self, name):
        self.tokenizer = tokenizer_of(name)
        self.as_parts = False
        self.text_arguments = False
        self.variables = {}
        self.as_parts = "ASKED1" not in self.text([user("ASKED1")])
        self.text_arguments = "Oslo" not in self.text(conversation({"call"})[:5])
        thinks = (key for key in ("reasoning_content", "thinking") if self.shows_thinking(key))
        self.key = next(thinks, None)

    def shows_thinking(self, key):
        return "THOUGHT1" in self.text(conversation({"thinking"}, key)[:2], **ON)

    def given(self, chat):
        if self.text_arguments:
            call = CALL | {"function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
            chat = [m | {"tool_calls": [call]} if "tool_calls" in m else m for m in chat]
        return [m | {"content": [{"type": "text", "text": m["content"]}]} for m in chat] if self.as_parts else chat

    def text(self, chat, **options):
        try:
            return self.tokenizer.apply_chat_template(self.given(chat), tokenize=False, **self.variables | options)
        except Exception:
            return ""


def marked_by_trl(name, served, chat):
    """What TRL's training template marks as generated in the last message."""
    variables = {"bos_token": "<s>", "eos_token": "</s>"} | served.variables
    (text,), (spans,) = render_jinja_template(
        [served.given(chat)], chat_template=source(f"{name}_training"), return_assistant_tokens_mask=True, **variables
    )
    return "".join(text[start:stop] for start, stop in spans if start > text.index("ASKED3"))


def renderable_parts(name, served):
    """The parts that the template can show. Checks that one which it cannot show is refused."""
    parts = {"system"} if served.text(conversation({"system"})) else set()
    with_call = served.text(conversation({"call"})[:5])
    if "Oslo" not in with_call:
        with pytest.raises(UsageError, match="chat template"):
            examples_of([{"messages": conversation({"call"})}], served.tokenizer)
    elif "RESULT" in with_call and name != "diffusion_gemma":  # whose two renderings of a result contradict each other
        parts.add("call")
    # A template that shows no thinking may still open it in each generation prompt.
    last_context = served.text(conversation(parts)[:-3], add_generation_prompt=True, **ON)
    if served.key or last_context.rstrip().endswith("<think>"):
        return parts | {"thinking"}
    with pytest.raises(UsageError, match="has thinking in message"):
        examples_of([{"messages": conversation(parts | {"thinking"})}], served.tokenizer)
    return parts


def bare(turn):
    """A turn without white space and end tokens, in which TRL's marks differ from template to template."""
    return re.sub("|".join([r"\s", *map(re.escape, CLOSERS)]), "", turn)


@pytest.mark.parametrize("name", NAMES)
def test_each_turn_is_trained_once_in_the_context_that_serving_shows(name):
    served = Served(name)
    tokenizer = served.tokenizer
    parts = renderable_parts(name, served)
    tools = TOOLS if "DESCRIPTION" in served.text([user("a")], tools=TOOLS) else None
    variables = ON if "thinking" in parts else {}
    served.variables = variables | {"tools": tools}
    (example,) = examples_of(
        [{"messages": conversation(parts), "tools": tools}], tokenizer, chat_template_kwargs=variables
    )

    chat = conversation(parts, served.key or "unread")
    places = [at for at, message in enumerate(chat) if message["role"] == "assistant"]
    contexts = [served.text(chat[:at], add_generation_prompt=True) for at in places]
    found = {tuple(context): target for context, target in turns_of(example)}
    assert len(turns_of(example)) == len(places)
    wholes = []
    for at, context in zip(places, contexts, strict=True):
        ids = tokenizer.encode(context, add_special_tokens=False)
        target = found[tuple(ids)]
        wholes.append(ids + target)
        text = tokenizer.decode(target)
        own = [chat[at]["content"] or "Oslo", *([chat[at][served.key or "unread"]] if "thinking" in parts else [])]
        assert all(word in text for word in own) and not any(word in text for word in ("ASKED", "RESULT", "SYSTEM"))
        assert text.count("SAID") + text.count("Oslo") + text.count("THOUGHT") == len(own)
        assert tokenizer.decode(target[-1:]) in CLOSERS
        if (finished := served.text(chat[: at + 1])).startswith(context):
            assert finished.startswith(context + text) or finished == context + tokenizer.decode(target[:-1])
        if context.rstrip().endswith("<think>"):
            assert text.count("</think>") == 1 and "<think>" not in text
    assert len(example.sequences) == sum(not any(o[: len(w)] == w for o in wholes if o is not w) for w in wholes)
    if (
        f"{name}_training" in FILES
    ):  # TRL also marks some of the generation prompt, and shows no thinking it cannot read
        ours = bare(context + text if served.key else text.rpartition("</think>")[2])
        theirs = bare(marked_by_trl(name, served, chat))
        assert "SAID4" in theirs and ours.endswith(theirs if served.key else theirs.rpartition("</think>")[2])
        assert not served.key or theirs.endswith(bare(text))


def test_a_template_that_keeps_history_gives_one_sequence():
    tokenizer = tokenizer_of("qwen2_5")
    chat = [{"role": "system", "content": "S"}, user("a"), assistant("b", weight=0), user("c")]
    chat += [assistant("", tool_calls=[CALL]), RESULT, assistant("d", weight=None), user("never answered")]
    assert shown(examples_of([{"messages": chat}], tokenizer)[0], tokenizer) == [
        "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\nb<|im_end|>\n"
        "<|im_start|>user\nc<|im_end|>\n<|im_start|>assistant\n"
        '{<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call><|im_end|>}\n'
        "<|im_start|>user\n<tool_response>\nRESULT\n</tool_response><|im_end|>\n<|im_start|>assistant\n{d<|im_end|>}"
    ]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_nothink", "glm4_7", "deepseek_r1_distill", "gptoss"])
def test_thinking_is_the_same_under_any_key_or_between_tags(name):
    tokenizer = tokenizer_of(name)
    replies = [assistant("b", **{key: "hm"}) for key in ("reasoning_content", "thinking", "reasoning")]
    replies.append(assistant("<think>\nhm\n</think>\n\nb"))
    replies.append(assistant([{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "b"}]))
    examples = examples_of([{"messages": [user("a"), reply]} for reply in replies], tokenizer)
    ((text,),) = {tuple(shown(example, tokenizer)) for example in examples}
    assert "hm" in text.partition("{")[2]


def test_thinking_is_refused_where_the_user_turned_it_off():
    row = {"messages": [user("a"), assistant("b", thinking="hm")], "chat_template_kwargs": {"enable_thinking": False}}
    with pytest.raises(UsageError, match="row 1 has thinking in message 2.*Turn thinking on"):
        examples_of([row], tokenizer_of("qwen3"))


@pytest.mark.parametrize(
    ("name", "reply", "part"),
    [
        ("llama3_1", assistant("Let me look.", tool_calls=[CALL]), "the text of message 2"),
        ("gptoss", assistant("", tool_calls=[CALL, CALL]), "a tool call of message 2"),
    ],
)
def test_a_part_that_the_template_drops_is_refused(name, reply, part):
    with pytest.raises(UsageError, match=f"drops {part}"):
        examples_of([{"messages": [user("a"), reply]}], tokenizer_of(name))


def test_a_template_that_moves_the_system_message_and_has_no_end_token(tmp_path):
    (tmp_path / "t.jinja").write_text(
        "{% for m in messages[1:] %}{% if loop.last and m.role == 'user' %}{{ messages[0].content }} {% endif %}"
        "{{ m.role }}: {{ m.content }}\n{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
    )
    tokenizer = tokenizer_of(None)
    chat = [{"role": "system", "content": "S"}, user("a"), assistant("blue")]
    (example,) = examples_of([{"messages": chat}], tokenizer, chat_template=str(tmp_path / "t.jinja"))
    assert shown(example, tokenizer) == ["S user: a\nassistant: {blue\n</s>}"]
    assert turns_of(example)[0][0] == tokenizer.encode("S user: a\nassistant: ")  # though " blue" is one token


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_5_think", "glm4moe", "llama3_1", "mistral_medium_3_5"])
def test_random_conversations_have_the_contexts_that_rl_gives_its_prompts(name):
    tokenizer = tokenizer_of(name)
    template = Template(DataSettings(), tokenizer)
    pieces = ["a", " blue", "\n", "\n\n", " ", "é", "<|im_end|>", "<|user|>", "<|eot_id|>", "</s>", "[INST]"]
    draw = random.Random(name)

    def text():
        return "".join(draw.sample([*draw.choices(pieces, k=3), "x"], 4))

    chats = []
    for _ in range(12):
        pairs = [(user(text()), assistant(text(), loss=draw.random() < 0.7)) for _ in range(draw.randint(0, 3))]
        chats.append([*(message for pair in pairs for message in pair), user(text()), assistant(text(), loss=True)])
    controls = set(tokenizer.get_added_vocab().values()) - set(tokenizer.convert_tokens_to_ids(["<think>", "</think>"]))
    for chat, example in zip(chats, examples_of([{"messages": chat} for chat in chats], tokenizer), strict=True):
        places = [at for at, message in enumerate(chat) if message.get("loss")]
        prompts = [chat[:at] for at in places]
        turns = turns_of(example)
        assert [context for context, _ in turns] == template.encode(prompts, list(map(template.render, prompts)))
        for at, (_, target) in zip(places, turns, strict=True):
            assert chat[at]["content"].strip() in tokenizer.decode(target[:-1])
            assert target[-1] in controls and controls.isdisjoint(target[:-1])


def test_a_long_conversation_is_tokenized_about_once(monkeypatch):
    tokenizer = tokenizer_of("qwen2_5")
    chat = [message(f"{number} " * 40) for number in range(20) for message in (user, assistant)]
    lengths = []
    encode = Template.encode
    monkeypatch.setattr(Template, "encode", lambda *call: lengths.extend(map(len, call[2])) or encode(*call))
    (example,) = examples_of([{"messages": chat}], tokenizer, max_tokens=9000)
    assert sum(lengths) < 1.2 * len(tokenizer.decode(example.sequences[0].ids))


def test_a_declared_end_token_that_the_tokenizer_lacks_is_passed_over():
    tokenizer = tokenizer_of("qwen2_5")
    template = Template(DataSettings(), tokenizer)
    assert sorted(TurnFinder(template, [len(tokenizer) + 5]).end_texts) == ["</s>", "<|im_end|>"]


@pytest.mark.parametrize(
    ("reply", "thinking"),
    [(assistant("b"), ""), (assistant("<think>\nHm.\n</think>\n\nb"), "Hm."), (assistant("b", thinking="Hm."), "Hm.")],
)
def test_thinking_that_a_finished_turn_opens_too_is_closed_once(reply, thinking):
    """As in Nemotron Nano 2's template, whose last reply continues the generation prompt."""
    tokenizer = tokenizer_of(None)
    tokenizer.chat_template = (
        "{% for m in messages %}{% if m.role == 'assistant' %}{{ 'A:<think>\\n' if loop.last else 'A:' }}"
        "{{ m.content }}</s>{% else %}U:{{ m.content }}{% endif %}{% endfor %}"
        "{{ 'A:<think>\\n' * add_generation_prompt }}"
    )
    (example,) = examples_of([{"messages": [user("a"), reply]}], tokenizer)
    assert shown(example, tokenizer) == [f"U:aA:<think>\n{{{thinking}\n</think>\n\nb</s>}}"]
