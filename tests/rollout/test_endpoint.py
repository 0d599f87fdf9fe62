"""The agent's endpoint, through OpenAI's and Anthropic's own clients. The chat template is the oracle."""

import base64
import json
import os
import subprocess
import sys
from contextlib import closing
from functools import cache

import anthropic
import httpx
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megarl.config.loading import load_config
from megarl.config.root_config import Config
from megarl.data.chat_template import Template
from megarl.data.multi_turn_tokenizer import MultiTurnTokenizer
from megarl.environments.endpoint.fields import Fields, RequestError
from megarl.environments.endpoint.handler import APIS
from megarl.rollout.agent import MAX_REFUSALS
from megarl.rollout.forced_calls import call_opening
from megarl.trajectories import FinishReason
from tests.rollout import test_dialogue
from tests.support import episodes, tiny
from tests.support.ranks import ROOT
from tests.support.scripted_agent import Relay, playing

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
FUNCTIONS = [{"name": name, "description": "Counts.", "parameters": SCHEMA} for name in ("add", "look")]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
GO = {"role": "user", "content": "Go"}
PATHS = ("/chat/completions", "/responses", "/messages")
dialogue_of = cache(test_dialogue.dialogue_of)


@pytest.fixture(scope="module")
def relay(tmp_path_factory):
    with closing(Relay(tmp_path_factory.mktemp("relay"))) as relay:
        yield relay


@pytest.fixture
def plain():
    """One token for each character, and a template that a test can spell out."""
    return MultiTurnTokenizer(Template(Config(), tiny.tokenizer(episodes.TEMPLATE)), [2, 3])


@cache
def http():
    return httpx.Client(trust_env=False)


def post(played, path, headers=None, **body):
    body = {"input" if path == "/responses" else "messages": [GO]} | body
    headers = {"x-api-key": played.api_key} if headers is None else headers
    return http().post(played.base_url + path, content=json.dumps(body), headers=headers)


def openai_client(played):
    """It checks each reply against the API's own types."""
    return openai.OpenAI(base_url=played.base_url, api_key=played.api_key, _strict_response_validation=True)


def anthropic_client(played):
    address = {"base_url": played.environ["ANTHROPIC_BASE_URL"], "api_key": played.environ["ANTHROPIC_API_KEY"]}
    return anthropic.Anthropic(**address, _strict_response_validation=True)


# Each of these sends a system message and a question, answers the calls, and then says thanks. It returns the replies.
def with_chat(played, streams):
    chat = [{"role": "developer", "content": "Be brief."}, GO]
    api = openai_client(played).chat.completions
    for turn in range(3):
        if streams:
            state = openai.lib.streaming.chat.ChatCompletionStreamState()
            for chunk in api.create(model="m", messages=chat, tools=TOOLS, stream=True):
                state.handle_chunk(chunk)
            reply = state.get_final_completion().choices[0].message
        else:
            reply = api.create(model="m", messages=chat, tools=TOOLS).choices[0].message
        calls = reply.tool_calls or []
        yield reply.content or "", [(call.function.name, json.loads(call.function.arguments)) for call in calls]
        chat += [reply, *({"role": "tool", "tool_call_id": call.id, "content": "7"} for call in calls)]
        chat += [{"role": "user", "content": [{"type": "text", "text": "Thanks"}]}] * turn


def with_responses(played, streams, by="items"):
    request = {"model": "m", "instructions": "Be brief.", "input": [GO]}
    request["tools"] = [{"type": "function"} | function for function in FUNCTIONS]
    api = openai_client(played).responses
    for turn in range(3):
        if streams:
            with api.stream(**request) as stream:
                text = "".join(event.delta for event in stream if event.type == "response.output_text.delta")
                reply = stream.get_final_response()
            assert text == reply.output_text
        else:
            reply = api.create(**request)
        calls = [item for item in reply.output if item.type == "function_call"]
        yield reply.output_text, [(call.name, json.loads(call.arguments)) for call in calls]
        new = [{"type": "function_call_output", "call_id": call.call_id, "output": "7"} for call in calls]
        new += [{"role": "user", "content": [{"type": "input_text", "text": "Thanks"}]}] * turn
        if by == "id":
            request |= {"previous_response_id": reply.id, "input": new}
        else:
            references = [{"type": "item_reference", "id": item.id} for item in reply.output]
            request["input"] += [*(references if by == "references" else reply.output), *new]


