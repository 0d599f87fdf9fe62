"""Run --agent-command for one episode. The row reaches it through a file and its input, never through its command."""

import base64
import json
import math
import os
import re
import select
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megarl.errors import UsageError
from megarl.images import with_marks

SHELL = "/bin/sh"
MAX_RESULT_BYTES = 1 << 20
SHOWN_OUTPUT_BYTES = 4000
PIPE_BYTES = 1 << 20  # the most that a pipe holds
CHECK_SECONDS = 0.05


class CommandFailed(Exception):
    """The message is the episode's whole error."""


def check_command(command: str | list[str]) -> None:
    """Refuse a program that is missing, and a text that the shell cannot read. The command is not run."""
    if isinstance(command, list):
        program = command[0]
        is_found = bool(shutil.which(program))
    else:
        parsed = subprocess.run([SHELL, "-n", "-c", command], capture_output=True, errors="replace")
        if parsed.returncode:
            raise UsageError(f"--agent-command is not a valid shell command: {parsed.stderr.strip()}")
        first = re.match(r"\s*([\w./+-]+)(\s|$)(?!\s*\()", command)  # only the shell knows what any other start means
        program = first[1] if first else ":"
        is_found = bool(shutil.which(program)) or ("/" not in program and _shell_knows(program))
    if not is_found:
        state = "is not executable" if os.path.isfile(program) and "/" in program else "was not found"
        raise UsageError(
            f"--agent-command starts with {program}, which {state}. Give a program on the PATH or an executable "
            "file's path, and put its interpreter before a script."
        )


def _shell_knows(word: str) -> bool:
    return not subprocess.run([SHELL, "-c", f"command -v {shlex.quote(word)}"], capture_output=True).returncode


def run_command(
    command: str | list[str], row: dict[str, Any], seed: Any, parent_folder: str, secrets: Sequence[str]
) -> Any:
    """Run the command to its end, and return the JSON value in its reward file, or None if it wrote none."""
    with tempfile.TemporaryDirectory(dir=parent_folder, ignore_cleanup_errors=True) as folder:
        row_file = Path(folder, "row.json")
        reward_file = Path(folder, "reward.json")
        row_file.write_text(json.dumps(_as_json(row)) + "\n")
        variables = {"MEGARL_ROW_FILE": str(row_file), "MEGARL_REWARD_FILE": str(reward_file), "MEGARL_SEED": str(seed)}
        with tempfile.TemporaryFile() as prompt:
            prompt.write(_prompt_text(row["prompt"]).encode(errors="replace"))
            prompt.seek(0)
            process = subprocess.Popen(
                [SHELL, "-c", command] if isinstance(command, str) else command,
                stdin=prompt,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=os.environ | variables,
                start_new_session=True,  # a script's `kill 0` must not reach the endpoint
            )
        output = _relay_output(process, secrets)
        if status := process.returncode:
            how = f"was killed by signal {-status}" if status < 0 else f"ended with exit status {status}"
            raise CommandFailed(f"its command {how}" + (f". The end of its output:\n{output}" if output else ""))
        return _read_reward_file(reward_file)


def _relay_output(process: "subprocess.Popen[bytes]", secrets: Sequence[str]) -> str:
    """Copy the output to the log until the process ends, and return its end. A child may still hold the pipe."""
    assert process.stdout
    pipe = process.stdout.fileno()
    watched = select.poll()
    watched.register(pipe, select.POLLIN)
    last = b""
    unfinished = b""
    has_ended = False
    while not has_ended:
        has_ended = process.poll() is not None
        if watched.poll(0 if has_ended else 1000 * CHECK_SECONDS):
            if not (printed := os.read(pipe, PIPE_BYTES)):
                break
            lines, newline, unfinished = (unfinished + printed).rpartition(b"\n")  # a secret may span two reads
            if len(unfinished) > PIPE_BYTES:
                lines += newline + unfinished
                unfinished = b""
            _log(lines + newline, secrets)
            last = (last + printed)[-SHOWN_OUTPUT_BYTES:]
    _log(unfinished, secrets)
    process.wait()
    return last.decode(errors="replace").strip()


def _log(output: bytes, secrets: Sequence[str]) -> None:
    for secret in secrets:
        output = output.replace(secret.encode(errors="replace"), b"<hidden>")
    sys.stdout.buffer.write(output)
    sys.stdout.flush()


def _read_reward_file(file: Path) -> Any:
    if not file.exists():
        return None
    with file.open("rb") as opened:
        content = opened.read(MAX_RESULT_BYTES + 1)
    if len(content) > MAX_RESULT_BYTES:
        raise CommandFailed(f"its command wrote more than {MAX_RESULT_BYTES >> 20} MiB to $MEGARL_REWARD_FILE")
    try:
        return json.loads(content)
    except (ValueError, RecursionError):
        raise CommandFailed(
            f"its command wrote {content.decode(errors='replace')!r:.200} to $MEGARL_REWARD_FILE. "
            'Write a number, or a JSON object such as {"reward": 1}'
        ) from None


def _prompt_text(prompt: Any) -> str:
    """Return the prompt's text, or that of its last message from the user."""
    if isinstance(prompt, str):
        return prompt
    return next((with_marks(message["content"]) for message in reversed(prompt) if message["role"] == "user"), "")


def _as_json(value: Any) -> Any:
    """Return the value in the types that any JSON parser reads: bytes as base64, NaN as null, a date as text."""
    if isinstance(value, dict):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, str | int | None) else str(value)
