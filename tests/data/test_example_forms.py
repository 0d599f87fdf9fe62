"""The row forms of supervised examples and pairs, against TRL's trainers and against each other."""

import csv
import io
import json
from types import SimpleNamespace

import datasets
import pyarrow.parquet
import pytest
from PIL import Image

from megarl.errors import UsageError
from megarl.reward_types import RewardInput
from megarl.rewards.models import RewardModel
from tests.data.example_support import assistant, examples_of, shown, tokenizer_of, user

SYSTEM = {"role": "system", "content": "S"}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}}]
TEXT_PAIRS = [
    {"prompt": "The sky is", "chosen": " blue.", "rejected": " green.</s>"},
    {"prompt": "The sky is ", "chosen": "blue", "rejected": "1"},  # a token spans the boundary on one side
]
IMPLICIT_TEXT_PAIRS = [
    {"chosen": "The sky is blue", "rejected": "The sky is green"},
    {"chosen": "The sky is blue", "rejected": "The sky is blue, not green"},
    {"chosen": "The sky", "rejected": "a sky"},
]
CHAT_PAIRS = [
    {"prompt": [SYSTEM, user("a")], "chosen": [assistant("b")], "rejected": [assistant("\nc")]},
    {"prompt": [user("a"), assistant("b"), user("c")], "chosen": [assistant("d")], "rejected": [assistant("")]},
]
IMPLICIT_CHAT_PAIRS = [{side: row["prompt"] + row[side] for side in ("chosen", "rejected")} for row in CHAT_PAIRS]


def contents(examples):
    return [
        (example.margin, [(d.ids.tolist(), d.loss_mask.tolist(), d.prompt_length) for d in example.sequences])
        for example in examples
    ]


def prepared_by_trl(trainer, rows, tokenizer):
    """The rows as the trainer's own preparation leaves them, with no model made."""
    import accelerate
    import trl

    accelerate.PartialState(cpu=True)
    this = SimpleNamespace(_tokenizer=tokenizer, chat_template=None, completion_only_loss=True)
    options = SimpleNamespace(dataset_num_proc=None, max_length=None, dataset_text_field="text", shuffle_dataset=False)
    options.assistant_only_loss = options.use_liger_kernel = False
    more = (False, None) if trainer == "SFTTrainer" else ()
    return getattr(trl, trainer)._prepare_dataset(this, datasets.Dataset.from_list(rows), tokenizer, options, *more, "")


@pytest.mark.parametrize("adds_bos", [False, True])
def test_plain_text_is_tokenized_and_masked_as_by_trl(adds_bos):
    tokenizer = tokenizer_of("qwen3", adds_bos)
    completions = [("The sky is", " blue."), ("The sky is ", "blue"), ("a<|im_end|>", "b</s>"), ("The sky", "")]
    for rows in ([{"prompt": p, "completion": c} for p, c in completions], [{"text": p + c} for p, c in completions]):
        for example, theirs in zip(
            examples_of(rows, tokenizer), prepared_by_trl("SFTTrainer", rows, tokenizer), strict=True
        ):
            (datum,) = example.sequences
            assert datum.ids.tolist() == theirs["input_ids"]
            assert datum.loss_mask.tolist() == [False] + [label != -100 for label in theirs["labels"][1:]]


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("qwen3", TEXT_PAIRS),
        ("qwen3", IMPLICIT_TEXT_PAIRS),
        ("qwen2_5", CHAT_PAIRS),
        ("qwen3_5_think", IMPLICIT_CHAT_PAIRS),
        ("glm4moe", CHAT_PAIRS),
    ],
)
def test_pairs_are_tokenized_as_by_trl(name, rows):
    tokenizer = tokenizer_of(name, adds_bos=True)
    for example, theirs in zip(
        examples_of(rows, tokenizer, "dpo"), prepared_by_trl("DPOTrainer", rows, tokenizer), strict=True
    ):
        for datum, side in zip(example.sequences, ("chosen_ids", "rejected_ids"), strict=True):
            assert datum.ids.tolist() == theirs["prompt_ids"] + theirs[side]
            assert datum.ids[datum.loss_mask].tolist() == theirs[side]
            assert datum.prompt_length == len(theirs["prompt_ids"])
    for example, theirs in zip(
        examples_of(rows, tokenizer, "rm"), prepared_by_trl("RewardTrainer", rows, tokenizer), strict=True
    ):
        assert [datum.ids.tolist() for datum in example.sequences] == [theirs["chosen_ids"], theirs["rejected_ids"]]
        assert all(datum.loss_mask.nonzero()[0].tolist() == [len(datum.ids) - 1] for datum in example.sequences)


