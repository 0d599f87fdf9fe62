"""Input past a stated limit is refused at once, under a cap on memory and on processor time."""

import json
import resource
import subprocess
import sys
from types import SimpleNamespace

import pytest

from megarl import UsageError
from megarl.config.root_config import Config
from megarl.data import json_rows, row_checks
from tests.support.ranks import ROOT

ALIASES = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 9)
)
CASES = {
    "aliases.yaml": (lambda: ALIASES, "once its aliases"),
    "deep.yaml": (lambda: "engine_options: " + "[" * 5000 + "]" * 5000, "nested more than 50"),
    "digits.yaml": (lambda: "seed: " + "9" * 5000, "more than 4,300 digits"),
    "wide.csv": (lambda: ",".join(["prompt", *map("c{}".format, range(50000))]) + "\nq", "more than 10,000 columns"),
    "digits.jsonl": (lambda: '{"prompt": "q", "answer": ' + "9" * 5000 + "}", "more than 4,300 digits"),
    "deep.jsonl": (lambda: '{"prompt": "q", "answer": ' + "[" * 900 + "]" * 900 + "}", "nested more than 200"),
    "long.json": (lambda: json.dumps([{"prompt": "q"}, {"prompt": "q" * 40_000_000}]), "row 2 is longer than"),
}


def capped():
    resource.setrlimit(resource.RLIMIT_DATA, (600 << 20, 600 << 20))
    resource.setrlimit(resource.RLIMIT_CPU, (4, 4))  # twice what is stated, for a busy machine


@pytest.mark.parametrize("name", CASES)
def test_a_limit(tmp_path, name):
    (tmp_path / name).write_text(CASES[name][0]())
    flag = "--config" if name.endswith(".yaml") else "--data"
    command = [sys.executable, "tools/train_rl.py", flag, tmp_path / name, "--model", "m", "--reward", "math"]
    done = subprocess.run([*command, "--out", "o"], cwd=ROOT, preexec_fn=capped, capture_output=True, text=True)
    assert done.returncode == 2 and CASES[name][1] in done.stderr and len(done.stderr) < 500, done.stderr[-2000:]


def test_reading_an_array_does_not_use_up_the_quick_look(tmp_path, monkeypatch):
    now, read = [1.0], json_rows._whole_text

    def read_for_a_minute(*arguments):
        now[0] += 60
        return read(*arguments)

    monkeypatch.setattr(json_rows, "_whole_text", read_for_a_minute)
    monkeypatch.setattr(row_checks, "time", SimpleNamespace(monotonic=lambda: now[0]))
    (path := tmp_path / "rows.json").write_text('[{"prompt": "q"}, {"prompt": "q", "answer": ' + "9" * 5000 + "}]")
    with pytest.raises(UsageError, match=r"row 2 .*more than 4,300 digits"):
        row_checks.RawDataset([str(path)], "", "--data", Config()).check_limits()
