"""--python: the user's code under an interpreter that has neither megarl nor its dependencies."""

import ast
import importlib.util
import json
import sys
import sysconfig
from contextlib import closing
from pathlib import Path

import pandas
import pytest

from megarl.config.root_config import Config
from megarl.environments.process_messages import MethodCall, Seeds
from megarl.environments.process_pool import EnvironmentPool, EnvironmentProcess, tool_schemas
from megarl.errors import UsageError
from megarl.reward_types import RewardContext, RewardInput, Score
from megarl.rewards.pool import RewardPool
from megarl.rewards.validation import inspect_rewards, reward_specs
from megarl.workers.interpreter import OLDEST_PYTHON, process_settings
from tests.rollout.test_environment_contract import Game, Players
from tests.support.interpreters import empty_environment, find_python, oldest_python

CODE = '''
import asyncio, enum, importlib.util, json, multiprocessing, os, random, subprocess, sys, threading, urllib.request
from typing import Optional
import only_there

def surroundings():
    names = ("numpy", "torch", "pydantic", "cloudpickle", "yaml", "only_there", "my_project")
    child = subprocess.run(["python", "-c", "import sys; print(sys.prefix)"], capture_output=True, text=True).stdout
    files = [m.__file__ for name, m in sys.modules.items() if name.startswith("megarl.")]
    return {"found": [n for n in names if importlib.util.find_spec(n)], "prefixes": [sys.prefix, child.strip()],
            "files": files}

class Unit(enum.Enum):
    METRE = "m"

def measure(length: int, unit: Optional[Unit] = None) -> str:
    """Measures.

    Args:
        length: How long.
        unit: Of what.
    """
    return json.dumps(surroundings())

class Counter:
    def reset(self, start):
        self.total, self.lock = start + only_there.NUMBER, threading.Lock()
        return str(random.random())

    def get_reward(self):
        return {"reward": self.total, "odd": self.total % 2 == 1}

def copied(environments, **kwargs):
    return [environment.get_reward()["reward"] for environment in environments]

async def slow(response, answer):
    await asyncio.sleep(float(response))
    return {"score": only_there.NUMBER, "has_answer": answer is not None}

def show(answer):
    raise ValueError([str(one) for one in answer])

def sandboxed(response):
    import megarl
    return float(megarl.run_sandboxed("print(2 * int(input()))", stdin=response).stdout)

def tell(response):
    raise ValueError(json.dumps(surroundings() | {"files": []}))

def agent(row, base_url, api_key):
    body = json.dumps({"model": "policy", "messages": [{"role": "user", "content": "a"}]}).encode()
    request = urllib.request.Request(f"{base_url}/chat/completions", body, {"Authorization": f"Bearer {api_key}"})
    said = json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"]
    with open(row["log"], "w") as log:
        json.dump(surroundings(), log)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return {"reward": only_there.NUMBER, "said": {"letters": pool.apply(len, (said,))}}
'''


@pytest.fixture(
    scope="module", params=[None, *(pytest.param(minor, marks=pytest.mark.slow) for minor in (11, 12, 13, 14))]
)
def python(request, tmp_path_factory):
    if not (base := find_python(request.param) if request.param else oldest_python()):
        pytest.skip(f"Python 3.{request.param} is not installed")
    return empty_environment(tmp_path_factory.mktemp("other") / "my env", base)


@pytest.fixture
def code(tmp_path, monkeypatch):
    """The user's file. As in some containers, megarl's packages are on PYTHONPATH, beside a project."""
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "my_project.py").touch()
    monkeypatch.setenv("PYTHONPATH", f"{sysconfig.get_path('purelib')}:{tmp_path / 'project'}")
    (tmp_path / "mine.py").write_text(CODE)
    return tmp_path / "mine.py"


def assert_apart(seen, python):
    assert seen["found"] == ["only_there", "my_project"] and not importlib.util.find_spec("only_there")
    assert seen["prefixes"] == [str(Path(python).parent.parent)] * 2
    for file in seen["files"]:
        ast.parse(Path(file).read_text(), file, feature_version=OLDEST_PYTHON)


def scores(config, *items):
    specs = reward_specs(config)
    with closing(RewardPool(config, inspect_rewards(specs), dict(enumerate(specs)))) as pool:
        pending = [pool.submit(index, [item], RewardContext(max_new_tokens=4)) for index, item in items]
        return [wait()[0] for wait in pending]


def test_tools_an_environment_and_its_copy_for_a_reward(python, code):
    config = Config(python=python, tools=[f"{code}:measure"], environment=f"{code}:Counter", reward=[f"{code}:copied"])
    (schema,) = tool_schemas(config)[None]
    unit = {"type": "string", "enum": ["m"], "nullable": True, "description": "Of what."}
    assert schema["function"]["parameters"]["properties"]["unit"] == unit
    with closing(EnvironmentPool(config)) as pool:
        first, same, other = (EnvironmentProcess(pool, {"start": 2}, Seeds(*s)) for s in ((0, 1), (0, 2), (1, 3)))
        texts = [process.send(process.reset_call).result().text for process in (first, same, other)]
        assert texts[0] == texts[1] != texts[2]
        assert_apart(json.loads(first.send(MethodCall("call", ("measure", {"length": 1}))).result().text), python)
        end = first.send(MethodCall("finish", (True,))).result()
    assert (end.reward, end.info) == (9, (("odd", 1.0),))
    assert scores(config, (0, RewardInput("", environment=end.environment)))[0].value == 9


