"""Whole multi-turn runs, against a plain replay of what they saved."""

import subprocess
import sys

import psutil
import pytest
import transformers

from tests.support import episodes, tiny
from tests.support.episodes import call
from tests.support.ranks import ROOT
from tests.support.runs import Run, assert_identical, lines, refusal

CALLS = (
    [call("add", a=a, b=1) for a in range(6)] + [call("look", key=key) for key in "xyz"] + [call("no"), "<tool_call>"]
)

TRL_TOOLS = """
import asyncio

async def add(a: int, b: int) -> int:
    '''Adds.

    Args:
        a: One.
        b: The other.
    '''
    await asyncio.sleep(a / 50)
    return 6 // a + b
"""
VERL_TOOL = """
from verl.tools.base_tool import BaseTool
from verl.tools.schemas import OpenAIFunctionToolSchema, ToolResponse
from verl.utils.rollout_trace import rollout_trace_op

class Look(BaseTool):
    def __init__(self, config: dict, tool_schema: OpenAIFunctionToolSchema):
        super().__init__(config, tool_schema)
        self.kept = {}

    async def create(self, instance_id=None, **kwargs):
        self.kept["id"] = kwargs["create_kwargs"]["secret"]
        return "id", ToolResponse()

    @rollout_trace_op
    async def execute(self, instance_id, parameters, **kwargs):
        return ToolResponse(text=f"{self.config['says']}{self.kept[instance_id]}<end>"), 0.25, {}
"""
VERL_YAML = """
tools:
  - class_name: verl_kit.look.Look
    config: {type: native, says: "s="}
    tool_schema:
      type: function
      function: {name: look, description: Looks., parameters: {type: object, properties: {key: {type: string}}}}
"""
REWARDS = """
def by_turns(completions, **kwargs):
    assert all(c[0]["role"] == c[-1]["role"] == "assistant" for c in completions)
    return [len(c) + len(c[-1]["content"]) / 10 for c in completions]

def compute_score(data_source, solution_str, ground_truth, extra_info):
    return sum(extra_info["tool_rewards"])

def by_environment(environments, **kwargs):
    return [environment.double() for environment in environments]
"""
GAME = """
import pathlib, random, uuid

class Game:
    def reset(self, log, **row):
        self.file = pathlib.Path(log) / uuid.uuid4().hex
        self.file.write_text("open")
        return f" {random.randrange(3)}<end>", {}

    async def step(self, reply):
        return f"n={len(reply)}", len(reply) % 3 / 2, False, len(reply) % 5 == 0, {}

    def close(self):
        self.file.write_text("closed")
"""
COUNTER = """
import threading

class Counter:
    def reset(self, **kwargs) -> str | None:
        self.total, self.lock = 0, threading.Lock()
        return "Count."

    def add(self, a: int, b: int) -> int:
        '''Adds to the total.

        Args:
            a: One.
            b: The other.
        '''
        self.total += a + b
        return self.total

    def double(self) -> int:
        '''Twice the total.'''
        return 2 * self.total

    def get_reward(self):
        return self.total / 10
"""
AGENT = """
import openai

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}]

async def run(row, base_url, api_key):
    try:
        openai.OpenAI(base_url=base_url, api_key="another").models.list()
        raise RuntimeError("any key will do")
    except openai.AuthenticationError:
        pass
    client, chat = openai.AsyncOpenAI(base_url=base_url, api_key=api_key), [{"role": "user", "content": "Go"}]
    first = await client.chat.completions.create(model="m", messages=chat, tools=TOOLS, max_tokens=8, stop=["Z"])
    chat.append(first.choices[0].message)
    for one in chat[-1].tool_calls or []:
        chat.append({"role": "tool", "tool_call_id": one.id, "content": one.function.arguments[:7]})
    chat.append({"role": "user", "content": [{"type": "text", "text": "On"}]})
    stream = await client.chat.completions.create(model="m", messages=chat, tools=TOOLS, max_tokens=8, stream=True)
    text = "".join([chunk.choices[0].delta.content or "" async for chunk in stream])
    if len(text) % 2:
        await client.chat.completions.create(model="m", messages=[{"role": "user", "content": "Anew"}], max_tokens=8)
    return len(text) / 10
"""
HOSTILE = """
import os, signal, subprocess, time

HUGE = "x" * 50_000_000

def add(a: int, b: int) -> str:
    '''Misbehaves.

    Args:
        a: How.
        b: Unused.
    '''
    subprocess.Popen(["sleep", "MARK"], start_new_session=True)
    if a == 0:
        time.sleep(600)
    if a == 1:
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        time.sleep(600)
    if a == 2:
        os.killpg(0, signal.SIGKILL)
    if a == 3:
        os._exit(3)
    if a == 4:
        while True:
            print("flood" * 10000)
    return HUGE
"""
FILES = {"tools.py": TRL_TOOLS, "verl_kit/look.py": VERL_TOOL, "tools.yaml": VERL_YAML, "rewards.py": REWARDS}
FILES |= {"game.py": GAME, "counter.py": COUNTER, "agent.py": AGENT}


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    return episodes.save(tmp_path_factory.mktemp("caller"), CALLS)


