#!/usr/bin/env bash
# Create .venv with Python 3.12 or newer, and uv inside it. Set PYTHON to choose the interpreter.
set -euo pipefail

usable() { "$1" -c 'import sys, ensurepip; sys.exit(not (3, 12) <= sys.version_info < (3, 15))' 2>/dev/null; }

find_python() {
  local candidate scratch
  if [[ -n ${PYTHON:-} ]]; then
    usable "$PYTHON" && echo "$PYTHON"
    return
  fi
  # pyenv's shims exist for versions that are not selected, and fail when run, so each one is tried.
  for candidate in python3.12 python3.13 python3 "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.1[2-4]*/bin/python; do
    usable "$candidate" && echo "$candidate" && return
  done
  if ! command -v uv >/dev/null; then
    scratch=$(mktemp -d)
    python3 -m pip install --quiet --target "$scratch" uv >&2 && PATH=$scratch/bin:$PATH
  fi
  uv python install 3.12 >&2 && uv python find --managed-python 3.12
}

if [[ ! -x .venv/bin/python ]]; then
  python=$(find_python) || {
    echo "Found no Python 3.12 to 3.14 with venv support${PYTHON:+ at $PYTHON}. Install one and run: make PYTHON=/path/to/python" >&2
    exit 1
  }
  "$python" -m venv .venv
fi
[[ -x .venv/bin/uv ]] || .venv/bin/python -m pip install --quiet --disable-pip-version-check uv
