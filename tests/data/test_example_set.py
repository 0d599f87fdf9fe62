"""A tokenized set of examples: what is dropped, its cache across ranks, its order and its display."""

import random
import subprocess
import sys
import tracemalloc
from collections import Counter

import pyarrow.parquet
import pytest

from megarl.data import example_store
from megarl.data.arrow_rows import parquet_rows
from megarl.data.example_display import marked
from megarl.data.example_tokenizer import ExampleTokenizer
from megarl.data.prompt_order import ComputedEpochs
from megarl.errors import UsageError
from tests.data.example_support import assistant, examples_of, tokenizer_of, user
from tests.support import tiny
from tests.support.ranks import on_ranks, rank_group


def test_rows_are_dropped_whole_and_counted(tmp_path):
    rows = [{"text": "x" * 8}, {"text": "x" * 9}, {"text": " "}, {"text": "x" * 9999}, {"messages": [user("a")]}]
    rows += [{"messages": [user("a"), reply]} for reply in (assistant("b", loss=False), assistant(""), assistant("b"))]
    examples = examples_of(rows, tiny.tokenizer(), max_tokens=10, folder=tmp_path)
    assert [(example.row, len(example.sequences[0].ids)) for example in examples] == [(0, 10), (7, 9)]
    assert examples.dropped == {"they are longer than --max-tokens 10": 2, "they have nothing to train on": 4}


@pytest.mark.parametrize("method", ["dpo", "rm"])
def test_a_set_with_nothing_left_names_the_causes(method):
    rows = [{"chosen": "ab", "rejected": "ab</s>"}, {"chosen": "ab", "rejected": "a" * 99}]
    with pytest.raises(UsageError, match="--max-tokens 10, or their .* are identical. Raise --max-tokens"):
        examples_of(rows, tiny.tokenizer(), method, max_tokens=10)
    with pytest.raises(UsageError, match="All rows in --data <list of 2 rows>"):
        examples_of([[{"chosen": "a", "rejected": "b"}], rows], tiny.tokenizer(), method, 10, data_weights=[1, 1])


def test_ranks_tokenize_a_share_each_once_and_give_the_examples_of_one_rank(tmp_path):
    rows = [{"text": f"{number}" + "x" * 20 * (number % 3 == 1)} for number in range(23)]
    files = [str(tiny.write_rows(tmp_path / f"{at}.jsonl", part)) for at, part in enumerate((rows[:9], rows[9:]))]

    def described(folder, ranks=None, max_tokens=10):
        examples = examples_of(files, tiny.tokenizer(), "sft", max_tokens, folder, ranks, data_weights=[3, 1])
        found = [(example.row, example.sequences[0].ids.tolist()) for example in examples]
        return examples.key, examples.dropped, examples.order.take(0, 24, seed=1), found

    def on_rank():
        calls = []
        sequences = ExampleTokenizer.sequences
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(example_store, "_JOINED_ROWS", 4)
            patch.setattr(ExampleTokenizer, "sequences", lambda *call: calls.append(1) or sequences(*call))
            return [described(tmp_path / "shared", rank_group()) for _ in range(2)], len(calls)

    key, _, order, found = alone = described(tmp_path / "alone")
    assert on_ranks(2, on_rank) == [([alone] * 2, 12), ([alone] * 2, 11)]
    assert [row for row, _ in found] == [number for number in range(23) if number % 3 != 1]
    assert Counter(number for number in order if number < 6) == dict.fromkeys(range(6), 3)
    assert described(tmp_path / "alone", max_tokens=11)[0] == key != described(tmp_path / "alone", max_tokens=99)[0]


def test_a_computed_order_has_every_number_once_in_an_epoch():
    draw = random.Random(0)
    for size in (1, 2, 15, 16, 17, *draw.sample(range(18, 300), 5)):
        order = ComputedEpochs(range(5, 5 + size), shuffle=True)
        epochs = [order.take(epoch * size, size, seed) for epoch, seed in ((0, 0), (1, 0), (0, 1))]
        assert all(sorted(epoch) == list(order.numbers) for epoch in epochs)
        assert size < 15 or len({*map(tuple, epochs), tuple(order.numbers)}) == 4


def test_a_computed_order_is_spread_evenly_and_takes_no_memory():
    tracemalloc.start()
    taken = ComputedEpochs(range(10**7), shuffle=True).take(0, 500, seed=0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000 and all(70 < Counter(n // 2_000_000 for n in taken)[fifth] < 130 for fifth in range(5))


def test_an_example_is_shown_short_and_safe():
    tokenizer = tokenizer_of("qwen2_5")
    chat = [
        message(f"\x1b[2J{number}" + "x" * 600 * (number == 0)) for number in range(9) for message in (user, assistant)
    ]
    text = marked(examples_of([{"messages": chat}], tokenizer)[0], tokenizer)
    assert (
        "  | [[[\\x1b[2J8<|im_end|>]]]" in text and "\x1b" not in text and "2J4" not in text and "x" * 300 not in text
    )


def test_limits_are_checked_without_torch(tmp_path):
    deep = tmp_path / "deep.jsonl"
    deep.write_text('{"chosen": ' + "[" * 300 + "]" * 300 + "}\n")
    code = f"""
import sys
sys.modules["torch"] = sys.modules["transformers"] = None
from megarl.data.example_set import ExampleSet
from megarl.config.data import DataSettings
ExampleSet([{str(deep)!r}], "", "--data", DataSettings(), "dpo", 9).check_limits()
"""
    assert "deep.jsonl, line 1" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr


def test_a_parquet_file_is_not_held_in_memory(tmp_path):
    draw = random.Random(0)
    path = tmp_path / "rows.parquet"
    pyarrow.parquet.write_table(pyarrow.table({"text": [draw.randbytes(400).hex() for _ in range(40_000)]}), path)
    before = pyarrow.total_allocated_bytes()
    assert max(pyarrow.total_allocated_bytes() for _ in parquet_rows(path, "")) - before < path.stat().st_size / 2
