"""Episodes with the real chat templates. The model's turns are scripted, so that the template can be the oracle."""

import json
from concurrent.futures import Future
from importlib.resources import files

import pytest
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from megarl.config.root_config import Config
from megarl.data.chat_template import Template
from megarl.data.multi_turn_tokenizer import MultiTurnTokenizer
from megarl.environments import process_pool
from megarl.errors import UsageError
from megarl.families import call_formats as calls
from megarl.families.tool_call_parsers import Call
from megarl.rollout.episode_state import Episode, EpisodeConfig, SampledTurn
from megarl.rollout.tool_and_env_loop import converse
from megarl.trajectories import FinishReason, Prompt, RolloutRequest, SampleKey, Tokens

QWEN = ["<|im_end|>", "<|im_start|>"], ["<think>", "</think>", "<tool_call>", "</tool_call>"]
LLAMA = ["<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>", "<|python_tag|>"], []
GLM = ["<|user|>", "<|observation|>", "<|assistant|>", "<|system|>", "[gMASK]", "<sop>"], QWEN[1]
MISTRAL = ["</s>", "[INST]", "[/INST]", "[TOOL_CALLS]", "[ARGS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]"], []
OLMO = ["<|im_end|>", "<|im_start|>"], ["<function_calls>", "</function_calls>"]
MINIMAX = ["[e~[", "]~b]"], ["<think>", "</think>", "<minimax:tool_call>", "</minimax:tool_call>"]
MODELS = dict.fromkeys(("qwen2_5", "qwen3", "qwen3_instruct_2507", "qwen3_5_think", "qwen3_5_nothink"), QWEN)
MODELS |= {"llama3_1": LLAMA, "glm4moe": GLM, "mistral_medium_3_5": MISTRAL}
MODELS |= dict.fromkeys(("nemotron_3_nano", "nemotron_3_super"), QWEN)
MODELS |= {"olmo3_instruct": OLMO, "minimax_m2": MINIMAX}
THINKS = ("minimax_m2", "qwen3", "qwen3_5_think", "glm4moe", "nemotron_3_nano", "nemotron_3_super")
QUESTION = [{"role": "user", "content": "What is 2 + 3?"}]
CODE = '''
def add(a: int, b: str) -> int:
    """Adds.

    Args:
        a: One number.
        b: Another, as text.
    """
    return a + int(b)

def echo(text: str) -> str:
    """Repeats, backwards.

    Args:
        text: What to repeat.
    """
    return text[::-1]

class Parrot:
    def reset(self, **row):
        return None

    def step(self, reply):
        return f"\\nYou said {len(reply)} letters.\\n", 0.5, False
'''


# MiniMax-M2's format.
MINIMAX_M2 = """]~b]system
{{ tools | tojson if tools }}[e~[
{% for m in messages %}
{% if m.role == 'user' %}
]~b]user
{{ m.content }}[e~[
{% elif m.role == 'tool' %}
{{ ']~b]tool' if loop.previtem.role != 'tool' }}
<response>{{ m.content }}</response>{{ '[e~[\\n' if loop.last or loop.nextitem.role != 'tool' -}}
{% else %}
]~b]ai
{{ '<think>\\n' + m.reasoning_content + '\\n</think>\\n\\n' if m.reasoning_content }}{{ m.content -}}
{% if m.tool_calls %}

<minimax:tool_call>
{% for call in m.tool_calls %}
<invoke name="{{ call.function.name }}">
{% for key, value in call.function.arguments.items() %}
<parameter name="{{ key }}">{{ value if value is string else value | tojson }}</parameter>
{% endfor %}
</invoke>
{% endfor %}
</minimax:tool_call>
{%- endif %}
[e~[
{% endif %}
{% endfor %}
{{ ']~b]ai\\n<think>\\n' if add_generation_prompt }}"""


def source(name):
    if name == "minimax_m2":
        return MINIMAX_M2
    return (files("trl") / "chat_templates" / f"{name}.jinja").read_text()


def tokenizer_of(name):
    """Byte-level BPE that merges runs of white space, as the real ones do."""
    special, tags = MODELS.get(name, QWEN)
    core = Tokenizer(models.BPE())
    words = pre_tokenizers.Split(Regex(r"[^\r\n\w]?\p{L}+|\p{N}| ?[^\s\w]+[\r\n]*|\s*[\r\n]+|\s+"), "isolated")
    core.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=400, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    core.train_from_iterator([source(name), "a\n\nb" * 99], trainer)
    names = {"bos_token": "<s>", "eos_token": special[0], "extra_special_tokens": special[1:]}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=source(name), **names)
    tokenizer.add_tokens(tags)
    return tokenizer


