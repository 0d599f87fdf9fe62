"""Run the user's tools, environment or agent inside an episode's process, on the main thread, with a deadline."""

import asyncio
import contextlib
import inspect
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

from megarl.compat.environment_copies import pickle_environment
from megarl.compat.tool_descriptions import FunctionDescription
from megarl.environments import env_classes, seeding
from megarl.environments.agent_command import CommandFailed, check_command, run_command
from megarl.environments.endpoint import variables
from megarl.environments.observations import as_text, read_content, read_messages
from megarl.environments.process_messages import (
    CallFailure,
    EnvironmentSpec,
    EpisodeResult,
    Images,
    MethodCall,
    Observation,
    ObservedMessage,
    ResetResult,
    Schema,
    Seeds,
)
from megarl.environments.results import read_info, read_result, read_reward
from megarl.environments.tools import by_name, load_tools
from megarl.errors import UsageError
from megarl.signatures import Parameters
from megarl.workers import user_code
from megarl.workers.protocol import MAX_SECONDS
from megarl.workers.worker_main import TRACEBACK_FRAMES

MAX_TRACEBACK_CHARACTERS = 20_000


class DeadlineExceeded(BaseException):
    """--tool-timeout ran out. This is not an Exception, so that the user's own handlers let it through."""


class LoadedCode:
    """The user's code, loaded once. Each episode's process is forked from the one that holds this."""

    def __init__(self, spec: EnvironmentSpec) -> None:
        self.spec = spec
        variables.set_before_loading(spec.has_agent)
        with seeding.fixed_entropy(0):  # so that every engine, and a resumed run, loads the same
            self.tools = [tool for target in spec.tools for tool in load_tools(target, spec.timeout)]
            self.factories = env_classes.load_factories(spec.environment) if spec.environment else {}
            self.agent = (
                user_code.load_object(spec.agent, "--agent", "run")
                if spec.agent and isinstance(spec.agent, str)
                else spec.agent
            )
        if spec.has_agent:
            from megarl.environments.endpoint import server  # here, so that no episode has to

            server.lift_default_timeouts()
        self.generators = seeding.find_generators()

    def describe_tools(self) -> dict[str | None, list[Schema | FunctionDescription]]:
        """Check the agent, and return the tools of each environment, whose instance is neither reset nor closed."""
        if self.spec.agent_command:
            check_command(self.spec.agent_command)
        if self.agent:
            try:
                signature = inspect.signature(_agent_function(self.agent))
                signature.bind("row", "base_url", "api_key", **dict.fromkeys({"seed"} & set(signature.parameters)))
            except (TypeError, AttributeError):
                raise UsageError(
                    "--agent must be `async def run(row, base_url, api_key)`, and may take `seed`."
                ) from None
        schemas = {}
        for name in self.factories or [None]:
            runner = EnvironmentRunner(self, None)
            runner.make(name)
            schemas[name] = [tool.schema() for tool in runner.tools.values()]
        return schemas

    def __call__(self, connection: Connection) -> None:
        runner = EnvironmentRunner(self, connection)
        with contextlib.suppress(EOFError, OSError):
            while True:
                runner.run_background_tasks()
                call: MethodCall = connection.recv()
                try:
                    answer = getattr(runner, call.method)(*call.arguments)
                except DeadlineExceeded:
                    answer = CallFailure(
                        f"its {call.method} gave no answer in {self.spec.timeout:g} s (see --tool-timeout)"
                    )
                except CommandFailed as error:
                    answer = CallFailure(str(error))
                except (Exception, SystemExit, asyncio.CancelledError) as error:
                    text = "".join(traceback.format_exception(error, limit=-TRACEBACK_FRAMES)).rstrip()
                    answer = CallFailure(as_text(text, MAX_TRACEBACK_CHARACTERS))
                sys.stdout.flush()
                connection.send(answer)
        runner.close()


def _agent_function(agent: Any) -> Callable[..., Any]:
    return agent().run if hasattr(agent, "run") and callable(agent) else getattr(agent, "run", agent)


