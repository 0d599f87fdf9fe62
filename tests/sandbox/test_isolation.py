"""What a program cannot see or reach, tried against files and listeners that these tests set up."""

import json
import os
import socket
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from megarl import RunError, run_sandboxed
from tests.support.interpreters import oldest_python
from tests.support.ranks import ROOT

READABLE = """
import json, os, sys
def is_readable(path):
    try: return bool(os.listdir(path) if os.path.isdir(path) else open(path).read())
    except OSError: return False
print(json.dumps([path for path in json.load(sys.stdin) if is_readable(path)]))
"""


def test_no_listener_is_reached(kind, tmp_path, monkeypatch):
    tmp_path.chmod(0o777)
    monkeypatch.chdir(tmp_path)  # for a short path
    listeners = [socket.create_server(("127.0.0.1", 0)), socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)]
    addresses = [listeners[0].getsockname(), f"\0{uuid.uuid4().hex}", f"{tmp_path}/s"]
    for listener, address in zip(listeners[1:], (addresses[1], "s"), strict=True):
        listener.bind(address)
        listener.listen()
    program = f"""
import socket
families = [socket.AF_INET, socket.AF_UNIX, socket.AF_UNIX]
print([socket.socket(family).connect_ex(address) == 0 for family, address in zip(families, {addresses!r})])
"""
    interfaces = "print([line.split(':')[0].strip() for line in open('/proc/net/dev') if ':' in line])"
    assert run_sandboxed(program).stdout == "[False, False, False]\n"
    assert run_sandboxed(interfaces).stdout == "['lo']\n"
    monkeypatch.setenv("MEGARL_SANDBOX", "none")
    assert run_sandboxed(program).stdout == "[True, True, True]\n"
    for listener in listeners:
        listener.close()


def test_no_secret_is_in_any_environment_or_open_file(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("MADE_UP_TOKEN", "made-up-secret")
    program = """
import glob, os
print(os.environ, [name for name in os.listdir("/proc") if name.isdigit()])
for path in glob.glob("/proc/[12]/environ") + glob.glob("/proc/[12]/cmdline"):
    try: print(open(path).read())
    except OSError: pass
print([os.path.realpath(path) for path in glob.glob("/proc/self/fd/*")])
"""
    with open(tmp_path / "made-up-file", "w") as file:
        os.set_inheritable(file.fileno(), True)
        printed = run_sandboxed(program).stdout
    assert "PYTHONHASHSEED" in printed and "made-up" not in printed
    assert len(json.loads(printed.splitlines()[0].rpartition(") ")[2].replace("'", '"'))) == 2


def test_the_users_files_are_neither_read_nor_written(kind, tmp_path, monkeypatch):
    tmp_path.chmod(0o777)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.jsonl").write_text("expected")
    paths = [f"{tmp_path}/rows.jsonl", "rows.jsonl", f"/proc/1/root{tmp_path}/rows.jsonl", __file__, f"{ROOT}/setup.py"]
    assert run_sandboxed(READABLE, json.dumps(paths)).stdout == "[]\n"
    run_sandboxed(f"import os; os.makedirs({str(tmp_path)!r}, exist_ok=True); open('{tmp_path}/new', 'w')")
    assert os.listdir(tmp_path) == ["rows.jsonl"]
    folders = "'/', '/usr/lib', '/dev', os.path.dirname(os.__file__), *sys.path[1:]"
    writable = run_sandboxed(f"import os, sys; print([path for path in ({folders}) if os.access(path, os.W_OK)])")
    assert writable.stdout == "[]\n"
    monkeypatch.setenv("MEGARL_SANDBOX", "none")
    assert json.loads(run_sandboxed(READABLE, json.dumps(paths)).stdout)[0] == paths[0]


def test_another_interpreter_whose_environment_is_the_projects_folder(tmp_path):
    """Its packages are there. The project is not, nor is the job's data inside a package."""
    project = tmp_path / "project"
    subprocess.run([oldest_python(), "-m", "venv", "--without-pip", project], check=True)
    packages = next(project.glob("lib/*/site-packages"))
    files = [project / "rows.jsonl", project / "lib/own.py", project / "bin/own.sh", packages / "shipped/rows.jsonl"]
    files += [packages / "run/metrics.jsonl", packages / "installed.py"]
    for file in files:
        file.parent.mkdir(exist_ok=True)
        file.write_text("NUMBER = 7")
    top = Path(*tmp_path.parts[:3])
    moves = f"import installed, os\nprint(installed.NUMBER, os.access({str(top)!r}, os.W_OK))"
    call = "import megarl, sys; print(megarl.run_sandboxed(sys.argv[1], sys.argv[2]).stdout)"
    hidden = os.pathsep.join([str(files[3]), str(packages / "run")])
    environment = os.environ | {"PYTHONPATH": str(ROOT), "MEGARL_SANDBOX_HIDDEN": hidden}
    command = [project / "bin/python", "-c", call, READABLE + moves, json.dumps(list(map(str, files)))]
    printed = subprocess.check_output(command, cwd=project, env=environment, text=True)
    assert printed.split("\n")[:2] == [json.dumps([str(files[-1])]), "7 False"]


def test_it_imports_no_torch_and_has_the_installed_packages():
    call = "import megarl, sys; print(megarl.run_sandboxed('import yaml; print(1)').stdout, 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", call], text=True).split() == ["1", "False"]


@pytest.mark.parametrize("choice", ["auto", "bubblewrap", "apptainer:missing.sif"])
def test_without_a_sandbox_nothing_runs(choice, tmp_path, monkeypatch):
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions to create a new namespace' >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("MEGARL_SANDBOX", choice)
    with pytest.raises(RunError, match="no image" if ":" in choice else "No permissions"):
        run_sandboxed(f"open('{tmp_path}/ran', 'w')")
    assert not (tmp_path / "ran").exists()