@pytest.fixture
def settings(caller, tmp_path):
    for folder in ("verl_kit", "log"):
        (tmp_path / folder).mkdir()
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    extra = [{"tools_kwargs": {"look": {"create_kwargs": {"secret": number}}}} for number in range(8)]
    rows = [
        {"prompt": f"Q{n}", "answer": n, "extra_info": e, "log": str(tmp_path / "log")} for n, e in enumerate(extra)
    ]
    data = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    base = {"model": str(caller), "data": str(data), "out": str(tmp_path / "run"), "save_rollouts": True, "steps": 2}
    base |= {"prompts_per_step": 3, "samples_per_prompt": 4, "max_prompt_tokens": 40, "max_new_tokens": 120}
    return base | {"lr": 1e-3, "temperature": 0.9, "dtype": "float32"}


def observed(row, tokenizer):
    return tokenizer.decode([i for i, chosen in zip(row["response_ids"], row["loss_mask"], strict=True) if not chosen])


def test_grpo_with_trl_and_verl_tools_at_tp2_pp2(settings, tmp_path):
    rewards = [f"{tmp_path}/rewards.py:by_turns", f"{tmp_path}/rewards.py"]
    settings |= {"tools": [f"{tmp_path}/tools.py", f"{tmp_path}/tools.yaml"], "reward": rewards, "kl_coef": 0.1}
    held_out = tiny.write_rows(tmp_path / "held_out.jsonl", lines(tmp_path / "rows.jsonl")[:1])
    run = Run(4, settings | {"tp": 2, "pp": 2, "rollout_tp": 4, "max_turns": 3, "eval_data": str(held_out)})
    run.assert_matches_the_oracle()
    tokenizer = transformers.AutoTokenizer.from_pretrained(settings["model"])
    rows = run.rollouts(1) + run.rollouts(2)
    for row in rows:
        results = [message for message in row["messages"] if message["role"] == "tool"]
        assert all(f"t:{message['content']}<end>\n" in observed(row, tokenizer) for message in results)
        assert all(m["content"] == f"s={row['answer']}<end>" for m in results if m["name"] == "look")
        assert row["scores"]["compute_score"] >= 0.25 * sum(message["name"] == "look" for message in results)
        assert sum(message["role"] == "assistant" for message in row["messages"]) <= 3
        assert tokenizer.decode(row["prompt_ids"]).startswith("<s>add;look;u:Q")
    assert any("s=" in observed(row, tokenizer) for row in rows)
    first = run.metrics[1]
    assert first["turns/mean"] > 1.2 and first["tools/add/calls"] > 2 and first["rollout/cached_share"] > 0.1
    subprocess.run([sys.executable, "tools/report.py", run.path], cwd=ROOT, check=True)
    page = (run.path / "report.html").read_text()
    assert "Tool calls and failures" in page and 'class="observation"' in page and "<end>" not in page


def test_ppo_with_step_rewards_at_tp2_pp2(settings, tmp_path):
    settings |= {"environment": f"{tmp_path}/game.py:Game", "algo": "ppo", "gamma": 0.9, "kl_coef": 0.05}
    run = Run(
        4, settings | {"tp": 2, "pp": 2, "rollout_tp": 1, "max_turns": 4, "stop": [*"QZ#", "bc"], "critic_lr": 1e-3}
    )
    run.assert_matches_the_oracle()
    rows = run.rollouts(1) + run.rollouts(2)
    assert all(len({tuple(row["prompt_ids"]) for row in rows[at : at + 4]}) == 1 for at in range(0, 24, 4))
    assert all(row["prompt_ids"].count(3) == 1 for row in rows)  # the <end> that `reset` gave stays text
    assert all(row["reward"] == pytest.approx(sum(row.get("step_rewards", ()))) for row in rows)
    assert any(any(row.get("step_rewards", ())[:-1]) for row in rows)
    replies = [m["content"] for row in rows for m in row["messages"] if m["role"] == "assistant"]
    assert any(text.endswith(tuple("QZ#")) for text in replies)
    assert not any(set("QZ#") & set(text[:-1]) for text in replies)
    assert [file.read_text() for file in (tmp_path / "log").iterdir()] == ["closed"] * 24


