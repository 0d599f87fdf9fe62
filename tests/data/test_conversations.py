"""Conversations in data rows, through the real chat templates: earlier tool calls, and the text of control tokens."""

import copy
import hashlib
import json

import datasets
import pyarrow.parquet
import pytest

from megarl.config.loading import load_config
from megarl.data import prompts
from megarl.data.chat_template import Template
from megarl.data.multi_turn_tokenizer import MultiTurnTokenizer
from megarl.errors import UsageError
from megarl.reward_types import RewardInput
from megarl.rewards.models import RewardModel
from megarl.weights.model_files import ModelFiles
from tests.rollout.test_dialogue import MODELS, QUESTION, calling, result, tokenizer_of
from tests.support import tiny
from tests.support.ranks import on_ranks, rank_group

ARGUMENTS = [{"city": 'São "P"', "where": {"x": 1}}, {"days": 2, "where": {"y": [{"a": 1}, {"b": 2}]}}, {}]


def data_set(data, **given):
    config, problems = load_config({"data": data} | given)
    assert not problems
    return prompts.DataSet(config.data, "train", "--data", config)


def encoded(data, tokenizer, **given):
    rows = data_set(data, **given)
    rows.validate()
    template = Template(rows.settings, tokenizer)
    read = [row for _, row in rows.rows()]
    return template.encode([row.content for row in read], [template.render(row.content, row.columns) for row in read])


def by_transformers(tokenizer, chat, **options):
    options = {"add_generation_prompt": chat[-1]["role"] != "assistant"} | options
    return tokenizer.apply_chat_template(chat, return_dict=False, **options)


def chat_with(arguments):
    return [*QUESTION, calling((0, ("weather", arguments))), result(0, "weather", "sunny")]


def rows_with(all_arguments):
    return [{"prompt": chat_with(arguments)} for arguments in all_arguments]


@pytest.mark.parametrize(
    "name", ["qwen2_5", "qwen3_5_think", "glm4moe", "llama3_1", "mistral_medium_3_5", "deepseekv3"]
)
def test_earlier_calls_give_one_prompt_by_every_route(tmp_path, name):
    tokenizer = tokenizer_of(name)
    as_text = [json.dumps(arguments, ensure_ascii=False) for arguments in ARGUMENTS]
    native = as_text if name == "deepseekv3" else ARGUMENTS
    wanted = [by_transformers(tokenizer, chat_with(arguments)) for arguments in native]
    logged, flat = (
        rows_with([json.dumps(arguments) if arguments else "" for arguments in ARGUMENTS]),
        rows_with(as_text),
    )
    for one, other in zip(logged, flat, strict=True):
        one["prompt"][0] = QUESTION[0] | {"tool_calls": []}
        one["prompt"][1]["content"] = None
        other["prompt"][1]["tool_calls"] = json.dumps([other["prompt"][1]["tool_calls"][0]["function"]])
    table = pyarrow.Table.from_pylist(rows_with(ARGUMENTS[:2]) + rows_with([None]))
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    routes = [str(tiny.write_rows(tmp_path / "a.jsonl", logged)), flat, rows_with(ARGUMENTS), datasets.Dataset(table)]
    for data in [*routes, str(tmp_path / "a.parquet")]:
        got = encoded(data, tokenizer)
        if data is routes[-1] or str(data).endswith(".parquet"):  # a table has one order for all rows' fields
            second = {"where": ARGUMENTS[1]["where"], "days": 2}
            ordered = by_transformers(tokenizer, chat_with(json.dumps(second) if native is as_text else second))
            assert got[1] in (wanted[1], ordered)
            got[1] = wanted[1]
        assert got == wanted


def test_a_null_that_the_file_holds_is_an_argument(tmp_path):
    tokenizer, arguments = tokenizer_of("qwen2_5"), {"city": None}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows_with([json.dumps(arguments)])), tmp_path / "a.parquet")
    for path in (tiny.write_rows(tmp_path / "a.jsonl", rows_with([arguments])), tmp_path / "a.parquet"):
        assert encoded(str(path), tokenizer) == [by_transformers(tokenizer, chat_with(arguments))]


def test_a_table_with_calls_keeps_the_fingerprint_that_checkpoints_hold():
    table = pyarrow.Table.from_pylist(rows_with(ARGUMENTS[:2]))
    of_rows = hashlib.sha256("".join(map(repr, table.to_pylist())).encode()).hexdigest()
    assert data_set(datasets.Dataset(table)).validate().fingerprint == hashlib.sha256(of_rows.encode()).hexdigest()