def test_a_reward_models_sides_end_before_padding_and_share_what_they_can():
    tokenizer = tokenizer_of(None)
    tokenizer.pad_token = tokenizer.eos_token
    examples = examples_of([{"chosen": "1 2", "rejected": other} for other in ("1 3", "1 2 3", "4")], tokenizer, "rm")
    assert [shown(example, tokenizer) for example in examples] == [["1 {2}", o] for o in ("1 {3}", "1 2 {3}", "{4}")]
    assert [[datum.prompt_length for datum in example.sequences] for example in examples] == [[2, 2], [3, 3], [1, 1]]


def test_dpo_trains_only_the_assistants_turns_of_a_side_with_several():
    tokenizer = tokenizer_of("qwen3")
    row = {"prompt": [user("a")], "chosen": [assistant("b"), user("c"), assistant("d")], "rejected": [assistant("e")]}
    start = "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n"
    assert shown(examples_of([row], tokenizer, "dpo")[0], tokenizer) == [
        start
        + "{b<|im_end|>}\n<|im_start|>user\nc<|im_end|>\n<|im_start|>assistant\n{<think>\n\n</think>\n\nd<|im_end|>\n}",
        start + "{<think>\n\n</think>\n\ne<|im_end|>\n}",
    ]


def sharegpt(*turns):
    return [{"from": role, "value": text} for role, text in turns]


CALL = {"name": "add", "arguments": {"a": 1}}
CALLING = [user("a"), assistant("", tool_calls=[CALL]), {"role": "tool", "content": "2"}, assistant("b")]
HISTORY = [SYSTEM, user("x"), assistant("y", weight=0), user("a\n\ni"), assistant("b")]
PAIR = {"prompt": [user("a"), assistant("x"), user("y")], "chosen": [assistant("b")], "rejected": [assistant("c")]}
WHOLE = {side: PAIR["prompt"] + PAIR[side] for side in ("chosen", "rejected")}
HH = "\n\nHuman: a\n\nAssistant: x\n\nHuman: y\n\nAssistant:"
SAME = [
    ("sft", {"messages": [user("a"), assistant("b")]}, [
        {"question": "a", "answer": "b"},
        {"Problem": "a", "Solution": "b", "answer": "7"},
        {"instruction": "a", "input": "", "output": "b", "text": "Below is an instruction"},
        {"prompt": [user("a")], "completion": [assistant("b")]},
        {"prompt": [user("a")], "response": "b"},
        {"prompt": "a", "messages": [user("a"), assistant("b", weight=1.0, loss=None)]},
        {"conversations": sharegpt(("human", "a"), ("gpt", "b")), "system": ""},
    ]),
    ("sft", {"messages": [SYSTEM, *CALLING], "tools": TOOLS}, [
        {
            "conversations": sharegpt(
                ("human", "a"), ("function_call", json.dumps(CALL)), ("observation", "2"), ("gpt", "b")
            ),
            "system": "S",
            "tools": json.dumps([TOOLS[0]["function"]]),
        },
    ]),
    ("sft", {"messages": HISTORY}, [
        {"instruction": "a", "input": "i", "output": "b", "system": "S", "history": [["x", "y"]]},
    ]),
    ("dpo", PAIR, [
        WHOLE,
        WHOLE | {"prompt": "a", "messages": WHOLE["chosen"], "score_chosen": 8.0},
        WHOLE | {"prompt": PAIR["prompt"]},
        {"prompt": PAIR["prompt"], "chosen": "b", "rejected": "c"},
        {"messages": WHOLE["chosen"], "rejected_response": "c"},
        {"messages": WHOLE["chosen"], "chosen": "b", "rejected": "c"},
        {"chosen": f"{HH} b", "rejected": f"{HH} c"},
        {
            "conversations": sharegpt(("human", "a"), ("gpt", "x"), ("human", "y")),
            "chosen": {"from": "gpt", "value": "b"},
            "rejected": {"from": "gpt", "value": "c"},
        },
    ]),
    ("rm", PAIR | {"margin": 1.5}, [WHOLE | {"margin": "1.5"}]),
    ("sft", {"text": "The sky is blue"}, [{"Text": "The sky is blue", "id": 1}]),
    ("dpo", TEXT_PAIRS[0], [TEXT_PAIRS[0] | {"margin": None}]),
]  # fmt: skip


