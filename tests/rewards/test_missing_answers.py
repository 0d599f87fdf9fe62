"""Rows without an answer."""

import pytest

from megarl.config.root_config import Config
from megarl.data.row_checks import RawDataset
from megarl.reward_types import RewardContext, RewardInput, RewardSpec
from megarl.rewards.builtin import built_in_info
from megarl.rewards.custom import CustomReward
from megarl.rewards.validation import missing_columns

FORMS = [
    lambda response, answer: answer is None,
    lambda data_source, solution_str, ground_truth: ground_truth is None,
    lambda completions, answer: [one is None for one in answer],
]


def dataset(folder, name, text):
    (folder / name).write_text(text)
    return RawDataset([str(folder / name)], "train", "--data", Config())


@pytest.mark.parametrize("function", FORMS)
@pytest.mark.parametrize(
    "file",
    [
        ("rows.jsonl", '{"question": "a", "answer": "1"}\n{"question": "b", "answer": null}\n'),
        ("rows.csv", "question,answer\na,1\nb,\n"),
    ],
)
def test_the_users_function_gets_none_where_math_refuses(tmp_path, function, file):
    data = dataset(tmp_path, *file)
    stats = data.validate()
    reward = CustomReward(RewardSpec("mine", function))
    (problem,) = missing_columns([reward.info, built_in_info(RewardSpec("math", "math"))], stats, "--data")
    assert "--reward math needs an answer" in problem
    items = [RewardInput("", answer=row.answer, columns=row.columns) for _, row in data.rows()]
    assert [reward.score([item], RewardContext(columns=tuple(stats.columns)))[0].value for item in items] == [0, 1]


@pytest.mark.parametrize("function", FORMS)
def test_it_is_refused_if_no_row_has_one(tmp_path, function):
    stats = dataset(tmp_path, "rows.csv", "question,result\na,1\n").validate()
    (problem,) = missing_columns([CustomReward(RewardSpec("mine", function)).info], stats, "--data")
    assert "--reward mine needs an answer" in problem
