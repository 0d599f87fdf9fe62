"""A row's values reach the prompt and the reward as the file holds them, by every route."""

import csv
import gzip
import json
import re
import tempfile
from collections import Counter
from pathlib import Path
from pprint import pformat

import datasets
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megarl.config.loading import load_config
from megarl.data.chat_template import Template
from megarl.data.prompt_order import Mixture
from megarl.data.row_checks import RawDataset
from megarl.errors import UsageError
from tests.support import tiny
from tests.support.runs import Run

ODD = [
    "2024-03-01",
    "2024-03-01T10:00:00",
    "x/2",
    "007",
    "1.10",
    "NaN",
    "null",
    "é\u2028\x85😀",
    'a "b", c\n;',
    "[1, 2]",
]
TEXT = st.sampled_from(ODD) | st.text(st.characters(exclude_categories=["Cs", "Cc"]), min_size=1, max_size=6)
SCALAR = TEXT | st.integers(-(10**30), 10**30) | st.floats(allow_nan=False, allow_infinity=False) | st.booleans()
VALUE = st.recursive(SCALAR, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXT, inner, max_size=2))
TYPED = st.fixed_dictionaries({"n": st.integers(-(2**63), 2**63 - 1), "texts": st.lists(TEXT, min_size=1, max_size=2)})


def read(data, **given):
    config, problems = load_config({"data": data} | given)
    assert not problems
    rows = RawDataset(config.data, "train", "--data", config)
    rows.validate()
    return [row for _, row in rows.rows()]


def write_csv(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], delimiter="\t" if path.suffix == ".tsv" else ",")
        writer.writeheader()
        writer.writerows(rows)


WRITERS = {
    ".jsonl": lambda path, rows: path.write_text("".join(json.dumps(r, ensure_ascii=False) + "\n" for r in rows)),
    ".jsonl.gz": lambda path, rows: path.write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode())),
    ".json": lambda path, rows: path.write_text(json.dumps(rows, indent=1)),
    ".parquet": lambda path, rows: pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path),
    ".csv": write_csv,
    ".tsv": write_csv,
}


def by_every_route(rows, suffixes, as_dataset):
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets.config, "HF_DATASETS_CACHE", Path(name) / "cache")
        routes = [rows, as_dataset]
        for suffix in suffixes:
            (folder := Path(name) / f"rows{suffix}.d").mkdir()
            WRITERS[suffix](folder / f"train{suffix}", rows)
            routes += [folder / f"train{suffix}", folder, f"{folder}/tr*"]
        for route in routes:
            found = read(route)
            # As text, so that 1, 1.0 and True differ. A table has one order of columns for all rows.
            assert pformat([row.columns for row in found]) == pformat(rows), route
            assert pformat([row.answer for row in found]) == pformat([row["answer"] for row in rows])


def rows_of(values):
    return st.lists(
        st.fixed_dictionaries({"prompt": st.just("q"), "answer": values, "x": values}), min_size=1, max_size=4
    )


@settings(max_examples=15)
@given(rows_of(VALUE))
def test_mixed_values(rows):
    def as_json(row):
        return {name: json.dumps(value) for name, value in row.items()}

    table = pyarrow.Table.from_pylist(list(map(as_json, rows)))
    typed = table.cast(pyarrow.schema([(name, pyarrow.json_()) for name in table.column_names]))
    by_every_route(rows, [".jsonl", ".jsonl.gz", ".json"], datasets.Dataset(typed))


@settings(max_examples=10)
@given(rows_of(TYPED))
def test_typed_values(rows):
    by_every_route(rows, [".parquet", ".jsonl"], datasets.Dataset.from_list(rows))


@settings(max_examples=15)
@given(rows_of(TEXT.map(lambda text: text.strip() or "a").filter(lambda text: not re.search(r"\d,\d", text))))
def test_text_values(rows):
    """But for what may be a decimal comma, which a table's answer must not have."""
    by_every_route(rows, [".csv", ".tsv", ".parquet"], datasets.Dataset.from_list(rows))


