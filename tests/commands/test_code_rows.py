"""`megarl score --reward code` on rows as users save them, and `--tools python` in an episode's process."""

import json
from contextlib import closing

import datasets
import pandas
import pytest

from megarl.cli import main
from megarl.config.root_config import Config
from megarl.data.row_checks import RawDataset
from megarl.environments import process_pool
from megarl.environments.process_messages import Seeds
from megarl.errors import UsageError
from tests.rewards.test_code import ADD, CALLS, ENTRY, LISTED, MAIN, STDIN
from tests.support import episodes, tiny
from tests.support.ranks import ROOT
from tests.support.runs import Run

ROWS = [
    LISTED | {"test_imports": [], "test_setup_code": "", "reply": ADD},
    ENTRY | {"reply": "    c = a\n    return c + b\n"},
    CALLS | {"question": "Add.", "starter_code": "def add(a, b):\n\t", "reply": ADD},
    STDIN | {"question": "Add.", "reply": ADD + MAIN},
    {"question": "Add.", "reward_model": {"style": "rule", "ground_truth": json.dumps(STDIN)}, "reply": ADD + MAIN},
    LISTED | {"reply": "def add(a, b): return 3"},
    STDIN | {"question": "Add.", "reply": "print(3)"},
]


@pytest.fixture
def broken_sandbox(tmp_path, monkeypatch):
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions to create a new namespace' >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")


def score(capfd, *flags, code=0):
    assert main(["score", "--response-column", "reply", "--json", *map(str, flags)]) == code, capfd.readouterr()
    out, err = capfd.readouterr()
    return err if code else [json.loads(line)["reward"] for line in out.splitlines()]


def test_each_form_in_each_kind_of_file(tmp_path, capfd):
    table = pandas.DataFrame(ROWS)
    table.to_csv(tmp_path / "lists.csv", index=False)
    table.to_parquet(tmp_path / "rows.parquet")
    datasets.Dataset.from_pandas(table).to_csv(tmp_path / "arrays.csv")
    assert "3' 'assert" in (tmp_path / "arrays.csv").read_text()
    tiny.write_rows(tmp_path / "rows.jsonl", ROWS)
    files = sorted(tmp_path.iterdir())
    assert score(capfd, "--reward", "code", "--data", *files) == [1, 1, 1, 1, 1, 0, 0] * 4


def test_the_example(capfd):
    flags = ["--reward", "code", "--data", ROOT / "examples/data/code.jsonl", "--response-column", "reference"]
    assert score(capfd, *flags) == [1] * 8


@pytest.mark.slow
def test_a_run_with_the_tool_and_the_reward_matches_the_oracle(tmp_path):
    """Some of the model's tokens are whole calls, and some are whole programs, of which one is right."""
    programs = [f"\n```python\nprint({number})\n```\n" for number in (41, 42)]
    calls = [episodes.call("python", code=f"6 * {number}") for number in range(7, 13)]
    model = episodes.save(tmp_path / "model", [*calls, *programs])
    rows = [{"question": f"Q{number}", "inputs": [""], "outputs": ["42"]} for number in range(4)]
    settings = {"model": str(model), "data": str(tiny.write_rows(tmp_path / "rows.jsonl", rows)), "steps": 1}
    settings |= {"out": str(tmp_path / "run"), "save_rollouts": True, "dtype": "float32", "lr": 1e-3, "max_turns": 2}
    settings |= {"prompts_per_step": 4, "samples_per_prompt": 16, "max_prompt_tokens": 40, "max_new_tokens": 60}
    run = Run(1, settings | {"tools": ["python"], "reward": ["code"]})
    run.assert_matches_the_oracle()
    samples = run.rollouts(1)
    results = {message["content"] for row in samples for message in row["messages"] if message["role"] == "tool"}
    assert results and results <= {str(6 * number) for number in range(7, 13)}
    assert {row["reward"] for row in samples} == {0, 1}
    assert all("print(42)" in row["messages"][-1]["content"] for row in samples if row["reward"])


def test_a_prompt_names_the_function_and_no_result(tmp_path):
    path = str(tiny.write_rows(tmp_path / "rows.jsonl", ROWS[:4]))
    prompts = [row.content for _, row in RawDataset([path], "train", "--data", Config(reward=["code"])).rows()]
    assert prompts[0] == [
        {"role": "user", "content": "Add two numbers.\n\nYour code will be called like this: add(1, 2)"}
    ]
    assert prompts[1] == ENTRY["prompt"] and prompts[3] == [{"role": "user", "content": "Add."}]
    assert prompts[2][0]["content"] == "Add.\n\nStart from this code:\n```python\ndef add(a, b):\n```"