def test_the_users_rewards_move_and_built_in_ones_stay(python, code):
    rewards = [f"{code}:slow", f"{code}:tell", "math"]
    config = Config(python=str(Path(python).parent.parent), reward=rewards, reward_workers=1)
    items = [(0, RewardInput("0")), (1, RewardInput("")), (2, RewardInput(r"\boxed{\frac{2}{4}}", answer="1/2"))]
    quick, told, math = scores(config, *items)
    assert (quick.value, quick.extras, math.value) == (7, {"has_answer": 0.0}, 1)
    assert_apart(json.loads(told.error.rpartition("ValueError: ")[2]), python)
    (late,) = scores(config.replace(reward=rewards[:1], reward_timeout=0.2), (0, RewardInput("60")))
    assert late.error == "it gave no answer in 0.2 s (see --reward-timeout)"


def test_a_tables_times_arrive_without_pandas(python, code):
    times = [pandas.Timestamp("2020-01-02 03:04:05.000006", tz="Europe/Paris"), pandas.Timedelta("1 day"), pandas.NaT]
    (score,) = scores(Config(python=python, reward=[f"{code}:show"]), (0, RewardInput("", answer=times)))
    assert score.error.endswith("['2020-01-02 03:04:05.000006+01:00', '1 day, 0:00:00', 'None']")


def test_the_sandbox_serves_a_reward_and_the_python_tool(python, code):
    config = Config(python=python, reward=[f"{code}:sandboxed"], tools=["python"])
    assert scores(config, (0, RewardInput("21"))) == [Score(42)]
    assert [schema["function"]["name"] for schema in tool_schemas(config)[None]] == ["python"]
    with closing(EnvironmentPool(config)) as pool:
        process = EnvironmentProcess(pool, {}, Seeds(0, 1))
        assert process.call_stateless_tool("python", {"code": "print(6 * 7)"}).result().text.strip() == "42"


def test_an_agent_behind_a_wrapper_script(python, code, tmp_path):
    wrapper = Path(python).with_name("wrapper")
    wrapper.write_text(f'#!/bin/sh\necho loading modules\n"{python}" "$@"\n')
    wrapper.chmod(0o755)
    with closing(Players(python=str(wrapper), agent=f"{code}:agent")) as players:
        sample = Game(players, log=str(tmp_path / "seen")).finish()
    assert (sample.error, sample.reward, sample.info) == ("", 7, {"said/letters": 2})
    assert_apart(json.loads((tmp_path / "seen").read_text()), python)


def refused(check, **settings):
    with pytest.raises(UsageError) as caught:
        check(Config(**settings))
    return str(caught.value)


def check_rewards(config):
    return inspect_rewards(reward_specs(config))


def test_code_that_cannot_run_there_is_refused(python, tmp_path):
    (file := tmp_path / "needs.py").write_text("import numpy")
    for check, setting in ((check_rewards, {"reward": [str(file)]}), (tool_schemas, {"agent": f"{file}:run"})):
        message = refused(check, python=python, **setting)
        assert f"could not load under --python {python}" in message and "No module named 'numpy'" in message
    given = [{"tools": [refused]}, {"environment": {"a": refused}}, {"agent": refused}, {"reward": [refused]}]
    for setting in given:
        message = refused(check_rewards if "reward" in setting else tool_schemas, python=python, **setting)
        assert f"--{next(iter(setting))} was given the object {__name__}:refused" in message
    assert check_rewards(Config(python=sys.executable, reward=[lambda response: 1]))[0].name == "lambda"


@pytest.mark.parametrize(
    ("script", "told"),
    [
        (None, "there is no"),
        ("link", "/gone, which is missing"),
        ("", "is not a program"),
        ("#!/gone\n", "does not start: No such file"),
        ("#!/bin/sh\necho no libpython >&2; exit 1", "is not a working Python: no libpython"),
        ("#!/bin/sh\necho version 3.9", "is Python 3.9. Make its virtual environment with Python 3.10 or newer"),
    ],
)
def test_an_interpreter_that_cannot_serve_is_refused(tmp_path, script, told):
    python = tmp_path / "python"
    if script == "link":
        python.symlink_to(tmp_path / "gone")
    elif script is not None:
        python.write_text(script)
        python.chmod(0o755 if script else 0o644)
    assert told in refused(process_settings, python=str(python))


def test_a_real_old_python_is_refused():
    if not (old := next(filter(None, map(find_python, (9, 8))), None)):
        pytest.skip("no Python before 3.10 is installed")
    assert "3.10 or newer" in refused(check_rewards, python=old, reward=["length"])
