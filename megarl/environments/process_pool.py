"""Start a process for each episode's tools, environment or agent, and call into it from the trainer."""

import tempfile
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from megarl import console
from megarl.compat.tool_descriptions import FunctionDescription, schema_of
from megarl.compat.verl_tool_file import read_tool_file
from megarl.config.credentials import secrets_in
from megarl.config.episodes import EpisodeSettings
from megarl.environments.endpoint.server import check_host
from megarl.environments.process_messages import CallFailure, EnvironmentSpec, MethodCall, Observation, Schema, Seeds
from megarl.environments.runner import LoadedCode
from megarl.errors import UsageError
from megarl.workers import interpreter
from megarl.workers.fork_server import ForkedProcess, ForkServer
from megarl.workers.user_code import check_file
from megarl.workers.worker import START_SECONDS, CallError, Crashed, TimedOut, Worker

# A process interrupts an overdue call itself. If it has not reported that this much later, it is stuck.
GRACE_SECONDS = 2.0
CLOSING_SECONDS = 10.0  # for the environments that are open when their rank dies


def environment_spec(settings: EpisodeSettings, folder: str = "") -> EnvironmentSpec:
    tools: list[Any] = []
    for target in settings.tools:
        is_yaml = isinstance(target, str) and target.endswith((".yaml", ".yml"))
        tools += read_tool_file(Path(str(target)).expanduser()) if is_yaml else [target]
    return EnvironmentSpec(
        tools,
        settings.environment,
        settings.agent,
        settings.agent_command,
        settings.tool_timeout,
        settings.max_observation_chars,
        interpreter.process_settings(settings),
        folder,
        settings.endpoint_host,
        tuple(sorted(secrets_in({"agent_command": settings.agent_command}), key=len, reverse=True)),
    )


def tool_schemas(settings: EpisodeSettings) -> dict[str | None, list[Schema]]:
    """Load the user's code in a worker, and return the tools' schemas for each environment."""
    spec = environment_spec(settings)
    if settings.has_agent:
        check_host(settings.endpoint_host)
    given: dict[str, list[Any]] = {
        "--tools": settings.tools,
        "--environment": [settings.environment],
        "--agent": [settings.agent],
    }
    for flag, targets in given.items():
        for target in filter(None, targets):
            interpreter.check_can_travel(target, flag, spec.process)
            if isinstance(target, str):
                check_file(target, flag)
    with Worker(partial(LoadedCode, spec), spec.process) as worker:
        try:
            described = worker.call("describe_tools", seconds=START_SECONDS).result()
        except CallError as error:
            flags = " or ".join(flag for flag, targets in given.items() if any(targets)) or "--agent-command"
            raise UsageError(f"The code of {flags} could not load{interpreter.where(spec.process)}:\n{error}") from None
    return {
        name: [schema_of(tool) if isinstance(tool, FunctionDescription) else tool for tool in tools]
        for name, tools in described.items()
    }


class EnvironmentPool:
    """The episodes' processes beside one engine, and a thread to wait for each.

    There are threads for twice the concurrency, since carried episodes may wait during an evaluation.
    """

    def __init__(self, settings: EpisodeSettings) -> None:
        self.seconds = settings.tool_timeout + GRACE_SECONDS
        self.has_environment = bool(settings.environment)
        self.files = ExitStack()  # an episode that is killed cannot remove its own
        temporary = partial(tempfile.TemporaryDirectory, prefix="megarl-agent-", ignore_cleanup_errors=True)
        spec = environment_spec(settings, self.files.enter_context(temporary()) if settings.agent_command else "")
        grace = CLOSING_SECONDS if self.has_environment else 0.0
        self.fork_server = ForkServer(partial(LoadedCode, spec), spec.process, grace)
        self.threads = ThreadPoolExecutor(2 * settings.episode_concurrency, "episode")
        self.processes: set[EnvironmentProcess] = set()  # of the episodes under way

    def close(self) -> None:
        """Close the environments of episodes that are still under way, then end all processes."""
        if self.has_environment:
            wait([process.close() for process in list(self.processes)])
        self.processes.clear()
        self.fork_server.close()
        self.threads.shutdown(cancel_futures=True)
        self.files.close()


class EnvironmentProcess:
    """The trainer's handle on one episode's process. Every future may raise `CallError`, which ends the process."""

    def __init__(self, pool: EnvironmentPool, row: dict[str, Any], seeds: Seeds) -> None:
        self.pool = pool
        self.reset_call = MethodCall("reset", (row, seeds))
        self.fork: ForkedProcess | None = None
        self.seconds_left = pool.seconds
        self.is_closed = False
        self.busy = threading.RLock()
        pool.processes.add(self)

    def send(self, message: Any, renews_timeout: bool = True) -> Future[Any]:
        """Send a message. Without `renews_timeout`, its answer has only what the last one left of --tool-timeout."""
        return self.pool.threads.submit(self._request, message, renews_timeout)

    def call_stateless_tool(self, name: str, arguments: dict[str, Any]) -> Future[Any]:
        """Call a tool that has no environment. If it times out, its process is replaced and the episode goes on."""
        return self.pool.threads.submit(self._call_stateless_tool, MethodCall("call", (name, arguments)))

    def close(self) -> Future[None]:
        """Closes the environment, after any call that is under way. What goes wrong in that is only logged."""
        return self.pool.threads.submit(self._close)

    def end(self) -> None:
        """Kill the process, without closing its environment."""
        self.pool.processes.discard(self)
        if self.fork:
            self.fork.end()
        self.fork = None

    def _close(self) -> None:
        with self.busy:
            try:
                result = self._request(MethodCall("close")) if self.fork and not self.is_closed else None
            except CallError as error:
                result = CallFailure(str(error))
            self.is_closed = True
        if isinstance(result, CallFailure):
            print(console.censored(f"The environment's close failed:\n{result.text}"), flush=True)

    def _request(self, message: Any, renews_timeout: bool = True) -> Any:
        with self.busy:
            if self.is_closed:
                raise Crashed("its job has ended")
            self.fork = self.fork or self.pool.fork_server.fork()
            seconds = self.pool.seconds if renews_timeout else self.seconds_left
            started = time.monotonic()
            try:
                return self.fork.request(message, seconds)
            except CallError:
                self.fork = None
                raise
            finally:
                self.seconds_left = max(0.0, seconds - (time.monotonic() - started))

    def _call_stateless_tool(self, call: MethodCall) -> Any:
        if not self.fork:
            self._request(self.reset_call)
        try:
            result = self._request(call)
        except TimedOut:
            return Observation(str({"error": "The tool timed out."}), failed=True)
        if isinstance(result, Observation) and result.timed_out:
            self.end()
        return result