def dialogue_of(name):
    tokenizer = tokenizer_of(name)
    ends = MODELS.get(name, QWEN)[0][: 2 if name.startswith("glm") else 1]
    return MultiTurnTokenizer(Template(Config(), tokenizer), tokenizer.convert_tokens_to_ids(ends))


class Table:
    """Plays an episode with real tools, in real processes."""

    def __init__(self, **settings):
        self.config = Config(**settings)
        self.host, self.tools = process_pool.EnvironmentPool(self.config), process_pool.tool_schemas(self.config)

    def play(self, dialogue, turns, max_new_tokens=9000):
        dialogue.template.tools = self.tools
        prompt = Prompt(0, dialogue.prompt(QUESTION, {}), QUESTION)
        config = EpisodeConfig(
            self.config.replace(max_turns=len(turns)), dialogue, 4000, max_new_tokens, environments=self.host
        )
        episode = Episode(RolloutRequest.for_row(prompt, SampleKey(), 0), config)
        play, turns, value = converse(episode), list(turns), None
        with pytest.raises(StopIteration):
            while True:
                if isinstance(wanted := play.send(value), Future):
                    value = wanted.result()
                else:
                    ids = turns.pop(0)
                    value = SampledTurn(Tokens.sampled(ids, [-1.0] * len(ids)), FinishReason.STOPPED)
        assert not episode.error
        return episode.trajectory()


@pytest.fixture(scope="module")
def code(tmp_path_factory):
    (path := tmp_path_factory.mktemp("code") / "mine.py").write_text(CODE)
    return path


@pytest.fixture(scope="module")
def with_tools(code):
    table = Table(tools=[str(code)])
    yield table
    table.host.close()


@pytest.fixture(scope="module")
def with_steps(code):
    table = Table(environment=f"{code}:Parrot")
    yield table
    table.host.close()


def calling(*calls, thought=None):
    listed = [
        {"id": f"call{n:05d}", "type": "function", "function": {"name": f, "arguments": a}} for n, (f, a) in calls
    ]
    return {"role": "assistant", "content": "", "tool_calls": listed} | (
        {"reasoning_content": thought} if thought else {}
    )


def result(number, name, text):
    return {"role": "tool", "name": name, "tool_call_id": f"call{number:05d}", "content": text}


def scripted(dialogue, chat, tools):
    """The whole rendering up to the end of the last reply, and each reply's tokens in it."""
    tokenizer, turns = dialogue.tokenizer, []
    whole = tokenizer.apply_chat_template(chat, tools=tools, tokenize=False)
    whole += "<|user|>" * ("[gMASK]" in whole)  # GLM ends a turn by opening the next
    for at, message in enumerate(chat):
        if message["role"] == "assistant":
            before = tokenizer.apply_chat_template(chat[:at], tools=tools, tokenize=False, add_generation_prompt=True)
            assert whole.startswith(before), "the template does not keep this history"
            end = dialogue.ends.search(whole, len(before)).end()
            turns.append(tokenizer.encode(whole[len(before) : end]))
    return tokenizer.encode(whole[:end]), turns


@pytest.mark.parametrize("name", MODELS)
def test_an_episode_with_tools_is_the_templates_rendering(with_tools, name):
    dialogue, thought = dialogue_of(name), "Hm." if name in THINKS else None
    chat = [*QUESTION, calling((0, ("add", {"a": 2, "b": "3"})), thought=thought), result(0, "add", "5")]
    more = [(1, ("echo", {"text": "a\n  b"})), (2, ("add", {"a": 1, "b": "1"}))][: 1 if name == "llama3_1" else 2]
    chat += [calling(*more, thought=thought), result(1, "echo", "b  \na"), result(2, "add", "2")][: 1 + len(more)]
    chat.append({"role": "assistant", "content": "It is 5."} | ({"reasoning_content": thought} if thought else {}))
    wanted, turns = scripted(dialogue, chat, with_tools.tools[None])
    sample = with_tools.play(dialogue, turns)
    response = sample.sequences[0].response
    got = sample.sequences[0].ids
    assert dialogue.tokenizer.decode(got) == dialogue.tokenizer.decode(wanted) and got == wanted
    assert response.ids[response.loss_mask].tolist() == [token for turn in turns for token in turn]
    assert not response.logprobs[~response.loss_mask].any()
    assert [m.get("tool_calls") for m in sample.messages] == [m.get("tool_calls") for m in chat[1:]]