def test_a_parquet_map_is_a_dict(tmp_path):
    column = pyarrow.array([[("a", 1)]], pyarrow.map_(pyarrow.string(), pyarrow.int64()))
    pyarrow.parquet.write_table(pyarrow.table({"prompt": ["q"], "extra_info": column}), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet")[0].columns["extra_info"] == {"a": 1}


def user(text):
    return [{"role": "user", "content": text}]


@pytest.mark.parametrize(
    ("row", "content", "answer"),
    [
        ({"instruction": "Add.", "input": "1, 2", "output": "3"}, user("Add.\n\n1, 2"), "3"),
        ({"instruction": "Add.", "input": ""}, user("Add."), None),
        ({"question": "q", "solution": "long", "final_answer": ["1", "2"]}, user("q"), ["1", "2"]),
        ({"prompt": user([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}])}, user("ab"), None),
        ({"messages": [{"role": "User", "content": "q"}, {"role": "Assistant", "content": "7"}]}, user("q"), None),
    ],
)
def test_row_forms(row, content, answer):
    assert read([row])[0][:2] == (content, answer)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", json.dumps({"prompt": user(" ")}), "line 1 has an empty user message"),
        ("a.jsonl", '{"prompt": "q", "videos": ["a.mp4"]}', "fills the column videos"),
        ("a.jsonl", '{"prompt": "q", "chat_template_kwargs": {"enable_thinking": "maybe"}}', "true or false"),
        ("a.csv", "id,text,target\n1,a,b\n2,question,c\n3,d,e", "line 3 names a prompt column.*--prompt-column"),
        ("a.tsv", 'question\tanswer\n"Hello" she said.\t1', "line 2 .* double those inside it"),
    ],
)
def test_refusals(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(UsageError, match=message):
        read(tmp_path / name)


@pytest.mark.parametrize("off", [False, "false", "False"])
def test_a_rows_own_template_variables(off):
    tokenizer = tiny.tokenizer("{{ 'off' if enable_thinking is false else 'on' }}")
    (row,) = read([{"question": "q", "chat_template_kwargs": {"enable_thinking": off}}])
    for given_by_flag, columns in ((True, row.columns), (off, {})):
        config = load_config({"chat_template_kwargs": {"enable_thinking": given_by_flag}})[0]
        assert Template(config, tokenizer).render(row.content, columns) == "off"


@pytest.mark.parametrize(
    ("line", "wanted"),
    [
        ("out: 20261226_0130", "20261226_0130"),
        ("out: 1.10", "1.10"),
        ("out: 2026-12-26", "2026-12-26"),
        ("steps: 010", 10),
        ("system_prompt: no", "no"),
        ("data: [007, 1:30]", ["007", "1:30"]),
    ],
)
def test_a_settings_type_decides_how_a_recipe_is_read(tmp_path, line, wanted):
    (tmp_path / "r.yaml").write_text(line)
    config, problems = load_config({"config": tmp_path / "r.yaml"})
    assert not problems and getattr(config, line.partition(":")[0]) == wanted


@given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.integers(0, 300), st.integers(0, 40))
def test_a_mixture_keeps_its_shares_from_any_position(weights, position, count):
    sources = [range(100 * number, 100 * number + 7) for number in range(len(weights))]
    stream = Mixture(sources, weights, shuffle=True).take(0, position + count, seed=3)
    assert Mixture(sources, weights, shuffle=True).take(position, count, seed=3) == stream[position:]
    taken = Counter(number // 100 for number in stream)
    assert all(abs(taken[n] - len(stream) * weight / sum(weights)) < 2 for n, weight in enumerate(weights))


def test_rows_from_python_in_a_whole_run(job):
    rows = [{"prompt": "a", "answer": 15511210043330985984000000}, {"prompt": "b", "answer": "2024-03-01"}]

    def exact(solution_str, ground_truth):
        return ground_truth in (15511210043330985984000000, "2024-03-01", 7)

    table = datasets.Dataset.from_list([{"prompt": "c", "answer": 7}])
    run = Run(2, job(data=[rows, table], data_weights=[1, 3], reward=[exact], steps=1, prompts_per_step=8))
    assert Counter(sample["prompt"] for sample in run.rollouts(1)) == {"<s>a": 4, "<s>b": 4, "<s>c": 24}
    assert run.metrics[0]["reward/mean"] == 1