@pytest.mark.parametrize(
    "row, cause",
    [
        ({"answer": "4"}, "has no tests"),
        ({"test_list": []}, "has no tests"),
        ({"input_output": ""}, "has no tests"),
        ({"input_output": '{"inputs": [], "outputs": []}'}, "has no tests"),
        ({"input_output": '{"inputs": ["1"], "outputs'}, "has no tests"),
        ({"inputs": ["1", "2"], "outputs": ["1"]}, "2 test inputs and 1 outputs"),
        ({"inputs": ["1"], "outputs": ["\n"]}, "only empty"),
        ({"inputs": [[1]], "outputs": [1], "fn_name": "f(); g"}, "no Python name"),
        ({"test_list": ["assert f(1) =="]}, "not valid Python"),
        ({"test_list": [1]}, "not a list of texts"),
        ({"test_list": ["f(1)"]}, "assert nothing"),
        ({"test_list": ["assert True"]}, "no name of the solution's"),
        ({"test": ENTRY["test"]}, "assert nothing"),
        ({"test": "def check(candidate): pass", "entry_point": "f"}, "asserts nothing"),
    ],
)
def test_a_row_with_no_usable_tests_is_refused(tmp_path, row, cause):
    path = str(tiny.write_rows(tmp_path / "rows.jsonl", [LISTED, {"question": "Add."} | row]))
    with pytest.raises(UsageError, match=f"rows.jsonl, line 2 .*{cause}"):
        RawDataset([path], "train", "--data", Config(reward=["code"])).validate()


def test_without_a_sandbox_only_none_runs_code(tmp_path, capfd, broken_sandbox):
    data = ["--data", tiny.write_rows(tmp_path / "rows.jsonl", ROWS[:1])]
    error = score(capfd, "--reward", "code", *data, code=2)
    assert all(text in error for text in ("No permissions", "install bubblewrap", "--sandbox none"))
    with pytest.raises(UsageError, match="--tools python .*No permissions.*install bubblewrap"):
        process_pool.tool_schemas(Config(tools=["python"]))
    (tmp_path / "own.py").write_text(
        "import megarl\ndef own(response): return float(megarl.run_sandboxed(response + 'print(add(1, 1))').stdout)"
    )
    assert score(capfd, "--reward", "code", f"{tmp_path}/own.py:own", *data, "--sandbox", "none") == [3]


def test_wrong_settings_are_refused(tmp_path, capfd):
    flags = ["--reward", "code", "--data", tiny.write_rows(tmp_path / "rows.jsonl", ROWS[:1])]
    assert "apptainer:IMAGE or none" in score(capfd, *flags, "--sandbox", "docker", code=2)
    assert "Did you mean seconds?" in score(capfd, *flags, "--reward-kwargs", '{"code": {"second": 1}}', code=2)
    assert "too low" in score(capfd, *flags, "--reward-kwargs", '{"code": {"memory_mib": 1}}', code=2)


def test_the_doctor_checks_the_sandbox(request):
    from megarl.commands.doctor.installation import examine

    rows, usual = examine(1, {"auto"})
    assert rows["Sandbox"] == "bubblewrap ran a program"
    request.getfixturevalue("broken_sandbox")
    rows, problems = examine(1)
    assert "No permissions" in rows["Sandbox"] and problems == usual
    assert "install bubblewrap" in examine(1, {"auto"})[1][-1]


def test_the_python_tool():
    settings = Config(tools=["python"], tool_timeout=9)
    (schema,) = process_pool.tool_schemas(settings)[None]
    assert schema["function"]["name"] == "python" and schema["function"]["parameters"]["required"] == ["code"]
    with closing(process_pool.EnvironmentPool(settings)) as pool:
        process = process_pool.EnvironmentProcess(pool, {}, Seeds(None, 0))

        def call(**arguments):
            return process.call_stateless_tool("python", arguments).result().text

        assert call(code="x = 6\nprint(x)\nx * 7") == "6\n42"
        assert call(code="```python\nprint(1)\n```") == "1"
        assert "NameError" in call(code="x") and "printed nothing" in call(code="x = 1")
        assert "limit on time" in call(code="import time; time.sleep(30)")
        assert "one argument, code" in call(program="1")