def with_messages(played, streams, by="blocks"):
    tools = [{"name": f["name"], "description": f["description"], "input_schema": SCHEMA} for f in FUNCTIONS]
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    request = {"model": "m", "max_tokens": 999, "system": system, "messages": [GO], "tools": tools}
    api = anthropic_client(played).messages
    if by == "thread":
        request["extra_body"] = {"thread": {"type": "create"}}
    for turn in range(3):
        if streams:
            with api.stream(**request) as stream:
                reply = stream.get_final_message()
        else:
            reply = api.create(**request)
        calls = [block for block in reply.content if block.type == "tool_use"]
        assert reply.stop_reason == ("tool_use" if calls else "end_turn")
        yield "".join(b.text for b in reply.content if b.type == "text"), [(call.name, call.input) for call in calls]
        new = [{"type": "tool_result", "tool_use_id": call.id, "content": "7"} for call in calls]
        new += [{"type": "text", "text": "Thanks"}] * turn
        request["messages"] += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": new}]
        if by == "thread":
            thread = {"thread": {"type": "continue", "previous_message_id": reply.id}}
            request = {"model": "m", "max_tokens": 999, "messages": request["messages"][-1:], "extra_body": thread}


@pytest.mark.parametrize(
    ("client", "options"),
    [
        *((client, (streams,)) for client in (with_chat, with_responses, with_messages) for streams in (False, True)),
        (with_messages, (False, "thread")),
        (with_responses, (False, "id")),
        (with_responses, (False, "references")),
    ],
)
def test_each_api_continues_one_sequence_that_is_the_templates_own(relay, capsys, client, options):
    dialogue = dialogue_of("qwen2_5")
    written = ['<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>']
    written.append('<tool_call>\n{"name": "look", "arguments": {}}\n</tool_call>')
    turns = [f"{text}<|im_end|>" for text in ("\n".join(["So é.", *written]), "It is 7.", "Bye")]
    with playing(relay.config(dialogue), *turns) as played:
        replies = list(client(played, *options))
    calls = [("add", {"a": 1}), ("look", {})]
    assert replies == [("So é.", calls), ("It is 7.", []), ("Bye", [])]
    chat = [{"role": "system", "content": "Be brief."}, GO]
    chat += [test_dialogue.calling(*enumerate(calls)) | {"content": "So é."}, *[{"role": "tool", "content": "7"}] * 2]
    chat += [{"role": "assistant", "content": "It is 7."}, {"role": "user", "content": "Thanks"}]
    chat += [{"role": "assistant", "content": "Bye"}]
    assert played.texts() == [dialogue.tokenizer.apply_chat_template(chat, tools=TOOLS, tokenize=False).rstrip()]
    assert played.sampled() == ["".join(turns)]
    assert played.trajectory.reward == 1 and not capsys.readouterr().err


@pytest.mark.parametrize("name", test_dialogue.MODELS)
def test_a_forced_opening_begins_the_call_that_the_template_writes(name):
    dialogue = dialogue_of(name)
    prompt = dialogue.prompt([GO], {}, tools=TOOLS)
    for arguments in ({}, {"a": 1}):
        chat = [GO, test_dialogue.calling((0, ("add", arguments)))]
        whole = dialogue.tokenizer.apply_chat_template(chat, tools=TOOLS, tokenize=False)
        named, either = (call_opening(dialogue, names, {}, {}) for names in (["add"], ["add", "look"]))
        if not whole.startswith(dialogue.decode(prompt)):  # the prompt opens thinking, which a finished turn lacks
            assert dialogue.decode(prompt).endswith("<think>\n") and dialogue.decode(named).startswith("</think>")
            assert dialogue.decode(named).removeprefix("</think>") in whole.rpartition("Go")[2]
        else:
            assert whole.startswith(dialogue.decode(prompt + named))
        assert named[: len(either)] == either != []
        assert "add" in dialogue.decode(named) and "add" not in dialogue.decode(either)


