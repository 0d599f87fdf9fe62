"""The recipes of examples/environments/, with a real model and the real packages in their own virtual environments."""

import json
import os
import socket
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import suppress
from difflib import SequenceMatcher

import pytest
import yaml

from tests.support import tiny
from tests.support.ranks import ROOT
from tests.support.runs import Run

pytestmark = pytest.mark.slow
EXAMPLES = ROOT / "examples" / "environments"
SEEDS = [3, 14, 15, 92]
# Each reads [[row, replies], ...] and prints what the package itself pays, with no megarl in between.
REASONING_GYM = """
import json, sys, reasoning_gym

def score(row, replies):
    dataset = reasoning_gym.create_dataset(row["dataset"], size=1, seed=row["seed"], **row["options"])
    answer = reasoning_gym.utils.extract_answer(replies[0]) or replies[0].rstrip(". \\n").split(" ")[-1]
    return dataset.score_answer(answer, dataset[0])

print(json.dumps([score(*episode) for episode in json.load(sys.stdin)]))
"""
OPENENV = """
import json, os, sys, openenv

def score(row, replies):
    with openenv.GenericEnvClient(os.environ["OPENENV_URL"]).sync() as client:
        client.reset(seed=row["seed"])
        return sum(client.step({"message": reply}).reward for reply in replies)

print(json.dumps([score(*episode) for episode in json.load(sys.stdin)]))
"""


@pytest.fixture(autouse=True)
def in_the_checkout(monkeypatch):
    monkeypatch.chdir(ROOT)


def installed(name):
    """Follows the recipe's first two commands, and returns the interpreter. The folder is kept for the next time."""
    folder = ROOT / yaml.safe_load((EXAMPLES / name / "recipe.yaml").read_text())["python"]
    uv = [sys.executable, "-m", "uv", "--quiet"]
    subprocess.run([*uv, "venv", "--allow-existing", "--python", sys.executable, folder], check=True)
    requirements = ["-r", EXAMPLES / name / "requirements.txt"]
    subprocess.run([*uv, "pip", "install", "--compile-bytecode", "--python", folder, *requirements], check=True)
    return folder / "bin" / "python"


def two_steps(name, folder, rows=None, before=None):
    """Returns the run and its samples."""
    settings = {"config": str(EXAMPLES / name / "recipe.yaml"), "out": str(folder / "run"), "save_rollouts": True}
    settings |= {"steps": 2, "prompts_per_step": 2, "samples_per_prompt": 4}
    run = Run(1, settings | ({"data": str(tiny.write_rows(folder / "rows.jsonl", rows))} if rows else {}), before)
    samples = run.rollouts(1) + run.rollouts(2)
    assert len(samples) == 16 and not [sample["error"] for sample in samples if "error" in sample]
    assert [row["step"] for row in run.metrics] == [1, 2] and any(row["grad_norm"] for row in run.metrics)
    prompts = defaultdict(set)
    for step in (1, 2):
        for sample in run.rollouts(step):
            prompts[step, sample["group"]].add(sample["prompt"])
    assert [len(group) for group in prompts.values()] == [1] * 4
    return run, samples


def replies(sample):
    return [message["content"] for message in sample["messages"] if message["role"] == "assistant"]


def assert_the_package_pays_the_same(python, script, rows, samples):
    episodes = json.dumps([[rows[sample["row"]], replies(sample)] for sample in samples])
    paid = json.loads(subprocess.check_output([python, "-I", "-c", script], input=episodes, text=True))
    assert [sample["reward"] for sample in samples] == pytest.approx(paid) and len(set(paid)) > 1


def test_reasoning_gym(tmp_path):
    python = installed("reasoning_gym")
    datasets = map(json.loads, (EXAMPLES / "reasoning_gym" / "datasets.jsonl").read_text().splitlines())
    rows = [row | {"seed": seed} for row, seed in zip([*datasets] * 2, SEEDS, strict=True)]
    run, samples = two_steps("reasoning_gym", tmp_path, rows)
    assert_the_package_pays_the_same(python, REASONING_GYM, rows, samples)
    assert any("info/solved/chain_sum" in row for row in run.metrics)


def test_openenv(tmp_path, monkeypatch):
    python = installed("openenv")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    monkeypatch.setenv("OPENENV_URL", url := f"http://127.0.0.1:{address[1]}")
    rows = [{"seed": seed} for seed in SEEDS]
    with subprocess.Popen([python, "-I", EXAMPLES / "openenv" / "server.py", str(address[1])]) as server:
        try:
            while server.poll() is None:
                with suppress(ConnectionRefusedError), socket.create_connection(address):
                    break
                time.sleep(0.2)
            run, samples = two_steps("openenv", tmp_path, rows, lambda: os.environ.update(OPENENV_URL=url))
            assert_the_package_pays_the_same(python, OPENENV, rows, samples)
        finally:
            server.kill()
    assert run.metrics[0]["turns/mean"] > 1 and "info/found" in run.metrics[0]


def test_verifiers(tmp_path):
    installed("verifiers")
    run, samples = two_steps("verifiers", tmp_path)
    for sample in samples:
        words = sample["prompt"].partition("these words: ")[2].partition("<|im_end|>")[0]
        similarity = SequenceMatcher(None, replies(sample)[0].strip(), words).ratio()
        assert sample["reward"] == pytest.approx(similarity) == sample["info"]["similarity"]
    assert "info/exact" in run.metrics[0]
