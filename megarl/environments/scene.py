"""Inside an episode's process: the user's code, run on the main thread against a deadline."""

import asyncio
import contextlib
import inspect
import math
import random
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

from megarl import pictures
from megarl.data.picture_cells import is_picture_part, source_of
from megarl.environments import instances
from megarl.environments.exchange import Ending, Failure, Observation, Opening, Order, Pictures, Plan, Schema
from megarl.environments.tools import by_name, load_tools
from megarl.errors import UsageError
from megarl.workers import specs
from megarl.workers.messages import MAX_SECONDS
from megarl.workers.serve import TRACEBACK_FRAMES


class Late(BaseException):
    """Not an Exception, so that the user's own handlers let it through."""


class Loaded:
    """The user's code, loaded once. Each episode's process is forked from the one that holds this."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.tools = [tool for target in plan.tools for tool in load_tools(target)]
        self.factories = instances.load_factories(plan.environment) if plan.environment else {}
        self.agent = (
            specs.find(plan.agent, "--agent", "run") if plan.agent and isinstance(plan.agent, str) else plan.agent
        )
        if plan.agent:
            import megarl.environments.endpoint  # noqa: F401  so that no episode has to

    def describe(self) -> dict[str | None, list[Schema]]:
        """The tools' schemas, for each environment."""
        if self.agent:
            try:
                inspect.signature(_agent_function(self.agent)).bind("row", "base_url", "api_key")
            except (TypeError, AttributeError):
                raise UsageError("--agent must be `async def run(row, base_url, api_key)`.") from None
        described = {}
        for name in self.factories or [None]:
            scene = Scene(self, None)
            try:
                scene.make(name)
                described[name] = [tool.schema() for tool in scene.tools.values()]
            finally:
                scene.close()
        return described

    def __call__(self, connection: Connection) -> None:
        scene = Scene(self, connection)
        with contextlib.suppress(EOFError, OSError):
            while True:
                order: Order = connection.recv()
                try:
                    answer = getattr(scene, order.method)(*order.arguments)
                except Late:
                    answer = Failure(
                        f"its {order.method} gave no answer in {self.plan.timeout:g} s (see --tool-timeout)"
                    )
                except (Exception, SystemExit, asyncio.CancelledError) as error:
                    text = "".join(traceback.format_exception(error, limit=-TRACEBACK_FRAMES)).rstrip()
                    answer = Failure(scene.shown(text))
                sys.stdout.flush()
                connection.send(answer)
        scene.close()


def _agent_function(agent: Any) -> Callable[..., Any]:
    return agent().run if hasattr(agent, "run") and callable(agent) else getattr(agent, "run", agent)