def test_a_forced_call_ends_thinking_that_the_prompt_has_opened():
    source = episodes.TEMPLATE.replace("%}a:{%", "%}a:<think>{%")
    dialogue = MultiTurnTokenizer(Template(Config(), tiny.tokenizer(source)), [2, 3])
    assert dialogue.decode(call_opening(dialogue, ["add", "look"], {}, {})) == '</think><tool_call>{"name": "'


def test_tool_choice_is_honoured_and_forced_tokens_have_no_loss(relay, plain):
    ends = '"a": 1}}</tool_call>'
    two = episodes.call("add") + episodes.call("look")
    named = {"type": "function", "function": {"name": "look"}}
    cases = [
        ({"tool_choice": named}, ends + two, [("look", {"a": 1})]),
        ({"tool_choice": "required"}, 'add", "arguments": {' + ends, [("add", {"a": 1})]),
        ({"tool_choice": "none"}, two, []),
        ({"parallel_tool_calls": False}, two, [("add", {})]),
        ({"tool_choice": "required"}, "?", [("malformed", {"INVALID_JSON": '<tool_call>{"name": "?'})]),
        ({"tool_choice": named, "stop": [" ", "!"]}, "!", [("look", {"INVALID_JSON": episodes.call("look")[:-14]})]),
    ]
    chat = [GO]
    with playing(relay.config(plain), *(f"{turn}<end>" for _, turn, _ in cases)) as played:
        for options, turn, wanted in cases:
            reply = post(played, PATHS[0], messages=chat, tools=TOOLS, **options).json()
            message = reply["choices"][0]["message"]
            calls = [call["function"] for call in message.get("tool_calls", ())]
            assert [(call["name"], json.loads(call["arguments"])) for call in calls] == wanted
            assert calls or message["content"] == two
            assert reply["usage"]["completion_tokens"] == len(turn) + 1
            chat += [message, GO]
    assert played.sampled() == ["".join(f"{turn}<end>" for _, turn, _ in cases)]
    assert played.texts()[0].startswith(f"<s>add;look;u:Go<end>\na:{episodes.call('look', a=1)}{two}<end>\nu:Go")
    (sequence,) = played.trajectory.sequences
    assert all(sequence.ids[: len(turn.prompt_ids)] == turn.prompt_ids for turn in played.requests)
    assert set(sequence.response.versions) == {3} and played.trajectory.tool_calls["malformed"] == (2, 2)


def test_the_other_apis_force_calls_too(relay, plain):
    with playing(relay.config(plain), *["}}</tool_call><end>"] * 3) as played:
        tools = [{"type": "function"} | function for function in FUNCTIONS]
        reply = post(played, "/responses", tools=tools, tool_choice={"type": "function", "name": "look"}).json()
        assert [item["name"] for item in reply["output"]] == ["look"]
        tools = [{"name": "add", "input_schema": SCHEMA}]
        for choice in ({"type": "any"}, {"type": "tool", "name": "add"}):
            reply = post(played, "/messages", tools=tools, tool_choice=choice).json()
            assert [block["name"] for block in reply["content"]] == ["add"]
    assert played.sampled() == ["}}</tool_call><end>"] * 3


def test_limits_stop_texts_logprobs_and_a_begun_reply(relay, plain):
    with playing(relay.config(plain), *["abc<end>"] * 4, "ab", "c<end>", "d<end>") as played:
        client = openai_client(played)
        (choice,) = client.chat.completions.create(model="m", messages=[GO], logprobs=True, max_tokens=2).choices
        assert [(one.token, one.logprob) for one in choice.logprobs.content] == [("a", 0), ("b", -0.25)]
        assert choice.finish_reason == "length"
        reply = client.responses.create(input="Go", max_output_tokens=2, include=["message.output_text.logprobs"])
        assert (reply.status, reply.output[0].content[0].logprobs[1].logprob) == ("incomplete", -0.25)
        unstored = client.responses.create(input="Go", store=False)
        assert post(played, "/responses", previous_response_id=unstored.id).status_code == 404
        create = anthropic_client(played).messages.create
        assert create(model="m", messages=[GO], max_tokens=2).stop_reason == "max_tokens"
        reply = create(model="m", messages=[GO], max_tokens=9, stop_sequences=["z", "b"])
        assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == ("a", "stop_sequence", "b")
        begun = {"role": "assistant", "content": "So: "}
        assert create(model="m", messages=[GO, begun], max_tokens=9).content[0].text == "c"
        create(model="m", messages=[GO, begun | {"content": "So: c"}, GO], max_tokens=9)
    assert played.texts()[-1] == "<s>u:Go<end>\na:So: c<end>\nu:Go<end>\na:d<end>"
    assert played.sampled()[-1] == "c<end>d<end>"


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


