"""--tools python: the model runs a program in the sandbox, and reads what it printed."""

import re
import signal
from typing import Any

from megarl.environments.process_messages import Schema
from megarl.sandbox.api import require_sandbox
from megarl.sandbox.records import MAX_LIMIT, Limits, SandboxResult
from megarl.sandbox.session import Sandbox

NAME = "python"
_FENCED = re.compile(r"\s*```\w*[ \t]*\n(.*)```\s*", re.DOTALL)


class PythonTool:
    """Each call gets a new sandbox, so calls share no variables and no files."""

    name = NAME

    def __init__(self, timeout: float) -> None:
        """`timeout` is --tool-timeout, which goes by the clock. The program's own limit stays well inside it."""
        require_sandbox(f"--tools {NAME}")
        self.limits = Limits(seconds=min(timeout / 3, MAX_LIMIT), output_mib=1)

    def schema(self) -> Schema:
        description = (
            "Run a Python program and return what it prints, with the value of a last expression. "
            "Each call starts afresh, and there is no network."
        )
        code = {"type": "string", "description": "The program."}
        parameters = {"type": "object", "properties": {"code": code}, "required": ["code"]}
        return {"type": "function", "function": {"name": NAME, "description": description, "parameters": parameters}}

    def call(self, arguments: dict[str, Any], row: dict[str, Any], wait: Any) -> tuple[str, None]:
        if not isinstance(code := arguments.get("code"), str):
            raise TypeError("python takes one argument, code, which is the program as text.")
        fenced = _FENCED.fullmatch(code)
        with Sandbox(self.limits) as sandbox:
            result = sandbox.run(fenced[1] if fenced else code, prints_last_value=True)
        printed = "\n".join(filter(None, (result.stdout.rstrip("\n"), result.stderr.rstrip("\n"), _ending(result))))
        return printed or "The program printed nothing.", None


def _ending(result: SandboxResult) -> str:
    if result.limit:
        return f"The program was stopped at its limit on {result.limit}."
    if result.returncode < 0:
        return f"The program was killed: {signal.strsignal(-result.returncode)}."
    return f"The program exited with status {result.returncode}." if result.returncode and not result.stderr else ""