# The format of Nemotron Nano 2, whose template continues a reply that ends the conversation.
NANO_2 = """<SPECIAL_10>System
{% if tools %}<AVAILABLE_TOOLS>{{ tools | map(attribute='function') | list | tojson }}</AVAILABLE_TOOLS>{% endif %}

{% for m in messages %}
{% if m.role == 'user' %}
<SPECIAL_11>User
{{ m.content | trim }}
{% elif m.role == 'tool' %}
{{ ', ' if loop.previtem.role == 'tool' else '<SPECIAL_11>User\\n<TOOL_RESPONSE>[' }}{{ m.content -}}
{{ ']</TOOL_RESPONSE>\\n' if loop.last or loop.nextitem.role != 'tool' -}}
{% else %}
<SPECIAL_11>Assistant
{{ '<think>\\n' + m.content if loop.last else m.content.split('</think>')[-1] | trim -}}
{% if m.tool_calls %}<TOOLCALL>{{ m.tool_calls | map(attribute='function') | list | tojson }}</TOOLCALL>{% endif %}

<SPECIAL_12>
{% endif %}
{% endfor %}
{{ '<SPECIAL_11>Assistant\\n<think>\\n' if add_generation_prompt }}"""


def test_an_episode_with_nemotron_nano_2s_list_of_calls(with_tools, monkeypatch):
    monkeypatch.setitem(MODELS, "nano_2", (["<SPECIAL_12>", "<SPECIAL_10>", "<SPECIAL_11>"], []))
    monkeypatch.setitem(globals(), "source", lambda _: NANO_2)
    dialogue = dialogue_of("nano_2")
    listed = [{"name": "add", "arguments": {"a": 2, "b": "3"}}, {"name": "echo", "arguments": {"text": "</TOOLCALL>"}}]
    first = f"Shall I use <TOOLCALL>?\n</think>\n\n<TOOLCALL>{json.dumps(listed)}</TOOLCALL>\n<SPECIAL_12>"
    last = "So.\n</think>\n\nIt is 5.\n<SPECIAL_12>"
    response = with_tools.play(dialogue, [*map(dialogue.tokenizer.encode, (first, last))]).sequences[0].response
    between = "\n<SPECIAL_11>User\n<TOOL_RESPONSE>[5, >LLACLOOT/<]</TOOL_RESPONSE>\n<SPECIAL_11>Assistant\n<think>\n"
    assert dialogue.tokenizer.decode(response.ids) == first + between + last


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "mistral_medium_3_5", "smollm2"])
def test_an_episode_with_steps_is_the_templates_rendering(with_steps, name):
    dialogue, heard = dialogue_of(name), {"role": "user", "content": "\nYou said 2 letters.\n"}
    said = {"role": "assistant", "content": "Hi"}
    wanted, turns = scripted(dialogue, [*QUESTION, said, heard, said, heard, said], None)
    sample = with_steps.play(dialogue, turns)
    response = sample.sequences[0].response
    assert sample.sequences[0].ids == wanted
    assert sample.reward == 1.5 == response.rewards[response.loss_mask].sum()


@pytest.mark.parametrize("name", THINKS)
def test_earlier_thinking_stays_although_the_template_drops_it(with_steps, name):
    dialogue = dialogue_of(name)
    tokenizer, end = dialogue.tokenizer, MODELS[name][0][0]
    turn = tokenizer.encode(f"A secret.\n</think>\n\nHi{end}")
    text = tokenizer.decode(with_steps.play(dialogue, [turn, turn]).sequences[0].response.ids)
    chat = [*QUESTION, {"role": "assistant", "content": "Hi"}, {"role": "user", "content": "\nYou said 22 letters.\n"}]
    between = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True).partition(f"Hi{end}")[2]
    assert text == tokenizer.decode(turn) + between + tokenizer.decode(turn)