PIXEL = base64.b64encode(b"P1 1 1 0").decode()
ADDRESS = "http://127.0.0.1/a.png"
REFUSED = [
    ("/chat/completions", {"n": 2}, "n must be 1"),
    ("/chat/completions", {"response_format": {"type": "json_object"}}, "response_format.type"),
    ("/chat/completions", {"logprobs": True, "top_logprobs": 2}, "top_logprobs"),
    ("/chat/completions", {"tool_choice": "required"}, "no tools"),
    ("/chat/completions", {"tools": TOOLS, "tool_choice": {"function": {"name": "x"}}}, "names 'x'"),
    ("/chat/completions", {"tools": [{"type": "custom"}]}, "tools[0].type"),
    ("/chat/completions", {"stream_options": {"novel": 1}}, "stream_options.novel"),
    ("/chat/completions", {"max_tokens": True}, "whole number"),
    ("/chat/completions", {"stop": [1]}, "stop"),
    ("/chat/completions", {"messages": [GO | {"content": "\ud800"}]}, "surrogate"),
    ("/chat/completions", {"chat_template_kwargs": {"a": json.loads("[" * 200 + "]" * 200)}}, "nested"),
    ("/chat/completions", {"messages": user({"type": "image_url", "image_url": {"url": ADDRESS}})}, "fetched"),
    ("/chat/completions", {"messages": user({"type": "input_audio"})}, "text and images"),
    ("/responses", {"text": {"format": {"type": "json_schema"}}}, "text.format.type"),
    ("/responses", {"tools": [{"type": "web_search"}]}, "tools[0].type"),
    ("/responses", {"conversation": "c"}, "conversation"),
    ("/responses", {"background": True}, "background"),
    ("/responses", {"truncation": "auto"}, "truncation"),
    ("/responses", {"include": ["other"]}, "include"),
    ("/responses", {"input": user({"type": "input_image", "image_url": __file__})}, "fetched"),
    ("/responses", {"input": user({"type": "input_image", "image_url": f"data:;base64,{PIXEL}"})}, "cannot be shown"),
    ("/messages", {"output_config": {"format": {"type": "json_schema"}}}, "output_config.format"),
    ("/messages", {"messages": user({"type": "image", "source": {"type": "url", "url": ADDRESS}})}, "fetched"),
    ("/messages", {"messages": []}, "no messages"),
    ("/messages", {"context_management": {"edits": [{"type": "compact"}]}}, "context_management"),
    *((path, {"novel": 0}, "novel is not supported") for path in PATHS),
]


def test_what_is_not_honoured_is_refused_in_the_apis_own_shape(relay, plain):
    with playing(relay.config(plain), *["a<end>"] * len(REFUSED)) as played:
        for path, body, cause in REFUSED:
            reply = post(played, path, **body)
            error = reply.json()["error"]
            assert (reply.status_code, error["type"]) == (400, "invalid_request_error") and cause in error["message"]
            assert reply.json().get("type") == "error" if path == "/messages" else "param" in error
            assert post(played, path, novel=None, metadata={"a": "b"}).status_code == 200
        assert post(played, "/embeddings").status_code == 404
        assert post(played, "/messages", messages=[GO | {"content": "a" * (17 << 20)}]).status_code == 413
    assert played.trajectory.turns == len(REFUSED) and played.trajectory.reward == 1


