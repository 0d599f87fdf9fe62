"""--agent-command: real programs and a real endpoint, with the model's turns scripted."""

import datetime
import json
import shlex
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import pytest

from megarl.config.root_config import Config
from megarl.environments.process_pool import tool_schemas
from megarl.errors import UsageError
from megarl.trajectories import SampleKey
from tests.rollout.test_environment_contract import Game, Players

PROGRAM = """
import json, os, subprocess, sys, time, urllib.request

prompt = sys.stdin.read()
with open(os.environ["MEGARL_ROW_FILE"]) as file:
    row = json.load(file, parse_constant=sys.exit)
body = json.dumps({"model": "policy", "messages": [{"role": "user", "content": "a"}]}).encode()
headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
urllib.request.urlopen(urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers))
if "log" in row:
    left = subprocess.Popen(["sleep", "600"], start_new_session=True)  # it keeps the output open
    seen = {"row": row, "prompt": prompt, "arguments": sys.argv[1:], "pids": [os.getpid(), left.pid]}
    with open(row["log"], "w") as log:
        json.dump(seen | {"environment": dict(os.environ)}, log)
if "writes" in row:
    with open(os.environ["MEGARL_REWARD_FILE"], "w") as file:
        file.write(row["writes"])
exec(row.get("then", "print(5)"))
"""


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    (path := tmp_path_factory.mktemp("code") / "my agent.py").write_text(PROGRAM)
    return [sys.executable, "-S", str(path)]


@pytest.fixture(scope="module")
def shell(program):
    with closing(Players(agent_command=f'cd / && {shlex.join(program)} "$MEGARL_SEED"')) as players:
        yield players


def assert_gone(pids):
    for _ in range(400):
        if not (alive := [pid for pid in pids if Path(f"/proc/{pid}").exists()]):
            return
        time.sleep(0.05)
    raise AssertionError(alive)


def test_the_row_stays_data_and_a_group_shares_its_seed(shell, tmp_path):
    text = f"""é'"; touch {tmp_path}/ran; $(touch {tmp_path}/ran)"""
    columns = {"log": str(tmp_path / "log"), "gap": float("nan"), "raw": b"hi", "day": datetime.date(2020, 1, 2)}

    def play(group, number, **more):
        sample = Game(shell, SampleKey(1, group, 0, number), prompt=text, **columns | more).finish()
        assert not sample.error and sample.reward is None  # what it prints is no reward
        return json.loads((tmp_path / "log").read_text())

    seen, same, other, own = play(0, 0), play(0, 1), play(1, 0), play(0, 0, seed=12)
    assert seen["prompt"] == text and not (tmp_path / "ran").exists()
    messages = [{"role": "user", "content": text}]
    assert seen["row"] == columns | {"gap": None, "raw": "aGk=", "day": "2020-01-02", "prompt": messages}
    assert seen["arguments"] == same["arguments"] != other["arguments"] and own["arguments"] == ["12"]
    assert "site-packages" not in seen["environment"].get("PYTHONPATH", "")
    assert not Path(seen["environment"]["MEGARL_ROW_FILE"]).exists()
    assert_gone(seen["pids"])


@pytest.mark.parametrize(
    ("writes", "reward", "info"),
    [
        ("0.5\r\n", 0.5, {}),
        ('\ufeff{"reward": -1, "tests": {"passed": 3}, "ok": true, "note": "a"}', -1, {"tests/passed": 3, "ok": 1}),
        ('{"turns": 2}', None, {"turns": 2}),
    ],
)
def test_it_reports_in_its_reward_file(shell, writes, reward, info):
    sample = Game(shell, writes=writes).finish()
    assert (sample.error, sample.reward, sample.info) == ("", reward, info)


@pytest.mark.parametrize(
    ("row", "told"),
    [
        ({"writes": "1", "then": "print('x' * 10**7, flush=True); sys.exit('no licence')"}, "xx\nno licence"),
        ({"then": "sys.exit(3)"}, "its command ended with exit status 3"),
        ({"then": "os.killpg(0, 9)"}, "its command was killed by signal 9"),
        ({"writes": "good"}, "wrote 'good' to $MEGARL_REWARD_FILE"),
        ({"writes": ""}, "wrote '' to $MEGARL_REWARD_FILE"),
        ({"writes": "NaN"}, "must be a finite number"),
        ({"writes": '{"reward": "1"}'}, "must be a finite number"),
        ({"writes": " " * 2**20 + "1"}, "more than 1 MiB"),
    ],
)
def test_a_failure_has_its_cause_and_no_reward(shell, row, told):
    sample = Game(shell, **row).finish()
    assert told in sample.error and len(sample.error) < 5000 and sample.reward is None


def test_a_list_gets_no_shell_and_a_timeout_leaves_nothing(program, tmp_path, monkeypatch):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    with closing(Players(agent_command=[*program, "$HOME;"], tool_timeout=5)) as players:
        sample = Game(players, log=str(tmp_path / "log"), then="while True: print(1); time.sleep(0.1)").finish()
        seen = json.loads((tmp_path / "log").read_text())
        assert "--tool-timeout" in sample.error and seen["arguments"] == ["$HOME;"]
        assert_gone(seen["pids"])
    assert Path(seen["environment"]["MEGARL_ROW_FILE"]).is_relative_to(tmp_path)
    assert not list((tmp_path / "temporary").iterdir())


@pytest.mark.parametrize(
    ("command", "told"),
    [
        ("no-such-agent --help", "no-such-agent, which was not found"),
        (["python agent.py"], "python agent.py, which was not found"),
        (f"{__file__} --help", "is not executable"),
        ("echo 'a", "not a valid shell command"),
        ("cd / && true", None),
        ('MODE=1 "$AGENT"', None),
    ],
)
def test_a_command_that_cannot_start_is_refused(command, told):
    if not told:
        assert tool_schemas(Config(agent_command=command)) == {None: []}
        return
    with pytest.raises(UsageError, match=told):
        tool_schemas(Config(agent_command=command))
