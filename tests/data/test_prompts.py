import csv
import io
import json

import datasets
import pyarrow.parquet
import pytest
import torch

from megarl.cli import main
from megarl.config.data import DataSettings
from megarl.config.input_size_limits import MAX_JSON_ARRAY_BYTES
from megarl.config.loading import load_config
from megarl.data.chat_template import Template
from megarl.data.prompts import DataSet
from megarl.errors import UsageError
from megarl.rewards.answer_extraction import final_answer
from tests.support import tiny
from tests.support.ranks import on_ranks, rank_group

ROWS = [{"question": 'Is it 1,5; or\n"2"?', "answer": "2"}, {"question": "café?", "answer": "10"}]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def read(path, **settings):
    data = DataSet([str(path)], "train", "--data", DataSettings(**settings))
    data.validate()
    rows = [data.reader.read(raw) for _, raw in data.files()[0].rows()]
    return [(row.content, final_answer(row.answer)) for row in rows]


def table(separator=",", header=("question", "answer")):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([header, *(row.values() for row in ROWS)])
    return text.getvalue()


def reshaped(change):
    return "\n".join(json.dumps(change([{"role": "user", "content": row["question"]}], row["answer"])) for row in ROWS)


FORMS = {
    "clean.jsonl": JSONL.encode(),
    "windows.JSONL": ("\ufeff" + JSONL.replace("\n", "\r\n\r\n")).encode(),
    "wide.jsonl": JSONL.encode("utf-16"),
    "lines.json": JSONL.encode(),
    "array.json": json.dumps(ROWS, indent=2).encode(),
    "one_line.json": json.dumps([row | {"x": float("nan")} for row in ROWS]).encode(),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
    "joined.jsonl": "".join(f"\ufeff{line},\n" for line in JSONL.splitlines()).encode(),
    "wide_titles.csv": ("Made by,me\nMade in,2026\n" + table()).encode(),
    "comma.csv": table().encode("utf-8-sig"),
    "titled.csv": ("sep=;\nMy questions\n\n" + table(";", (" Question", "ANSWER ")) + ";\n").encode(),
    "cells.csv": table().replace("or\n", "or\r\n").encode(),
    "fenced.csv": ("```csv\n" + table() + "```\n").encode(),
    "tabs.tsv": table("\t").encode(),
    "numbers.jsonl": reshaped(lambda chat, answer: {"problem": chat[0]["content"], "solution": float(answer)}).encode(),
    "text_cells.jsonl": reshaped(
        lambda c, a: {"prompt": json.dumps(c), "reward_model": repr({"ground_truth": a})}
    ).encode(),
    "swift.jsonl": reshaped(lambda chat, answer: {"messages": chat, "solution": answer, "x": float("nan")}).encode(),
}
CLEAN = [([{"role": "user", "content": row["question"]}], row["answer"]) for row in ROWS]


@pytest.mark.parametrize("name", FORMS)
def test_files_as_people_save_them(tmp_path, name):
    (tmp_path / name).write_bytes(FORMS[name])
    assert read(tmp_path / name) == CLEAN


def test_parquet_folders_and_other_column_names(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "hub_layout").mkdir()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), file := tmp_path / "hub_layout" / "train.parquet")
    datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)).save_to_disk(tmp_path / "saved")
    assert read(file) == read(file.parent) == read(tmp_path / "saved") == CLEAN
    (tmp_path / "own.csv").write_text(table(";", ("Task", "gold")))
    assert read(tmp_path / "own.csv", prompt_column="Task", answer_column="gold") == CLEAN


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", JSONL + '\n{"question": ', "a.jsonl, line 4 is not valid JSON"),
        ("a.json", '[\n{"question": "q"},\n{"question":\n q}]', "a.json, line 4 is not valid JSON"),
        ("a.json", '[{"question": "q"},', "ends before the ]"),
        ("a.csv", "word\nanswer\nquestion\nreply", "line 3 names a prompt column, but"),
        ("a.jsonl", JSONL + '{"question": " "}', "line 3 has an empty question"),
        ("a.jsonl", '{"qestion": "x"}\n' * 9, "line 1 has no column .* Did you mean qestion"),
        ("a.jsonl", '{"prompt": [{"role": "user"}]}', "line 1 has a prompt that is neither"),
        ("a.jsonl", JSONL.encode("latin-1"), "line 2: this is not UTF-8"),
        ("a.jsonl", "\n", "has no rows"),
        ("a.jsonl", '{"question": "\\ud83d"}', "line 1 has half of a character"),
        ("a.csv", "question,answer\n1,2,3", "line 2 has 3 cells"),
        ("a.csv", "question;answer\nq;2,5", "line 2: the answer 2,5 may have a decimal comma"),
        ("a.csv", "question,answer\nq,2\nTotal,2", "line 3 looks like a spreadsheet's total"),
        ("a.parquet", "PAR1", "not a whole Parquet file"),
        ("a.xlsx", "", "must end in"),
    ],
)
def test_errors_name_the_file_and_the_row(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(UsageError, match=message) as error:
        read(tmp_path / name)
    assert len(error.value.problems) == 1


@pytest.mark.parametrize("titles", ["Sums\n", ",,\nSums\n", "Sums\nOf 2026\n\n"])
@pytest.mark.parametrize("rows", ["question\nq", "question,id\nq,1", '"wrapped\nname",question\n1,q'])
def test_titles_above_a_header_with_no_answer_column(tmp_path, titles, rows):
    (tmp_path / "a.csv").write_text(titles + rows)
    data = DataSet([str(tmp_path / "a.csv")], "train", "--data", DataSettings())
    assert [row.columns["question"] for _, row in data.rows()] == ["q"]


def test_a_table_with_no_prompt_needs_one_clear_separator(tmp_path):
    def rows(text):
        (tmp_path / "a.csv").write_text(text)
        config = load_config({"environment": "game.py:Game"})[0]
        return [row.columns for _, row in DataSet([str(tmp_path / "a.csv")], "train", "--data", config).rows()]

    assert rows('"x, y, z";level\n1;2') == [{"x, y, z": "1", "level": "2"}]
    with pytest.raises(UsageError, match="either ',' or ';' could separate"):
        rows("x, y, z;level\n1;2")


def test_a_json_array_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "a.json").open("wb") as file:
        file.write(b"[")
        file.truncate(MAX_JSON_ARRAY_BYTES + 1)
    with pytest.raises(UsageError, match="larger than 2 GiB. Save one row on each line"):
        read(tmp_path / "a.json")