NAMES = ["role", "content", "type", "text", "tool_calls", "function", "name", "arguments", "id", "call_id", "output"]
NAMES += ["image_url", "url", "source", "data", "input", "tool_use_id", "format", "edits"]
WORDS = ["user", "assistant", "system", "function", "function_call", "tool_use", "tool_result", "image", "text", "{}"]
VALUES = st.recursive(
    st.sampled_from([None, True, 1, 1.5, *WORDS]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(NAMES), inner, max_size=4),
    max_leaves=8,
)


@given(VALUES, st.sampled_from(WORDS))
def test_any_json_is_read_or_refused(value, word):
    others = ("tools", "tool_choice", "system", "stop", "text", "include", "context_management", "previous_response_id")
    for path, api in APIS.items():
        key = "input" if path == "/responses" else "messages"
        inner = {"role": word, "type": word, "content": value} | (value if isinstance(value, dict) else {})
        bodies = [value, {key: value}, {key: [inner]}, {key: user(inner)}, *({key: [GO], n: value} for n in others)]
        for body in bodies:
            try:
                assert api(Fields(body), {}).request.messages
            except RequestError as error:
                assert error.refusal.status in (400, 404)


def test_an_error_after_a_stream_has_begun_reaches_each_client(relay, plain):
    """The trainer is held until the client has the head of the reply, as it is during a training phase."""
    request = {"model": "m", "stream": True, "timeout": 6, "extra_body": {"chat_template_kwargs": {"self": 1}}}
    with playing(relay.config(plain)) as played:
        for create, body in (
            (openai_client(played).chat.completions.create, {"messages": [GO]}),
            (openai_client(played).responses.create, {"input": "Go"}),
            (anthropic_client(played).messages.create, {"messages": [GO], "max_tokens": 9}),
        ):
            played.may_answer.clear()
            stream = create(**request, **body)
            played.may_answer.set()
            with pytest.raises((openai.APIError, anthropic.APIError), match="sets self"):
                list(stream)


def test_settings_that_stay_the_runs_are_said_once(relay, plain, capsys):
    config = relay.config(plain)
    for _ in range(2):
        with playing(config, *["a<end>"] * 3) as played:
            post(played, PATHS[0], temperature=0, messages=[GO | {"mood": "calm"}])
            post(played, PATHS[1], top_p=0.5, reasoning={"effort": "none"})
            post(played, PATHS[2], top_k=1, thinking={"type": "adaptive"})
        assert played.trajectory.turns == 3
    sampling, field, thinking = capsys.readouterr().err.splitlines()
    assert "temperature. Sampling settings stay the run's" in sampling and "'mood'" in field and "reasoning" in thinking


def test_the_key_is_always_wanted_and_a_stranger_cannot_end_the_episode(relay, plain):
    with playing(relay.config(plain), "a<end>", "a<end>") as played:
        for headers in [{}, {"x-api-key": ""}, {"Authorization": "Bearer"}, {"x-api-key": "a"}] * MAX_REFUSALS:
            assert post(played, "/responses", headers).status_code == 401
        assert http().get(f"{played.base_url}/models").status_code == 401
        assert post(played, "/messages", {}).json()["error"]["type"] == "authentication_error"
        assert post(played, "/messages", {"Authorization": f"Bearer {played.api_key}"}).status_code == 200
        assert post(played, "/v1/messages").status_code == 200  # Anthropic's client, given OpenAI's base URL
        assert [model.id for model in anthropic_client(played).models.list()] == ["policy"]
        assert [model.id for model in openai_client(played).models.list()] == ["policy"]
    assert played.trajectory.reward == 1 and played.base_url.startswith("http://127.0.0.1:")