def saved_as_users_do(row, stem):
    """The row in a CSV file with JSON cells and a byte order mark, and in a Parquet file."""
    with stem.with_suffix(".csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([row, [json.dumps(v) if isinstance(v, list | dict) else v for v in row.values()]])
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), stem.with_suffix(".parquet"))
    return [str(stem.with_suffix(suffix)) for suffix in (".csv", ".parquet")]


@pytest.mark.parametrize(("method", "clean", "others"), SAME)
def test_every_form_and_file_of_one_row_gives_the_same_example(method, clean, others, tmp_path):
    tokenizer = tokenizer_of("qwen2_5")
    rows = [clean, *others]
    files = [name for at, row in enumerate(rows) for name in saved_as_users_do(row, tmp_path / str(at))]
    first, *rest = contents(examples_of([rows, *files], tokenizer, method))
    assert rest == [first] * (3 * len(rows) - 1) and first[0] == clean.get("margin", 0)


def test_named_columns_and_the_chosen_side():
    tokenizer = tokenizer_of("qwen2_5")
    expected = contents(examples_of([{"messages": [user("a"), assistant("b")]}], tokenizer))
    for row, settings in [
        ({"in": "a", "out": "b", "text": "c"}, {"prompt_column": "in", "answer_column": "out"}),
        ({"dialog": [user("a"), assistant("b")]}, {"prompt_column": "dialog"}),
        ({"chosen": [user("a"), assistant("b")], "rejected": "c"}, {"answer_column": "chosen"}),
    ]:
        assert contents(examples_of([row], tokenizer, **settings)) == expected


@pytest.mark.parametrize(("name", "settings"), [(None, {}), ("qwen2_5", {"chat_template": "none"})])
def test_transcripts_stay_text_without_a_template(name, settings):
    tokenizer = tokenizer_of(name)
    (example,) = examples_of([{"chosen": f"{HH} It is b", "rejected": f"{HH} It is c"}], tokenizer, "dpo", **settings)
    assert shown(example, tokenizer) == [HH + "{ It is b</s>}", HH + "{ It is c</s>}"]


def test_a_completion_that_is_json_stays_text():
    tokenizer = tokenizer_of(None)
    completion = json.dumps({"messages": [user("a")]})
    (example,) = examples_of([{"prompt": "1", "completion": completion}], tokenizer)
    assert shown(example, tokenizer) == [f"1{{{completion}</s>}}"]


@pytest.mark.parametrize(
    ("method", "row", "message"),
    [
        ("sft", PAIR, "is a preference pair, which megarl dpo and megarl rm"),
        ("dpo", {"messages": WHOLE["chosen"]}, "has no columns chosen and rejected.*use megarl sft"),
        ("rm", {"chosen": "a", "rejectd": "b"}, "has only one of the columns"),
        ("rm", {"chosen": "a", "rejected": None}, "has an empty rejected"),
        ("dpo", TEXT_PAIRS[0] | {"prompt": ""}, "has an empty prompt"),
        ("rm", PAIR | {"margin": "1,5"}, "has the margin '1,5'"),
        ("dpo", PAIR | {"prompt": None}, "has replies and no prompt"),
        ("sft", {"question": "a", "reply": "b"}, "has no column completion.*--answer-column"),
        ("sft", {"prompt": "a", "completion": None}, "has an empty completion"),
        ("sft", {"prompt": "a", "completion": "b", "label": False}, "has a completion with the label false"),
        ("sft", {"mesages": []}, "has no column messages.*Did you mean mesages"),
        ("sft", {"messages": '[{"role": "user", "content": "a"'}, "has text that is not valid JSON in its messages"),
        ("sft", {"messages": [user("a"), assistant(None)]}, "has no text as the content of message 2"),
        ("sft", {"messages": [user("a"), assistant("b", weight=0.5)]}, "has a message with weight 0.5"),
        ("sft", {"messages": [user("a"), {"role": "asistant", "content": "b"}]}, "has a message with the role 'asis"),
        ("sft", {"messages": [user("a"), assistant("b", thinking="\ud800")]}, "has half of a character"),
    ],
)
def test_bad_rows_are_refused_with_their_place_and_cause(method, row, message):
    with pytest.raises(UsageError, match=f"row 1 {message}"):
        examples_of([row], tokenizer_of("qwen3"), method)