class Scene:
    """One episode. The trainer orders `open`, then other public methods, then `close`."""

    def __init__(self, loaded: Loaded, connection: Connection | None) -> None:
        self.loaded, self.plan, self.connection = loaded, loaded.plan, connection
        self.loop = asyncio.new_event_loop()  # one for the episode, because async clients bind to the first
        self.environment: Any = None
        self.row: dict[str, Any] = {}

    def make(self, name: str | None) -> None:
        tools = self.loaded.tools
        if self.loaded.factories:
            self.environment = self._wait(self.loaded.factories[name]())
            if not hasattr(self.environment, "reset"):
                raise UsageError("--environment has no method `reset`. Add one that takes the row's columns.")
            tools = tools + instances.tools_of(self.environment)
        self.tools = by_name(tools)

    def open(self, row: dict[str, Any], seed: int) -> Opening:
        self.row = row
        random.seed(seed)  # or every episode would draw the same numbers
        if "numpy" in sys.modules:
            import numpy

            numpy.random.seed(seed % 2**32)
        if "torch" in sys.modules:
            sys.modules["torch"].default_generator.manual_seed(seed)
        with self._deadline():
            factories = self.loaded.factories
            self.make(None if None in factories or not factories else row.pop("environment"))
            if self.environment is None:
                return Opening("", False)
            first = self._wait(self.environment.reset(**instances.accepted(self.environment.reset, row)))
            first = first[0] if isinstance(first, tuple) else first  # Gymnasium's comes with its info
            text, seen = ("", ()) if first is None else self.observed(first)
            return Opening(text, instances.has_step(self.environment), seen)

    def call(self, name: str, arguments: dict[str, Any]) -> Observation:
        """What goes wrong is told to the model, in TRL's form."""
        try:
            with self._deadline():
                if name not in self.tools:
                    raise LookupError(f"Tool {name} not found. The tools are: {', '.join(self.tools)}.")
                result, reward = self.tools[name].call(arguments, self.row, self._wait)
                text, seen = self.observed(result)
                return Observation(text, _number(reward), pictures=seen)
        except Late:
            text = str({"error": f"The tool timed out after {self.plan.timeout:g} s."})
            return Observation(text, failed=True, timed_out=True)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            return Observation(self.shown({"error": str(error) or type(error).__name__}), failed=True)

    def step(self, reply: str) -> Observation:
        with self._deadline():
            result = self._wait(self.environment.step(reply))
            if not isinstance(result, tuple | list) or len(result) not in (3, 4, 5):
                raise TypeError(f"step must return (observation, reward, done), and returned {result!r:.200}")
            done = bool(result[2] or (len(result) == 5 and result[3]))
            text, seen = ("", ()) if result[0] is None else self.observed(result[0])
            return Observation(text, _number(result[1]), done, pictures=seen)

    def finish(self, with_copy: bool) -> Ending:
        with self._deadline():
            reward = self._wait(self.environment.get_reward()) if hasattr(self.environment, "get_reward") else None
            return Ending(_number(reward), instances.pickled_copy(self.environment) if with_copy else b"")

    def run_agent(self) -> Ending:
        """Until it returns, each of its requests goes to the trainer in place of this order's answer."""
        from megarl.environments.endpoint import serving

        assert self.connection
        with serving(self.connection) as (base_url, api_key):
            result = self._wait(_agent_function(self.loaded.agent)(self.row, base_url, api_key))
        return Ending(_number(result))

    def close(self) -> None:
        environment, self.environment = self.environment, None
        if hasattr(environment, "close"):
            with self._deadline():
                self._wait(environment.close())

    def observed(self, value: Any) -> tuple[str, Pictures]:
        """From anything, a Pillow image, or a list of TRL's content blocks, texts and images."""
        parts = value if isinstance(value, list) else [value]
        is_blocks = parts is value and all(isinstance(part, dict) and "type" in part for part in parts)
        if is_blocks and (kinds := {"video", "audio"} & {str(part["type"]) for part in parts}):
            raise ValueError(f"The model cannot be shown {kinds.pop()}, only text and pictures.")
        if not any(pictures.is_image(part) or (is_blocks and is_picture_part(part)) for part in parts):
            is_text = is_blocks and parts and all(isinstance(part.get("text"), str) for part in parts)
            return self.shown("".join(part["text"] for part in parts) if is_text else value), ()
        text, seen = "", []
        for part in parts:
            if not pictures.is_image(part) and not is_picture_part(part):
                text += self.shown(part.get("text", part) if isinstance(part, dict) else part)
                continue
            try:
                seen.append((len(text), pictures.content_of(source_of(part) or b"")))
                pictures.decode(seen[-1][1])
            except UsageError as error:
                raise ValueError(f"The result {error}") from None
        return text, tuple(seen)

    def shown(self, value: Any) -> str:
        """As text that a tokenizer takes, and within the limit."""
        text, limit = str(value), self.plan.max_characters
        if len(text) > limit:
            note = f"\n[... cut from {len(text):,} characters ...]\n"
            kept = (limit - len(note)) // 2
            text = text[:kept] + note + text[-kept:]
        return text.encode(errors="replace").decode()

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
            raise Late

        signal.signal(signal.SIGALRM, interrupt)
        signal.setitimer(signal.ITIMER_REAL, min(self.plan.timeout, MAX_SECONDS))
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)


def _number(reward: Any) -> float | None:
    if reward is None:
        return None
    if isinstance(reward, str) or not hasattr(reward, "__float__") or not math.isfinite(reward) or abs(reward) > 1e38:
        raise ValueError(f"A reward must be a finite number or None, and is {reward!r:.200}")
    return float(reward)
