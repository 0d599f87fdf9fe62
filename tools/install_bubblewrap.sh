#!/usr/bin/env bash
# Install bubblewrap 0.7 or newer, unless it is there: on the machine as root, and otherwise into .venv.
set -euo pipefail
PATH=$PWD/.venv/bin:$PATH
folder=$PWD/.venv/bubblewrap

usable() { hash -r && [[ $(bwrap --help 2>/dev/null) == *--size* ]]; }

from_apt() {
  command -v apt-get >/dev/null || return 1
  if [[ $EUID == 0 ]]; then
    apt-get update -qq || true # one unreachable source fails the update, and may not be the one that is needed
    DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends bubblewrap >/dev/null
  else
    mkdir -p "$folder" && (cd "$folder" && apt-get download -qq bubblewrap && dpkg -x bubblewrap_*.deb .) &&
      ln -sf "$folder/usr/bin/bwrap" .venv/bin/bwrap
  fi
}

from_conda_forge() {
  local conda
  conda=$(command -v micromamba || command -v mamba || command -v conda) || return 1
  rm -rf "$folder"
  "$conda" create --quiet --yes --prefix "$folder" --override-channels --channel conda-forge bubblewrap >/dev/null &&
    ln -sf "$folder/bin/bwrap" .venv/bin/bwrap
}

usable && exit
echo "Installing bubblewrap, the sandbox for the model's code."
from_apt && usable && exit
from_conda_forge && usable && exit
echo "Could not install bubblewrap 0.7 or newer, so the sandbox's tests will fail. See docs/sandbox.md." >&2