def test_a_trl_environment_with_no_data_lora_and_a_resume(settings, tmp_path):
    settings |= {"environment": f"{tmp_path}/counter.py:Counter", "reward": f"{tmp_path}/rewards.py:by_environment"}
    settings |= {"data": None, "lora_rank": 4, "save_every": 1}
    whole = Run(1, settings)
    for row in whole.rollouts(1):
        assert row["prompt"].startswith("<s>add;double;u:Count.<end>")
        assert row["scores"]["by_environment"] == pytest.approx(20 * row["scores"]["environment"])
    assert whole.metrics[0]["reward/environment/mean"] > 0
    Run(1, settings | {"out": str(tmp_path / "parts"), "steps": 1})
    parts = Run(1, settings | {"out": str(tmp_path / "parts")})
    assert_identical(parts.stored(2), whole.stored(2))


def test_an_agent_on_the_openai_client(settings, tmp_path):
    settings |= {"agent": f"{tmp_path}/agent.py:run", "algo": "rloo", "kl_coef": 0.1, "steps": 1, "updates_per_step": 2}
    settings["prompts_per_step"] = 6
    run = Run(2, settings)
    run.assert_matches_the_oracle()
    rows = run.rollouts(1)
    anew = [row for row in rows if "Anew" in row["prompt"]]
    assert len({row["episode"] for row in rows}) == 24 == len(rows) - len(anew) and anew
    for row in rows:
        roles = [message["role"] for message in row["messages"]]
        assert roles == ["assistant"] if row in anew else roles[-2:] == ["user", "assistant"]
    assert any(message["role"] == "tool" for row in rows for message in row["messages"])


def test_hostile_tools_cost_only_their_episodes(settings, tmp_path):
    mark = f"600.{abs(hash(tmp_path))}"
    (tmp_path / "hostile.py").write_text(HOSTILE.replace("MARK", mark))
    settings |= {"tools": f"{tmp_path}/hostile.py", "reward": "length", "tool_timeout": 3, "max_turns": 2}
    run = Run(
        1,
        settings
        | {"steps": 1, "temperature": 9, "prompts_per_step": 32, "max_observation_chars": 100, "max_new_tokens": 300},
    )
    run.assert_matches_the_oracle()
    seen = set()
    for row in run.rollouts(1):
        kinds = [one["function"]["arguments"].get("a") for one in row["messages"][0].get("tool_calls", ())]
        if len(kinds) == 1 and kinds[0] is not None and row["finish_reason"] != "length":
            seen.add(kinds[0])
            if kinds[0] in (2, 3):
                assert row["reward"] in (0, None) and row["finish_reason"] == "error" and "crashed" in row["error"]
            else:
                assert ("cut from 50,000,000" if kinds[0] == 5 else "timed out") in row["messages"][1]["content"]
    assert len(seen) == 6
    assert not [p for p in psutil.process_iter(["cmdline"]) if mark in (p.info["cmdline"] or ())]
    assert (run.path / "logs" / "rank_0.log").stat().st_size < 30 << 20


def test_what_cannot_work_is_refused_before_loading(settings, tmp_path, model):
    (tmp_path / "bare.py").write_text("def add(a, b):\n    return a + b\n")
    settings |= {"reward": "length", "tools": f"{tmp_path}/tools.py"}
    for changes, told in (
        ({"model": str(model("qwen3")), "max_new_tokens": 8}, "ignores tools"),
        ({"tools": f"{tmp_path}/bare.py:add"}, "docstring"),
        ({"tools": None, "agent": f"{tmp_path}/bare.py:add"}, "run(row, base_url, api_key)"),
    ):
        assert told in refusal(settings | changes)


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"tools": f"{ROOT}/examples/episodes/calculator.py", "reward": "math"},
        {
            "environment": f"{ROOT}/examples/episodes/guessing.py:GuessingGame",
            "data": f"{ROOT}/examples/data/colours.csv",
        },
        {"agent": f"{ROOT}/examples/episodes/agent.py:run"},
    ],
)
def test_the_examples_run(settings, tmp_path, changes):
    questions = tiny.write_rows(tmp_path / "questions.jsonl", [{"question": "1 + 1?", "answer": "#### 2"}] * 3)
    run = Run(1, settings | {"data": str(questions), "steps": 1} | changes)
    assert run.metrics[0]["turns/mean"] > 1 and run.metrics[0]["reward/unscored"] == 0
