"""`megarl score`, and through it each form of reward, from files written as its trainer's users write them."""

import json
import threading
import time

import pytest

from megarl.cli import main
from megarl.rewards.judge import verdict
from tests.support import tiny
from tests.support.servers import completion, serving

ROWS = [
    {"question": "2 + 2?", "answer": "4", "reply": "It is \\boxed{4}.", "data_source": "a", "extra_info": {"n": 1}},
    {"question": "3 + 2?", "answer": "5", "reply": "\\boxed{6}", "data_source": "b", "extra_info": {"n": 2}},
]
FILES = {
    "project/rewards/main.py": """
from helpers import DOUBLE
from . import math as own_math
from ..shared import TRIPLE
import math

def neighbours(completions, **kwargs):
    print("a reward's own output")
    return [DOUBLE * TRIPLE * own_math.ONE * math.floor(1.5)] * len(completions)
""",
    "project/rewards/helpers.py": "DOUBLE = 2",
    "project/rewards/math.py": "ONE = 1",
    "project/shared.py": "TRIPLE = 3",
    "package/__init__.py": "",
    "package/helpers.py": "SEVEN = 7",
    "package/inner.py": """
from package.helpers import SEVEN
from .helpers import SEVEN as AGAIN

def compute_score(data_source, solution_str, ground_truth, extra_info=None, bonus=0):
    return SEVEN + AGAIN + bonus
""",
    "plugin.py": """
import asyncio
from typing import List

from swift.infer_engine import RequestConfig, TransformersEngine
from swift.infer_engine.protocol import ChatCompletionResponse
from swift.llm import PtEngine, Template, to_device
from swift.plugin.multi_turn import MultiTurnScheduler, multi_turns
from swift.rewards import ORM, AsyncORM, orms, rm_plugins
from swift.rewards.rm_plugin import DefaultRMPlugin
from swift.utils import get_logger

logger = get_logger()

class Soft(ORM):
    def __init__(self, args=None, **kwargs):
        super().__init__(args)
        self.limit = args.max_completion_length - args.soft_cache_length

    def __call__(self, completions, **kwargs) -> List[float]:
        return [self.limit - len(text) for text in completions]

class Later(AsyncORM):
    async def __call__(self, completions, answer, **kwargs):
        await asyncio.sleep(0)
        return [int(one) + self.args.num_generations for one in answer]

class Unused(DefaultRMPlugin):
    pass

class Scheduler(MultiTurnScheduler):
    def step(self, response: ChatCompletionResponse | None): ...

orms["soft"], orms["later"] = Soft, Later
rm_plugins["unused"], multi_turns["own"] = Unused, Scheduler
""",
    "verl_forms.py": """
def batch(data_sources, solution_strs, ground_truths, extra_infos, scale, **kwargs):
    rows = zip(data_sources, solution_strs, ground_truths, extra_infos)
    return [{"score": scale * (len(source) + (truth in text) + extra["n"])} for source, text, truth, extra in rows]

def short(model_output: str, ground_truth: str, timeout_score: float = 0) -> bool:
    return ground_truth in model_output
""",
}


@pytest.fixture
def score(tmp_path, capfd):
    def run(*flags, rows=ROWS, code=0):
        data = tiny.write_rows(tmp_path / "rows.jsonl", rows)
        words = [json.dumps(flag) if isinstance(flag, dict) else str(flag) for flag in flags]
        found = main(["score", "--data", str(data), *words])
        out, error = capfd.readouterr()
        assert found == code, out + error
        return ([json.loads(line) for line in out.splitlines()] if "--json" in flags else out), error

    return run


def test_references_and_columns(score):
    assert [(row["reward"], row["scores"]) for row in score("--reward", "math", "--json")[0]] == [(1, {"math": 1})] * 2
    table, _ = score("--reward", "math", "format", "--response-column", "reply")
    assert table.splitlines()[1].split() == ["math", "2", "0", "0.500", "0.000", "1.000"] and "line 2" in table
    error = score("--reward", "length", "--response-column", "replies", "--reward-kwargs", {"lenght": {}}, code=2)[1]
    assert all(text in error for text in ("Give --model", "Did you mean reply?", "Did you mean length?"))


