"""--teacher-prompt-column: how the column is read, its limit, and what is refused."""

import pytest

from megarl.config.data import DataSettings
from megarl.config.loading import load_config
from megarl.data.chat_template import Template
from megarl.data.prompts import DataSet
from megarl.data.row_schemas import RowReader
from megarl.errors import UsageError
from megarl.startup import preflight
from tests.support import tiny
from tests.support.runs import Alone, refusal

TEMPLATE = "{{ mood }}{% for t in tools or [] %}{{ t.function.name }};{% endfor %}"
TEMPLATE += "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}|{% endfor %}"
IMAGE = {"type": "image"}


def prompts_of(path, **settings):
    settings = DataSettings(teacher_prompt_column="hint", **settings)
    data = DataSet([str(path)], "train", "--data", settings)
    return data.tokenized(
        data.validate(), Template(settings, tiny.tokenizer(TEMPLATE)), 131, path.parent / "c", Alone()
    )


def texts(prompts):
    return [tiny.tokenizer().decode(prompt.teacher.ids) for prompt in prompts]


def test_the_column_is_rendered_as_the_prompt_is(tmp_path):
    rows = [
        {"prompt": "a", "hint": "Plain "},
        {"question": "a", "hint": "b", "tools": [{"name": "add"}], "chat_template_kwargs": {"mood": "!"}},
        {"question": "a", "hint": '[{"role": "system", "content": "s"}, {"role": "human", "content": "c"}]'},
    ]
    found = prompts_of(tiny.write_rows(tmp_path / "a.jsonl", rows), chat_template_kwargs={"mood": "?"})
    assert texts(found) == ["<s>Plain ", "!add;u:b|", "?s:s|u:c|"]
    (tmp_path / "a.csv").write_text("prompt,Hint\na,Plain \n")
    assert texts(prompts_of(tmp_path / "a.csv")) == ["<s>Plain "]


def test_overlong_prompts_of_the_teacher_are_counted_or_refused(tmp_path):
    path = tiny.write_rows(tmp_path / "a.jsonl", [{"prompt": "a", "hint": hint} for hint in ("1234", "12345")])
    dropped = prompts_of(path, max_prompt_tokens=5)
    assert (texts(dropped), dropped.overlong, dropped.overlong_for_teacher) == (["<s>1234"], 0, 1)
    cut = prompts_of(path, max_teacher_prompt_tokens=4, overlong_prompts="truncate")
    assert (texts(cut), cut.overlong, cut.overlong_for_teacher) == (["1234", "2345"], 0, 2)
    assert len(prompts_of(path, max_prompt_tokens=2, max_teacher_prompt_tokens=6)) == 2
    with pytest.raises(UsageError, match="line 2, column hint, has 6 tokens, above --max-teacher-prompt-tokens 5"):
        prompts_of(path, max_prompt_tokens=5, overlong_prompts="refuse")
    with pytest.raises(UsageError, match="or the teacher's than --max-teacher-prompt-tokens 3"):
        prompts_of(path, max_teacher_prompt_tokens=3)


def test_the_teacher_gets_the_rows_images_and_no_others():
    def content(hint):
        row = {"prompt": [{"role": "user", "content": [IMAGE | {"image": "a.png"}]}], "hint": hint}
        return RowReader(DataSettings(teacher_prompt_column="hint")).read(row).teacher_content[0]["content"]

    assert content("b") == [IMAGE, {"type": "text", "text": "b"}] == content("b<image>")[::-1]
    assert content([{"role": "user", "content": [IMAGE | {"image": "a.png"}]}]) == [IMAGE]
    with pytest.raises(UsageError, match="has a hint that marks 2 images"):
        content("<image><image>")
    with pytest.raises(UsageError, match="has other images in its hint"):
        content([{"role": "user", "content": [IMAGE | {"image": "b.png"}]}])


@pytest.mark.parametrize("cell", [{}, {"hint": None}, {"hint": ""}, {"hint": " \n"}, {"hint": []}])
def test_a_training_row_without_the_column_is_refused_by_its_place(job, tmp_path, cell):
    data = tiny.write_rows(tmp_path / "a.jsonl", [{"prompt": "a", "hint": "b"}, {"prompt": "a"} | cell])
    error = refusal(job(data=str(data), teacher_prompt_column="hint"))
    assert "a.jsonl, line 2 has nothing in --teacher-prompt-column hint (1 of 2 rows of --data)" in error


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"teacher_prompt_column": "hints"}, "Did you mean hint?"),
        ({"teacher_prompt_column": "answer"}, "line 1 has a answer that is neither text nor a list"),
        ({"agent": "mine.py:run"}, "an --agent writes its own prompts"),
        ({"data": None, "environment": "mine.py:Game"}, "--teacher-prompt-column needs --data"),
        ({"max_teacher_prompt_tokens": 117}, "--max-teacher-prompt-tokens 117 and --max-new-tokens 12 add up to more"),
        ({"teacher_prompt_column": "", "max_teacher_prompt_tokens": 9}, "needs --teacher-prompt-column"),
        ({"eval_data": "train.jsonl", "reward": []}, "an evaluation has nothing to measure"),
        ({"eval_data": "train.jsonl", "keep_best": "eval/teacher/kl"}, "since --keep-best eval/teacher/kl needs it"),
    ],
)
def test_refusals(job, tmp_path, monkeypatch, changes, message):
    monkeypatch.chdir(tmp_path)
    data = tiny.write_rows(tmp_path / "a.jsonl", [{"prompt": "a", "hint": "b", "answer": 1}])
    assert message in refusal(job(**{"data": str(data), "teacher_prompt_column": "hint"} | changes))


def test_a_warning_if_the_policy_would_read_the_teachers_column(job, tmp_path, capfd):
    data = tiny.write_rows(tmp_path / "a.jsonl", [{"question": "a", "prompt": "a, with a hint"}])
    for column in ("", "question"):
        settings = job(data=str(data), reward=[], teacher_prompt_column="prompt", prompt_column=column)
        preflight.check(*load_config(settings), Alone())
        assert ("is the same as the policy's prompt" in capfd.readouterr().err) == (not column)


def test_it_needs_no_reward_and_no_groups():
    given = {"teacher_prompt_column": "hint", "teacher_coef": 0.5, "samples_per_prompt": 1}
    assert not load_config(given, required=("reward",))[1]