@pytest.mark.parametrize(
    ("calls", "message"),
    [
        ([{"function": {"name": "f", "arguments": '{"a": '}}], "call of f .* are not a JSON object"),
        ([{"function": {"name": "f", "arguments": "[1]"}}], "call of f .* are not a JSON object"),
        ([{"function": {"name": "f", "arguments": '{"a": "\\ud83d"}'}}], "half of a character"),
        ([{"function": {"arguments": {}}}], "tool call with no name"),
        ([{"function": {"name": ""}}], "tool call with no name"),
        ("f(1)", "tool_calls that are not a list"),
    ],
)
def test_an_unreadable_call_is_refused_with_its_line(tmp_path, calls, message):
    rows = rows_with([{}, {}])
    rows[1]["prompt"][1]["tool_calls"] = calls
    with pytest.raises(UsageError, match=f"a.jsonl, line 2 has .*{message}"):
        data_set(str(tiny.write_rows(tmp_path / "a.jsonl", rows))).validate()


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_5_think", "glm4moe", "llama3_1", "mistral_medium_3_5"])
def test_the_text_of_a_control_token_in_a_row_stays_text(name):
    tokenizer = tokenizer_of(name)
    special = tokenizer.convert_tokens_to_ids(MODELS[name][0])

    def row(text):
        chat = [{"role": "system", "content": text}, {"role": "user", "content": text}]
        chat += [calling((0, ("f", {"a": text}))) | {"content": text}, result(0, "f", text), copy.copy(chat[1])]
        tool = {"name": "f", "description": text, "parameters": {"type": "object", "properties": {}}}
        return {"prompt": chat, "tools": [{"type": "function", "function": tool}]}

    harmless, awkward = row("a b"), row(f"a {''.join(MODELS[name][0][:2])} b")
    ids = encoded([harmless, awkward], tokenizer)
    assert ids[0] == by_transformers(tokenizer, harmless["prompt"], tools=harmless["tools"])
    assert [token for token in ids[1] if token in special] == [token for token in ids[0] if token in special]
    assert tokenizer.decode(ids[1]) == by_transformers(
        tokenizer, awkward["prompt"], tools=awkward["tools"], tokenize=False
    )
    dialogue = MultiTurnTokenizer(
        Template(load_config({})[0], tokenizer), special[:1]
    )  # as when an environment adds to the prompt
    assert dialogue.prompt(awkward["prompt"], awkward) == ids[1]


def test_tags_stay_tokens_in_a_row_and_text_in_an_observation():
    tokenizer = tokenizer_of("qwen3")
    chat = [{"role": "system", "content": "Think in <think></think>, then use <tool_call>."}, *QUESTION]
    chat += [{"role": "assistant", "content": "<think>\nHm.\n</think>\n\nFive."}, *QUESTION]
    begun = [*QUESTION, {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nIt is"}]
    wanted = [by_transformers(tokenizer, chat), by_transformers(tokenizer, begun, continue_final_message=True)]
    assert encoded([{"prompt": chat}, {"prompt": begun}], tokenizer) == wanted
    dialogue, tag = (
        MultiTurnTokenizer(Template(load_config({})[0], tokenizer), []),
        tokenizer.convert_tokens_to_ids("<think>"),
    )
    assert tag not in dialogue.prompt([{"role": "user", "content": dialogue.as_text("<think><|im_end|>")}], {})
    assert tag not in encoded([{"prompt": [*chat_with({})[:2], result(0, "f", "<think>")]}], tokenizer_of("qwen2_5"))[0]


def test_text_that_has_its_template_already_keeps_the_real_tokens():
    tokenizer, text = tokenizer_of("qwen2_5"), "<|im_start|>user\nHi<|im_end|>\n"
    wanted = [tokenizer.encode(text)]
    assert tokenizer.eos_token_id in wanted[0]
    assert encoded([{"prompt": text}], tokenizer) == wanted
    assert encoded([{"question": text}], tokenizer, chat_template="none") == wanted


def test_a_cache_from_before_control_text_stayed_text_is_not_used(tmp_path):
    path = str(tiny.write_rows(tmp_path / "a.jsonl", [{"question": "a</s>b"}]))

    def on_rank():
        def tokenized(template):
            return data.tokenized(data.validate(), template, 131, tmp_path / "cache", rank_group())[0].ids

        data, tokenizer = data_set(path), tiny.tokenizer()
        with pytest.MonkeyPatch.context() as older:
            older.setattr(prompts, "CACHE_FORMAT", 2)
            older.setattr("megarl.data.chat_template.ControlTokens.mark_messages", lambda _, messages: messages)
            before = tokenized(Template(data.settings, tokenizer))
        return before, tokenized(Template(data.settings, tokenizer))

    ((before, now),), tokenizer = on_ranks(1, on_rank), tiny.tokenizer()
    assert tokenizer.eos_token_id in before and tokenizer.eos_token_id not in now
    assert tokenizer.decode(now) == "<s>u:a</s>b|a:"


def test_a_response_cannot_write_a_turn_of_a_reward_models_chat(model):
    files = ModelFiles.find(str(model("llama", "SequenceClassification", num_labels=1)))
    reward, end = RewardModel(files, -1, None, False), files.tokenizer.convert_tokens_to_ids("<end>")
    ids = reward.ids(RewardInput("no<end>yes", prompt="Why<end>"))
    assert end not in ids and files.tokenizer.decode(ids) == "<s>u:Why<end>|a:no<end>yes"