def test_clients_with_their_defaults_find_the_episode(relay, plain, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "0")
    for name in ("OPENAI_API_KEY", "ANTHROPIC_AUTH_TOKEN", "OPENAI_WEBSOCKET_BASE_URL"):
        monkeypatch.setenv(name, "the user's own")
    with closing(Relay(tmp_path)) as other, playing(other.config(plain)) as played:
        assert "the user's own" not in played.environ.values()
        assert played.environ["OPENAI_AGENTS_DISABLE_TRACING"] == "0"
        assert [played.environ[f"OPENAI_{name}"] for name in ("BASE_URL", "API_KEY")] == [
            played.base_url,
            played.api_key,
        ]
    assert os.environ["OPENAI_API_KEY"] == "the user's own"
    monkeypatch.delenv("OPENAI_AGENTS_DISABLE_TRACING")
    with closing(Relay(tmp_path)) as other, playing(other.config(plain)) as later:
        assert later.environ["OPENAI_AGENTS_DISABLE_TRACING"] == "1" and later.api_key != played.api_key
        assert later.environ_at_import["OPENAI_AGENTS_DISABLE_TRACING"] == "1"
    assert "the user's own" not in played.environ_at_import.values()
    made_at_import = openai.OpenAI(base_url=played.environ_at_import["OPENAI_BASE_URL"], api_key="a", max_retries=0)
    with pytest.raises(openai.APIConnectionError) as caught:
        made_at_import.models.list()
    assert "unsupported protocol 'make-the-client-inside-run" in str(caught.value.__cause__)


def test_the_endpoint_listens_where_it_is_asked_to(plain, tmp_path):
    with closing(Relay(tmp_path, endpoint_host="127.0.0.2")) as other, playing(other.config(plain), "a<end>") as played:
        assert played.base_url.startswith("http://127.0.0.2:") and "127.0.0.2" in played.environ["no_proxy"]
        assert [post(played, "/responses", headers).status_code for headers in ({}, None)] == [401, 200]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_5_nothink"])
def test_no_schema_of_an_agents_tool_stops_the_job(relay, name):
    odd = [{"a": True}, {"a": {"type": 3}}, {"a": {"anyOf": [True, 3]}}, {"a": {"anyOf": 3}}, {"a": None}, ["a"], 3]
    turn = episodes.call("add", a="1")
    if name == "qwen3_5_nothink":
        turn = "<tool_call>\n<function=add>\n<parameter=a>\n<parameter=b>\n</parameter>\n</function>\n</tool_call>"
    with playing(relay.config(dialogue_of(name)), *[f"{turn}<|im_end|>"] * len(odd)) as played:
        for properties in odd:
            tool = {"type": "function", "name": "add", "parameters": {"type": "object", "properties": properties}}
            assert post(played, "/responses", tools=[tool]).status_code in (200, 400)
    assert played.trajectory.turns and played.trajectory.reward == 1


def test_the_endpoint_needs_only_the_standard_library():
    subprocess.run([sys.executable, "-S", "-c", "import megarl.environments.endpoint.server"], cwd=ROOT, check=True)


def test_a_host_that_is_no_address_is_refused():
    _, problems = load_config({"model": "m", "agent": "a.py", "steps": 1, "endpoint_host": "everywhere"})
    assert any("--endpoint-host" in problem for problem in problems)


def ask(played, *texts):
    """The texts are the user's and the assistant's in turn."""
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    (choice,) = post(played, PATHS[0], messages=messages).json()["choices"]
    return choice["message"]["content"], choice["finish_reason"]


def test_each_sequence_has_its_budget_under_the_episodes_limit(relay, plain):
    long = "x" * 30
    with playing(relay.config(plain, 100, 20), "ab<end>", *[long] * 5) as played:
        assert ask(played, "Go") == ("ab", "stop")
        assert ask(played, "Go", "ab", long) == ("", "length")
        assert ask(played, "Go", "ab", long, "", "On") == ("", "length")  # it has not compacted
        assert ask(played, "Go", "ab", "On") == ("x" * (20 - 3 - len("\nu:On|\na:")), "length")
        assert [ask(played, f"Summary {n}")[0] for n in range(4)] == ["x" * 20] * 3 + [""]
    assert [len(sequence.response) for sequence in played.trajectory.sequences] == [20] * 4
    with playing(relay.config(plain, 100, 20, max_episode_tokens=25), long, "ab<end>", long) as played:
        assert [ask(played, text)[0] for text in "AB"] == ["x" * 20, "ab"]
        assert played.episode.finish_reason is FinishReason.STOPPED
        assert ask(played, "C") == ("xx", "length")
        played.ending = "raise"  # as the OpenAI Agents SDK does on a reply that was cut short
    assert "--max-episode-tokens" in played.trajectory.cut_off and not played.trajectory.error
