"""megarl's own reward signature, as docs/rewards.md describes it."""

import asyncio
import io
import json
from pathlib import Path

import pytest
from PIL import Image

from megarl.cli import main
from megarl.errors import UsageError
from megarl.reward_types import RewardContext, RewardInput, RewardSpec, Score
from megarl.rewards.custom import FORMS, CustomReward
from tests.support import tiny
from tests.support.runs import Run

EXAMPLES = Path(__file__).parents[2] / "examples" / "rewards"
CHAT = [{"role": "user", "content": "2 + 2?"}]


def load(function, form="auto", **kwargs):
    return CustomReward(RewardSpec("mine", function, form, kwargs=kwargs))


def call(reward, item=None):
    return reward.score([item or RewardInput("4", answer="4")], RewardContext(step=3, max_new_tokens=10))


def arguments_of(item):
    seen = {}
    call(load(lambda response, **others: seen.update(others, response=response)), item)
    return seen


def test_every_argument():
    item = RewardInput("4", [7, 8], stopped=False, prompt=CHAT, answer=4, columns={"level": 2})
    assert arguments_of(item) == {
        "prompt": CHAT,
        "response": "4",
        "answer": 4,
        "row": {"level": 2},
        "messages": [*CHAT, {"role": "assistant", "content": "4"}],
        "response_ids": [7, 8],
        "num_sampled_tokens": 2,
        "max_new_tokens": 10,
        "finish_reason": "length",
        "step": 3,
    }


def test_the_response_has_its_thinking_tags_and_ignores_the_text_flags():
    texts = {"raw_prompt": "q<think>\n", "plain_response": "so4", "tagged_response": "so</think>4"}
    seen = arguments_of(RewardInput("q so4</s>", prompt="q", **texts))
    assert seen["response"] == seen["messages"][-1]["content"] == "<think>so</think>4"


def test_an_episodes_response_is_its_last_turn():
    turns = [{"role": role, "content": text} for role, text in (("assistant", "a"), ("tool", "4"), ("assistant", "b"))]
    seen = arguments_of(
        RewardInput("a4b", [1, 2, 3], True, CHAT, plain_response="b", messages=turns, num_sampled_tokens=2)
    )
    assert (seen["response"], seen["messages"], seen["num_sampled_tokens"]) == ("b", CHAT + turns, 2)


def test_images_are_pillows():
    Image.new("RGB", (5, 3)).save(file := io.BytesIO(), "png")
    reward = load(lambda images: sum(image.width for image in images))
    assert call(reward, RewardInput("", images=(file.getvalue(),))) == [Score(5)]
    assert call(reward) == [Score(0)]


@pytest.mark.parametrize(
    ("result", "score"),
    [(True, Score(1)), (None, Score()), ({"score": 0.5, "tries": 2, "why": "text"}, Score(0.5, {"tries": 2}))],
)
def test_results(result, score):
    assert call(load(lambda response: result)) == [score]


@pytest.mark.parametrize("result", [[1.0], "1", {"reward": 1}, float("nan")])
def test_any_other_result_fails_its_sample(result):
    (score,) = call(load(lambda response: result))
    assert score.value is None and "not a finite number or a dict with a score" in score.error


def test_an_async_class_with_constants():
    class Scaled:
        def __init__(self, scale):
            self.scale = scale

        async def __call__(self, answer, response, bonus):
            return self.scale * (response == answer) + bonus

    reward = load(Scaled, scale=3, bonus=0.5)
    assert reward.info.concurrent and reward.info.needs_answer and not reward.info.batched
    assert asyncio.run(call(reward)) == [Score(3.5)]


@pytest.mark.parametrize(
    ("function", "form"),
    [
        (lambda response, answer: 0, "megarl"),
        (lambda messages, **others: 0, "megarl"),
        (lambda completions, response, answer: 0, "trl"),
        (lambda prompts, messages: 0, "trl"),
        (lambda **columns: 0, "trl"),
        (lambda response, ground_truth: 0, "verl"),
        (lambda solution_str, images: 0, "verl"),
        (type("Plugin", (), {"__call__": lambda self, completions, messages: 0}), "swift"),
    ],
)
def test_other_trainers_forms_are_recognised_first(function, form):
    assert type(load(function).form) is FORMS[form]


@pytest.mark.parametrize(
    ("function", "form", "told"),
    [
        (lambda respons, answer: 0, "auto", "requires respons.*Did you mean response?"),
        (lambda response, level: 0, "auto", r"row\['level'\].*--reward-kwargs"),
        (lambda response, /: 0, "auto", "Remove the /"),
        (lambda x, y: 0, "auto", r"Write it as mine\(response, answer\).*--reward-form"),
        (lambda completions: 0, "megarl", "requires completions"),
    ],
)
def test_a_bad_signature_is_refused_with_its_fix(function, form, told):
    with pytest.raises(UsageError, match=told):
        load(function, form)


def test_the_examples_and_a_function_named_like_a_built_in(tmp_path, capfd):
    (tmp_path / "mine.py").write_text("def countdown(**given): return len(given['row']['reply'])")
    rows = [{"prompt": "q", "answer": 4, "reply": reply} for reply in ("It is 4.", "No")]
    flags = ["score", "--data", str(tiny.write_rows(tmp_path / "rows.jsonl", rows)), "--response-column", "reply"]
    rewards = [f"{EXAMPLES}/basic.py:last_number", f"{EXAMPLES}/verl_style.py", f"{tmp_path}/mine.py:countdown"]
    assert main([*flags, "--json", "--reward", *rewards, "--reward-form", "auto", "auto", "megarl"]) == 0
    assert [json.loads(line)["scores"] for line in capfd.readouterr().out.splitlines()] == [
        {"last_number": 1, "compute_score": 1, "countdown": 8},
        {"last_number": 0, "compute_score": 0, "countdown": 2},
    ]
    tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "q", "reply": "4"}])
    assert main([*flags, "--reward", rewards[0]]) == 2 and "last_number needs an answer" in capfd.readouterr().err


def test_in_a_run(job, tmp_path):
    def mine(response, answer, row, step):
        return {"score": len(response) + answer, "level": row["level"] + step}

    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "q", "answer": 100 * n, "level": 2} for n in range(3)])
    run = Run(1, job(data=str(data), reward=[mine, f"{EXAMPLES}/basic.py:variety"], steps=1, shuffle=False))
    for sample in run.rollouts(1):
        variety = len(set(sample["response_ids"])) / len(sample["response_ids"])
        assert sample["scores"] == {"mine": len(sample["response"]) + 100 * sample["group"], "variety": variety}
    assert run.metrics[0]["reward/mine/level"] == 2