def test_templates_and_a_single_bos(tmp_path):
    tokenizer, chat = tiny.tokenizer(), [{"role": "user", "content": "hi"}]

    def text(content, **settings):
        template = Template(DataSettings(**settings), tokenizer)
        content = template.with_system(content)
        return tokenizer.decode(template.encode([content], [template.render(content)])[0])

    (tmp_path / "system.txt").write_text("be brief\n")
    (tmp_path / "own.jinja").write_text("{{ messages[-1].content }}!")
    assert text(chat) == "<s>u:hi|a:" and text("hi") == text("<s>hi") == text(chat, chat_template="none") == "<s>hi"
    assert (
        text(chat, system_prompt=str(tmp_path / "system.txt"))
        == text(chat, system_prompt="be brief")
        == "<s>s:be brief|u:hi|a:"
    )
    assert text(chat, chat_template_kwargs={"opener": "think"}) == "<s>u:hi|think:"
    assert text(chat, chat_template=str(tmp_path / "own.jinja")) == "hi!"
    assert text([*chat, {"role": "assistant", "content": "So"}]) == "<s>u:hi|a:So"


def test_lengths_are_measured_after_the_template_once_and_cached(tmp_path):
    files = [
        str(tiny.write_rows(tmp_path / f"{n}.jsonl", [{"question": "x" * k} for k in range(n, n + 5)])) for n in (1, 6)
    ]

    def on_rank():
        def prompts(policy, template=None):
            torch.distributed.barrier()  # new settings replace the cache that others may be reading
            data = DataSet(files, "train", "--data", DataSettings(max_prompt_tokens=13, overlong_prompts=policy))
            return data.tokenized(
                data.validate(),
                template or Template(data.settings, tiny.tokenizer()),
                131,
                tmp_path / "cache",
                rank_group(),
            )

        with pytest.raises(UsageError, match="6.jsonl, line 3 has 14 tokens"):
            prompts("refuse")
        cut = [tiny.tokenizer().decode(prompt.ids) for prompt in prompts("truncate")]
        unusable = Template(DataSettings(), tiny.tokenizer())
        unusable.encode = None
        dropped, cached = prompts("drop"), prompts("drop", unusable)
        return cut[-1], dropped.overlong, [p.row for p in cached.take(0, 14, 0)], [p.row for p in cached.take(5, 4, 0)]

    first, *others = on_ranks(3, on_rank)
    cut, overlong, order, middle = first
    assert others == [first] * 2 and (cut, overlong) == ("x" * 10 + "|a:", 3)
    assert sorted(order[:7]) == sorted(order[7:]) == list(range(7)) and order[:7] != order[7:] and middle == order[5:9]


def test_prepare(tmp_path):
    source = tiny.write_rows(tmp_path / "raw.jsonl", [{"problem": "p", "solution": "so $\\boxed{\\frac{1}{2}}$."}])
    assert main(["prepare", "math", str(tmp_path / "math"), "--source", str(source)]) == 0
    assert read(tmp_path / "math" / "train.jsonl")[0][1] == "\\frac{1}{2}"
    assert main(["prepare", "countdown", str(tmp_path / "c"), "--rows", "50"]) == 0
    train, test = (set((tmp_path / "c" / f"{name}.jsonl").read_text().splitlines()) for name in ("train", "test"))
    assert len(train) == 50 and test and not train & test
    assert main(["prepare", "sums", str(tmp_path / "c")]) == 2
