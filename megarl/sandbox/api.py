"""Run one program in the job's sandbox, and check that there is one."""

from megarl.errors import RunError, UsageError
from megarl.sandbox.records import Limits, SandboxResult
from megarl.sandbox.session import Sandbox

HOW_TO_GET_ONE = (
    "Install bubblewrap 0.7 or newer on every node: `apt-get install bubblewrap`, or without root "
    "`conda install -c conda-forge bubblewrap`. It needs user namespaces, which some clusters and most containers "
    "forbid; there, give --sandbox apptainer:IMAGE, with an image from `apptainer pull docker://python:3.12`. "
    "--sandbox none runs the model's code bare, with your files and your network."
)
_PROBE = "import json; print(json.dumps(2 * int(input())))"


def run_sandboxed(
    code: str,
    stdin: str | bytes = "",
    *,
    seconds: float = Limits.seconds,
    memory_mib: int = Limits.memory_mib,
    processes: int = Limits.processes,
    disk_mib: int = Limits.disk_mib,
    output_mib: int = Limits.output_mib,
) -> SandboxResult:
    """Run Python source in a new sandbox, and return its `stdout`, `stderr` and `returncode`, and any `limit` it met.

    The sandbox is that of the job's --sandbox; outside a job, that of $MEGARL_SANDBOX, or else `auto`. A program that
    hangs or crashes gives a result too. `RunError` means that the sandbox itself failed. Safe across threads.
    """
    if not isinstance(code, str) or not isinstance(stdin, str | bytes):
        raise UsageError("run_sandboxed takes the code as a str, and stdin as a str or bytes.")
    with Sandbox(Limits(seconds, memory_mib, processes, disk_mib, output_mib)) as sandbox:
        return sandbox.run(code, stdin)


def sandbox_problem(choice: str = "", limits: Limits | None = None) -> str:
    """Return why a small program does not run in this sandbox, or else "". `choice` is the job's if it is ""."""
    try:
        with Sandbox(limits or Limits(), choice=choice) as sandbox:
            result = sandbox.run(_PROBE, "21")
    except RunError as error:
        return str(error).rstrip(".")
    if result.stdout == "42\n" and not result.returncode:
        return ""
    cause = f"it passes the limit on {result.limit}" if result.limit else result.stderr.strip().rpartition("\n")[2]
    return f"a small program fails in --sandbox {sandbox.choice}: {cause or f'exit status {result.returncode}'}"


def require_sandbox(needed_by: str, choice: str = "", limits: Limits | None = None) -> None:
    """Raise `UsageError`, with the way to get a sandbox, unless this one works."""
    if problem := sandbox_problem(choice):
        raise UsageError(f"{needed_by} runs the model's code, and {problem}. {HOW_TO_GET_ONE}")
    if limits and limits != Limits() and (problem := sandbox_problem(choice, limits)):
        raise UsageError(f"The limits of {needed_by} are too low: {problem}. Raise them.")