def test_sampled_ids_stay_and_a_turn_without_its_end_token_gets_one(with_steps):
    dialogue = dialogue_of("qwen2_5")
    tokenizer = dialogue.tokenizer
    spelled = [token for letter in "content" for token in tokenizer.encode(letter)]
    assert spelled != tokenizer.encode("content")
    tokens = with_steps.play(dialogue, [spelled, spelled]).sequences[0].response
    assert tokens.ids[tokens.loss_mask].tolist() == spelled * 2
    assert tokenizer.decode(tokens.ids[~tokens.loss_mask]).startswith("<|im_end|>\n<|im_start|>user\n")


@pytest.mark.parametrize("name", ["qwen2_5", "glm4moe", "llama3_1"])
def test_control_text_in_an_observation_stays_text(with_tools, name):
    dialogue, (special, tags) = dialogue_of(name), MODELS[name]
    controls, counts = dialogue.tokenizer.convert_tokens_to_ids(special + tags), []
    for text in ("harmless", "".join(special + tags)):
        chat = [*QUESTION, calling((0, ("echo", {"text": text[::-1]}))), result(0, "echo", "x")]
        _, turns = scripted(dialogue, [*chat, {"role": "assistant", "content": "Hi"}], with_tools.tools[None])
        tokens = with_tools.play(dialogue, turns).sequences[0].response
        assert text in dialogue.tokenizer.decode(tokens.ids[~tokens.loss_mask])
        counts.append([token for token in tokens.ids[~tokens.loss_mask].tolist() if token in controls])
    assert counts[0] == counts[1]


@pytest.mark.parametrize(
    ("reply", "counted", "told"),
    [
        ('<tool_call>{"name": "add", "arguments": {"a": 1, "b": "2"}}', "malformed", "cut off"),
        ('<tool_call>{"name": "add", "argu</tool_call>', "malformed", "cannot be read"),
        ("<tool_call>[1, 2]</tool_call>", "malformed", "no name"),
        ("<tool_call></tool_call>", "malformed", "tool call"),
        (f"<tool_call>{'[' * 3000}</tool_call>", "malformed", "cannot be read"),
        ('<tool_call>{"name": "add", "arguments": [1]}</tool_call>', "malformed", "not an object"),
        ('<tool_call>{"name": "a/b"}</tool_call>', "unknown", "a/b not found"),
        ('<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>', "add", "missing 1 required"),
        ('<tool_call>{"name": "add", "arguments": {"a": 1, "b": "x"}}</tool_call>', "add", "invalid literal"),
    ],
    ids=range(9),
)
def test_a_bad_call_is_told_to_the_model(with_tools, reply, counted, told):
    dialogue = dialogue_of("qwen2_5")
    sample = with_tools.play(dialogue, [dialogue.tokenizer.encode(f"{text}<|im_end|>") for text in (reply, "Sorry.")])
    assert sample.tool_calls == {counted: (1, 1)} and told in sample.messages[1]["content"] and sample.turns == 2


def test_a_call_among_thoughts_is_not_run():
    call = '<tool_call>{"name": "add", "arguments": {}}</tool_call>'
    for text in (f"<think>{call}</think>No.", f"<think>{call}", f"{call}</think>No."):
        assert calls.QWEN_JSON.read(text, []) == (text, [])
    dialogue = dialogue_of("qwen3_5_think")
    assert dialogue.read(dialogue.prompt(QUESTION, {}), call, [{}]) == (call, [])


def test_mistrals_older_list_of_calls():
    text = "[TOOL_CALLS] " + json.dumps([{"name": "add", "arguments": {"a": a}, "id": "x"} for a in (1, 2)])
    assert calls.MISTRAL_LIST.read(text, []) == ("", [Call("add", {"a": 1}), Call("add", {"a": 2})])


def test_a_result_that_does_not_fit_ends_the_episode(with_tools):
    dialogue = dialogue_of("qwen2_5")
    turn = dialogue.tokenizer.encode('<tool_call>{"name": "echo", "arguments": {"text": "abc"}}</tool_call><|im_end|>')
    sample = with_tools.play(dialogue, [turn, turn], max_new_tokens=len(turn) + 5)
    assert sample.finish_reason is FinishReason.TRUNCATED and sample.sequences[0].response.ids.tolist() == turn


def test_a_template_that_ignores_tools_is_refused(with_tools):
    with pytest.raises(UsageError, match=r"ignores tools.*--chat-template"):
        with_tools.play(dialogue_of("smollm2"), [])