class EnvironmentRunner:
    """Runs one episode. The trainer calls `reset`, then other public methods, then `close`."""

    def __init__(self, loaded: LoadedCode, connection: Connection | None) -> None:
        self.loaded = loaded
        self.spec = loaded.spec
        self.connection = connection
        self.loop = asyncio.new_event_loop()  # one for the episode, because async clients bind to the first
        self.environment: Any = None
        self.row: dict[str, Any] = {}
        self.seeds = Seeds(None, 0)
        self.group_entropy = contextlib.ExitStack()
        self.was_reset = False

    def make(self, name: str | None) -> None:
        """Build the environment of this name, if there is one, and collect the tools."""
        tools = self.loaded.tools
        if self.loaded.factories:
            self.environment = self._wait(self.loaded.factories[name]())
            if not hasattr(self.environment, "reset"):
                raise UsageError("--environment has no method `reset`. Add one that takes the row's columns.")
            tools = tools + env_classes.tools_of(self.environment)
        self.tools = by_name(tools)

    def run_background_tasks(self) -> None:
        """Run the episode's event loop until the trainer calls, so that a connection's keep-alive is answered."""
        assert self.connection
        called = asyncio.Event()
        self.loop.add_reader(self.connection.fileno(), called.set)
        self.loop.run_until_complete(called.wait())
        self.loop.remove_reader(self.connection.fileno())

    def reset(self, row: dict[str, Any], seeds: Seeds) -> ResetResult:
        """Seed the process, then build and reset the environment."""
        self.row = row
        self.seeds = seeds
        if seeds.group is None:
            seeding.seed_all(seeds.sample, [])
        else:
            seeding.seed_all(seeds.group, self.loaded.generators)
            self.group_entropy.enter_context(seeding.fixed_entropy(seeds.group))
        with self._deadline():
            factories = self.loaded.factories
            result = ResetResult("", False)
            self.make(None if None in factories or not factories else row.pop("environment"))
            if self.environment is not None:
                reset = self.environment.reset
                self.was_reset = True
                first = self._wait(reset(**Parameters(reset).accepted(row) | self._with_seed(reset)))
                if isinstance(first, tuple) and not read_messages(first[-1:], self.spec.max_characters):
                    first = first[0]  # Gymnasium's comes with its info
                text, images, messages = self._observed(first)
                result = ResetResult(text, env_classes.has_step(self.environment), images, messages)
        if not self.spec.has_agent:
            self._seed_by_sample()
        return result

    def call(self, name: str, arguments: dict[str, Any]) -> Observation:
        """Run a tool. An error becomes the observation, in TRL's form."""
        try:
            with self._deadline():
                if name not in self.tools:
                    raise LookupError(f"Tool {name} not found. The tools are: {', '.join(self.tools)}.")
                result, reward = self.tools[name].call(arguments, self.row, self._wait)
                text, images = read_content(result, self.spec.max_characters)
                return Observation(text, read_reward(reward), images=images)
        except DeadlineExceeded:
            text = str({"error": f"The tool timed out after {self.spec.timeout:g} s."})
            return Observation(text, failed=True, timed_out=True)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            content = {"error": str(error) or type(error).__name__}
            return Observation(as_text(content, self.spec.max_characters), failed=True)

    def step(self, reply: str) -> Observation:
        with self._deadline():
            result = self._wait(self.environment.step(reply))
            if not isinstance(result, tuple | list) or len(result) not in (3, 4, 5):
                raise TypeError(f"step must return (observation, reward, done), and returned {result!r:.200}")
            done = bool(result[2] or (len(result) == 5 and result[3]))
            text, images, messages = self._observed(result[0])
            info = read_info(result[-1] if len(result) > 3 else None)
            return Observation(text, read_reward(result[1]), done, images=images, messages=messages, info=info)

    def finish(self, with_copy: bool) -> EpisodeResult:
        """Return the environment's reward, and a pickled copy of it if a reward function asks for one."""
        with self._deadline():
            reward = self._wait(self.environment.get_reward()) if hasattr(self.environment, "get_reward") else None
            copy = pickle_environment(self.environment, tuple(user_code.ADDED_PATHS)) if with_copy else b""
            return read_result(reward)._replace(environment=copy)

    def run_agent(self) -> EpisodeResult:
        """Run the agent to its end. Meanwhile each of its chat requests is sent to the trainer, which answers it."""
        from megarl.environments.endpoint.server import serving

        assert self.connection
        run = self._run_command if self.spec.agent_command else _agent_function(self.loaded.agent)
        with serving(self.connection, self._seed_by_sample, self.spec.endpoint_host) as (base_url, api_key):
            result = self._wait(run(self.row, base_url, api_key, **self._with_seed(run)))
        return read_result(result)

    def close(self) -> None:
        """Close the environment: once for each `reset`, even one that failed."""
        environment = self.environment
        self.environment = None
        if self.was_reset and hasattr(environment, "close"):
            with self._deadline():
                self._wait(environment.close())

    def _run_command(self, row: dict[str, Any], *_: str, seed: Any = None) -> Any:
        """Run --agent-command, which finds the endpoint in its environment."""
        seed = self.seeds.sample % 2**31 if seed is None else seed
        return run_command(self.spec.agent_command, row, seed, self.spec.folder, self.spec.secrets)

    def _observed(self, value: Any) -> tuple[str, Images, tuple[ObservedMessage, ...]]:
        """Read what `reset` or `step` returned: a text with images, or else messages."""
        if value is None or (isinstance(value, list) and not value):
            return "", (), ()
        if messages := read_messages(value, self.spec.max_characters):
            return "", (), messages
        return *read_content(value, self.spec.max_characters), ()

    def _with_seed(self, function: Callable[..., Any]) -> dict[str, Any]:
        """Return the argument `seed`, for a function that names it: the row's own, or else the group's."""
        if "seed" not in inspect.signature(function).parameters:
            return {}
        if (own := self.row.get("seed")) is not None and own != "" and own == own:  # tables leave gaps in these ways
            return {"seed": own}
        return {} if self.seeds.group is None else {"seed": self.seeds.group % 2**31}

    def _seed_by_sample(self) -> None:
        """Switch from the group's seed to the sample's own."""
        self.group_entropy.close()
        if self.seeds.group is not None:
            seeding.seed_all(self.seeds.sample, self.loaded.generators)

    def _wait(self, result: Any) -> Any:
        if not inspect.isawaitable(result):
            return result
        task = asyncio.ensure_future(result, loop=self.loop)
        try:
            return self.loop.run_until_complete(task)
        finally:
            task.cancel()

    @contextlib.contextmanager
    def _deadline(self) -> Iterator[None]:
        def interrupt(*_: Any) -> None:
            raise DeadlineExceeded

        signal.signal(signal.SIGALRM, interrupt)
        signal.setitimer(signal.ITIMER_REAL, min(self.spec.timeout, MAX_SECONDS))
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
