"""The user's own reward code, called as TRL, verl or ms-swift would call it."""

import asyncio
import importlib
import importlib.util
import inspect
import numbers
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from megarl.config.rewards import callable_name
from megarl.errors import UsageError, suggest
from megarl.rewards.items import Context, Description, Item, Score

_VERL_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
_BATCH_ARGUMENTS = (
    *("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra"),
    *("messages", "response_token_ids", "finish_reason"),
)
_ANSWER_NAMES = ("answer", "solution", "ground_truth")


class Function:
    def __init__(self, spec: str | Callable[..., Any], form: str) -> None:
        found = _find(spec) if isinstance(spec, str) else spec
        name = spec.rpartition(":")[2] if isinstance(spec, str) and ":" in spec else callable_name(found).split(":")[1]
        self.function: Any = found() if inspect.isclass(found) else found
        if not callable(self.function):
            raise UsageError(f"--reward {spec} is not a function, a class or a callable object.")
        parameters = inspect.signature(self.function).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        self.names, self.takes_any = [p.name for p in named], any(p.kind is p.VAR_KEYWORD for p in parameters)
        self.form = self._guess(found, name) if form == "auto" else form
        required = [p.name for p in named if p.default is p.empty][self.form == "swift" :]
        if self.form == "verl":
            if unknown := [name for name in required if name not in _VERL_ARGUMENTS]:
                raise UsageError(f"--reward {name} requires {unknown[0]}, but gets only {', '.join(_VERL_ARGUMENTS)}.")
            self.description = Description(name, needs_answer="ground_truth" in required)
        else:
            columns = tuple(name for name in required if name not in _BATCH_ARGUMENTS + _ANSWER_NAMES)
            needs_ids = self.takes_any or bool({"completion_ids", "response_token_ids"} & set(self.names))
            self.description = Description(name, True, bool(set(required) & set(_ANSWER_NAMES)), columns, needs_ids)

    def _guess(self, found: Any, name: str) -> str:
        if "solution_str" in self.names:
            return "verl"
        if {"prompts", "completion_ids"} & set(self.names):
            return "trl"
        if "completions" in self.names or (self.takes_any and not self.names):
            swift = inspect.isclass(found) or any(base.__name__.endswith("ORM") for base in type(found).__mro__)
            return "swift" if swift else "trl"
        raise UsageError(
            f"--reward {name}({', '.join(self.names)}) takes neither completions, as in TRL and ms-swift, nor "
            "solution_str, as in verl. Rename its parameters, or give --reward-form."
        )

    def score(self, items: list[Item], context: Context) -> list[Score]:
        if self.form == "verl":
            arguments = ((item.source, item.text, item.answer, item.columns.get("extra_info") or {}) for item in items)
            return [as_score(self._call(dict(zip(_VERL_ARGUMENTS, one, strict=True)))) for one in arguments]
        logged: list[dict[str, Any]] = [{} for _ in items]

        def log_extra(name: str, values: Any) -> None:
            for extras, value in zip(logged, values, strict=False):
                extras[name] = value

        columns = {name: [item.answer for item in items] for name in _ANSWER_NAMES if name in self.names}
        columns |= {name: [item.columns.get(name) for item in items] for name in context.columns if name != "prompt"}
        state = SimpleNamespace(global_step=context.step, max_steps=context.total_steps, epoch=context.epoch)
        replies = [[{"role": "assistant", "content": item.text}] for item in items]
        if self.form == "swift":
            chats = [[{"role": "user", "content": i.prompt}] if isinstance(i.prompt, str) else i.prompt for i in items]
            own = {
                "messages": [chat + reply for chat, reply in zip(chats, replies, strict=True)],
                "response_token_ids": [item.ids for item in items],
                "finish_reason": ["stop" if item.stopped else "length" for item in items],
            }
            values = self._call(columns | own | {"trainer_state": state}, [item.text for item in items])
        else:
            batch = {
                "prompts": [item.prompt for item in items],
                "completions": [
                    i.text if isinstance(i.prompt, str) else r for i, r in zip(items, replies, strict=True)
                ],
                "completion_ids": [item.ids for item in items],
                "log_metric": lambda name, value: log_extra(name, [value] * len(items)),
                "log_extra": log_extra,
            }
            values = self._call(columns | batch | {"trainer_state": state})
        scores = as_scores(values, len(items))
        for score, extras in zip(scores, logged, strict=True):
            score.extras |= _numbers(extras)
        return scores

    def _call(self, arguments: dict[str, Any], *positional: Any) -> Any:
        taken = self.names[: len(positional)]
        accepted = {k: v for k, v in arguments.items() if (self.takes_any or k in self.names) and k not in taken}
        result = self.function(*positional, **accepted)
        return _event_loop().run_until_complete(result) if inspect.isawaitable(result) else result


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for the process, because async clients bind to the loop that first used them."""
    return asyncio.new_event_loop()


def as_scores(values: Any, count: int) -> list[Score]:
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, list | tuple) or len(values) != count:
        raise ValueError(f"expected a list of {count} rewards, one for each response, but got {values!r:.200}")
    return [as_score(value) for value in values]


def as_score(result: Any) -> Score:
    extras = dict(result) if isinstance(result, dict) else {"score": result}
    value = extras.pop("score", result)
    if value is None:
        return Score()
    if not (number := _numbers({"score": value})):
        return Score(error=f"it returned {result!r:.200}, which is not a finite number or a dict with a score")
    return Score(number["score"], _numbers(extras))


def _numbers(values: dict[str, Any]) -> dict[str, float]:
    plain = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in values.items()}
    return {str(k): float(v) for k, v in plain.items() if isinstance(v, numbers.Real) and abs(float(v)) < 1e38}


def _find(spec: str) -> Any:
    place, name = (spec, "compute_score") if spec.endswith(".py") else spec.rsplit(":", 1)
    _offer_swift_names()
    module = (
        _import_file(Path(place).expanduser().resolve()) if place.endswith(".py") else importlib.import_module(place)
    )
    known = getattr(module, "orms", {}) | vars(module)  # ms-swift plugins register their classes in `orms`
    if name not in known:
        offered = [key for key, value in known.items() if callable(value) and not key.startswith("_")]
        raise UsageError(f"--reward {spec}: {place} defines no {name}.{suggest(name, offered)}")
    return known[name]


@cache
def _import_file(path: Path) -> ModuleType:
    sys.path.append(str(path.parent))  # for the helpers beside it
    spec = importlib.util.spec_from_file_location(f"megarl_reward_{path.stem}", path)
    assert spec and spec.loader
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@cache
def _offer_swift_names() -> None:
    """An ms-swift plugin imports an empty base class and a registry. It should not need ms-swift installed for that."""
    if importlib.util.find_spec("swift") is None:
        import logging

        base = type("ORM", (), {"__init__": lambda self, *args, **kwargs: None})
        names = {"ORM": base, "AsyncORM": base, "orms": {}, "get_logger": lambda *args: logging.getLogger("swift")}
        for name in ("swift", "swift.plugin", "swift.plugin.orm", "swift.rewards", "swift.utils"):
            sys.modules[name] = ModuleType(name)
            vars(sys.modules[name]).update(names)