def test_each_trainers_forms(score, tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    names = ["project/rewards/main.py:neighbours", "package/inner.py", "plugin.py:soft", "plugin.py:later"]
    rewards = [f"{tmp_path}/{name}" for name in [*names, "verl_forms.py:batch", "verl_forms.py:short"]]
    kwargs = {"compute_score": {"bonus": 0.5}, "soft": {"soft_cache_length": 24}, "batch": {"scale": 10}}
    rows, error = score("--reward", *rewards, "--reward-kwargs", kwargs, "--response-column", "reply", "--json")
    assert [row["scores"] for row in rows] == [
        {"neighbours": 6, "compute_score": 14.5, "soft": 984, "later": 12, "batch": 30, "short": 1},
        {"neighbours": 6, "compute_score": 14.5, "soft": 991, "later": 13, "batch": 30, "short": 0},
    ]
    assert "a reward's own output" in error
    error = score("--reward", *rewards[1:], "--reward-kwargs", {"compute_score": {"bonos": 1}}, code=2)[1]
    assert all(text in error for text in ("Did you mean bonus?", "args has no soft_cache_length", "requires scale"))


def test_a_name_in_a_lazily_loaded_module(score):
    rows, _ = score("--reward", "trl.rewards:accuracy_reward", "--response-column", "reply", "--json")
    assert [row["reward"] for row in rows] == [1, 0]


def test_a_judges_failures_cost_only_their_samples(score, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up-key")
    (tmp_path / "rubric.txt").write_text("\ufeffBe strict.")
    lock, over, seen = threading.Lock(), threading.Event(), {"now": 0, "most": 0, "once": 0}

    def judge(request, body):
        assert request.headers["Authorization"] == "Bearer made-up-key"
        if request.path == "/v1/models":
            return 200, {"data": [{"id": "only"}]}
        assert body["model"] == "only" and body["messages"][0]["content"].startswith("Be strict.")
        act = json.loads(body["messages"][1]["content"])["response"]
        seen["once"] += act == "once"
        if act == "busy" or (act == "once" and seen["once"] == 1):
            return 429, {"error": "made-up-key is over its limit"}
        if act == "hang":
            over.wait(60)
        if act.isdigit():
            with lock:
                seen["now"] += 1
                seen["most"] = max(seen["most"], seen["now"])
            time.sleep(0.3)
            seen["now"] -= 1
        bad = {"nonsense": completion("I like 3 of them"), "empty": (200, b""), "null": completion(None)}
        bad |= {"shape": (200, {"choices": []}), "high": completion("Score: 1000")}
        return bad.get(act) or completion(f"Fine.\n**Score:** {act if act.isdigit() else 1}")

    acts = ["busy", "hang", "nonsense", "empty", "null", "shape", "high", "once", *map(str, range(24))]
    kwargs = {"judge": {"rubric": str(tmp_path / "rubric.txt"), "highest": 100}}
    with serving(judge) as address:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{address}/v1")
        flags = ["--reward", f"judge:{address}/v1", "--reward-kwargs", kwargs, "--reward-timeout", 10, "--json"]
        rows, error = score(
            *flags, "--reward-concurrency", 12, rows=[{"prompt": "q", "answer": act} for act in acts], code=1
        )
        over.set()
    assert [row["reward"] for row in rows] == [None] * 7 + [1, *range(24)]
    assert 2 < seen["most"] <= 12 and "failed on 7 rows" in error and "made-up-key" not in error


@pytest.mark.parametrize(
    ("reply", "number"),
    [
        ("0.5", 0.5),
        ("Good.\nScore: 7/10", 7),
        ('```json\n{"reason": "ok", "score": -2}\n```', -2),
        ("Rating: [[8]]", 8),
        ("<think>Score: 9</think>The score is 3.", 3),
        ('The response says "Score: 10", and is wrong.\nScore: 0', 0),
        ('The response says "Score: 10" and is wrong.', None),
        ("<think>Score: 9", None),
        ("3 things are wrong", None),
        ("Score: NaN", None),
    ],
)
def test_a_verdict(reply, number):
    assert verdict(reply) == number


def test_a_recipe_with_no_rewards_is_refused(tmp_path, capsys):
    data = tiny.write_rows(tmp_path / "rows.jsonl", ROWS)
    (tmp_path / "recipe.yaml").write_text(f"method: sft\ndata: {data}")
    assert main(["score", "--config", str(tmp_path / "recipe.yaml")]) == 2
    assert "the method sft has none" in capsys.readouterr().err
