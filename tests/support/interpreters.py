"""Interpreters other than megarl's, for --python."""

import os
import shutil
import subprocess
import sys
from pathlib import Path


def find_python(minor):
    """A working Python 3.MINOR from pyenv or the PATH, or None."""
    pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
    for python in filter(None, [*pyenv.glob(f"versions/3.{minor}.*/bin/python"), shutil.which(f"python3.{minor}")]):
        if not subprocess.run([python, "-c", ""], capture_output=True).returncode:
            return str(python)
    return None


def oldest_python():
    """The oldest one here that --python takes."""
    return next(filter(None, map(find_python, (10, 11))), sys.executable)


def empty_environment(folder, python):
    """Makes a virtual environment with nothing but the module `only_there`, and returns its interpreter."""
    subprocess.run([python, "-m", "venv", "--without-pip", folder], check=True, cwd=folder.parent)
    (next(folder.glob("lib/*/site-packages")) / "only_there.py").write_text("NUMBER = 7\n")
    return str(folder / "bin" / "python")