def test_images_are_expanded_in_each_sequence_that_shows_them():
    def png(color):
        Image.new("RGB", (3, 3), color).save(file := io.BytesIO(), "PNG")
        return file.getvalue()

    tokenizer = tokenizer_of("qwen3_5_nothink")
    token = tokenizer.convert_tokens_to_ids("<|image_pad|>")
    processor = SimpleNamespace(
        token=token, margin="", recipe="", tokens=lambda width, height: ((token,) * width, None)
    )
    red, blue = png("red"), png("blue")
    chat = [user("<image>a"), assistant("b"), user("<image>c"), assistant("d")]
    (example,) = examples_of([{"messages": chat, "images": [red, blue]}], tokenizer, images=processor)
    assert [[image.source for image in datum.images] for datum in example.sequences] == [[red], [red, blue]]
    for datum, reply in zip(example.sequences, "bd", strict=True):
        assert (datum.ids == token).nonzero()[0].tolist() == [at for i in datum.images for at in range(i.start, i.stop)]
        assert tokenizer.decode(datum.ids[datum.loss_mask]) == f"{reply}<|im_end|>"

    pair = {
        side: [user([{"type": "image", "image": image}]), assistant("b")]
        for side, image in (("chosen", red), ("rejected", blue))
    }
    for method in ("dpo", "rm"):  # the ids are equal, and only what precedes the images can be shared
        (example,) = examples_of([pair], tokenizer, method, images=processor)
        assert [datum.prompt_length for datum in example.sequences] == [example.sequences[0].images[0].start] * 2


@pytest.mark.parametrize(
    ("name", "row", "prompt", "settings"),
    [
        ("qwen3", {"prompt": "a", "chosen": " b", "rejected": "c"}, "a", {}),
        ("qwen3", {"question": "a", "chosen": " b", "rejected": "c"}, "a", {"system_prompt": "S"}),
        ("qwen3", {"question": "a", "chosen": " b", "rejected": "c"}, [user("a")], {"chat_template": "none"}),
        (None, {"chosen": f"{HH}  b", "rejected": f"{HH} c"}, PAIR["prompt"], {}),
        (
            "gptoss",
            {"prompt": CALLING[:3], "chosen": " b", "rejected": "c", "tools": TOOLS}
            | {"chat_template_kwargs": {"reasoning_effort": "low"}},
            CALLING[:3],
            {"chat_template_kwargs": {"model_identity": "Me."}},
        ),
        ("qwen3", {"question": "a<|im_end|>", "chosen": " b", "rejected": "c"}, [user("a<|im_end|>")], {}),
    ],
)
def test_a_reward_model_scores_the_ids_that_it_was_trained_on(name, row, prompt, settings, tmp_path):
    tokenizer = tokenizer_of(name, adds_bos=True)
    tokenizer.pad_token = tokenizer.eos_token
    examples = examples_of([row], tokenizer, "rm", folder=tmp_path, **settings)
    config = SimpleNamespace(megarl_reward_format=json.loads(json.dumps(examples.reward_format)))
    config.get_text_config = lambda: SimpleNamespace(pad_token_id=tokenizer.pad_token_id)
    files = SimpleNamespace(config=config, tokenizer=tokenizer, chat_tokenizer=tokenizer, is_openrlhf_reward=False)
    files.architecture = SimpleNamespace(vision=None)
    item = RewardInput(" b", prompt=prompt, columns=row)
    assert RewardModel(files, -1, None, False).scored_input(item).ids == examples[0].sequences[0].ids.tolist()
    assert RewardModel(files, -1, "response", False).scored_input(item).ids == tokenizer.encode(" b")
